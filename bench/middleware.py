"""The CPU that the middleware adds to an SDK call: `python -m bench.middleware`.

One conversation grows by a tool call on each request, and a tool comes or goes on every fifth. The plain SDK and the
SDK with the middleware take turns on the same request. The transport answers from memory, so the SDK's figure leaves
out sockets and TLS. The store is a real SQLite file, and the process's CPU time counts all threads.
"""

import asyncio
import inspect
import itertools
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import anthropic
import httpx2
import msgspec

import keepwarm
from keepwarm.emulator.wire import json_response

SIZES = {"20 KB": (20_000, 8, 1000), "800 KB": (800_000, 40, 4000), "4 MB": (4_000_000, 40, 25_000)}
MEASURED = 100  # calls, at least
WORDS = [f"{word}{end}" for word in ("order", "refund", "parcel", "état", "total") for end in ("", "s", ",", '"', "\n")]
ids = itertools.count()


def prose(size: int) -> str:
    return " ".join(random.choices(WORDS, k=size // 7))


def tool(number: int) -> dict:
    schema = {"type": "object", "properties": {"query": {"type": "string", "description": prose(100)}}}
    return {"name": f"tool_{number}", "description": prose(300), "input_schema": schema}


def answer(_: httpx2.Request) -> httpx2.Response:
    content = [
        {"type": "thinking", "thinking": "I should look it up.", "signature": f"{next(ids):0300}"},
        {"type": "tool_use", "id": f"toolu_{next(ids):024}", "name": "tool_0", "input": {"query": "orders"}},
    ]
    usage = {"input_tokens": 3, "cache_read_input_tokens": 9000, "output_tokens": 50}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "content": content, "usage": usage}
    response = json_response(message | {"model": "claude-opus-5-6", "stop_reason": "tool_use"})
    return httpx2.Response(200, headers=response.headers, content=response.body)


async def converse(clients: list, size: int, tool_count: int, result_size: int, spent: Counter) -> None:
    """Grows to 90% of `size` unmeasured, then to 110%."""
    tools, extra = [tool(number) for number in range(tool_count)], tool(tool_count)
    messages = [{"role": "user", "content": prose(200)}]
    request = {"model": "claude-opus-5-6", "max_tokens": 1000, "system": prose(4000), "messages": messages}
    request |= {"cache_control": {"type": "ephemeral"}, "tools": tools}
    grown = len(msgspec.json.encode(request))
    for turn in itertools.count():
        request["tools"] = [*tools, extra] if turn // 5 % 2 else tools
        measured = grown > 0.9 * size
        for side in ("sdk", "keepwarm")[not measured :]:
            started = time.process_time()
            response = clients[side == "keepwarm"].messages.with_raw_response.create(**request)
            reply = await (response := await response).parse() if inspect.isawaitable(response) else response.parse()
            spent[side] += measured * (time.process_time() - started)
        spent["calls"] += measured
        assert response.headers["keepwarm-action"] == ("unchanged" if turn % 5 else "carried" if turn else "new")
        result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": prose(result_size)}
        messages += [
            {"role": "assistant", "content": reply.to_dict()["content"]},
            {"role": "user", "content": [result]},
        ]
        grown += len(msgspec.json.encode(messages[-2:]))
        if grown > 1.1 * size:
            return


async def measure(kind: type, http: type, shape: tuple[int, int, int]) -> Counter:
    spent: Counter = Counter()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ours = keepwarm.Middleware(state=Path(folder) / "state.db", platform="anthropic")
        options = {"api_key": "dummy", "base_url": "http://127.0.0.1:9"}
        transport = httpx2.MockTransport(answer)
        clients = [kind(**options, http_client=http(transport=transport), middleware=m) for m in ([], [ours])]
        while spent["calls"] < MEASURED:
            await converse(clients, *shape, spent)
        ours.close()
    return spent


def main() -> None:
    random.seed(0)
    print(f"{'CPU per call':<16}{'SDK ms':>8}{'with keepwarm':>15}{'added':>8}")
    kinds = {"sync": (anthropic.Anthropic, httpx2.Client), "async": (anthropic.AsyncAnthropic, httpx2.AsyncClient)}
    for (label, shape), (name, kind) in itertools.product(SIZES.items(), kinds.items()):
        spent = asyncio.run(measure(*kind, shape))
        sdk, ours = (1000 * spent[side] / spent["calls"] for side in ("sdk", "keepwarm"))
        print(f"{label + ', ' + name:<16}{sdk:>8.2f}{ours:>15.2f}{ours / sdk - 1:>8.0%}", flush=True)


if __name__ == "__main__":
    main()
