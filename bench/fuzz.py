"""Coverage-guided fuzzing with atheris: `python -m bench.fuzz request|tap [SECONDS]`.

`request` damages the requests of a running conversation and sends them through the reader, the planner and the
store. `tap` feeds damaged event streams to the reply tap and the accounting behind it. Each distinct failure is
printed once, with a file that holds its input.
"""

import json
import logging
import os
import random
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

ODD_VALUES = [
    *(None, True, 0, -1, 10**30, 1e308, "", "\x00", "\ud83d", "t0", "system", "assistant", "user", "1h", "continue"),
    *("tool_use", "tool_result", "thinking", "compaction", "tool_addition", "tool_removal", "mcp_toolset", "text"),
    *("claude-sonnet-5", "claude-sonnet-5-5", [], {}, [[]], [{}], [None], ["x"], {"type": "ephemeral", "ttl": "1h"}),
    {"type": "tool", "name": "t1"},
    {"type": "tool_reference", "name": "t1", "tool_name": "t1"},
    {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "t1"}},
    {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "n", "input_schema": {}}}},
    {"type": "compaction", "content": "Summary", "tool_changes": []},
    {"type": "mcp_toolset", "mcp_server_name": "s"},
    {"role": "system", "content": "Be brief."},
]
KEYS = (  # noqa: SIM905
    "type name role content text id cache_control defer_loading tools system thread fallbacks metadata user_id "
    "tool_choice output_config effort thinking resumption token clear_at mcp_servers ttl scope compaction"
).split()


def _containers(value):
    if isinstance(value, dict | list):
        yield value
        for child in value.values() if isinstance(value, dict) else value:
            yield from _containers(child)


def damage(document, choices):
    """Mostly edits of the JSON tree, since edits of its bytes rarely get past the parser."""
    document, pick = json.loads(json.dumps(document)), choices.PickValueInList
    for _ in range(choices.ConsumeIntInRange(0, 4)):
        containers = [*_containers(document)]
        target = pick(containers) if choices.ConsumeIntInRange(0, 7) else document
        value = json.loads(json.dumps(pick(ODD_VALUES if choices.ConsumeIntInRange(0, 3) else containers)))
        keys = [*target] if isinstance(target, dict) else [*range(len(target))]
        edit = choices.ConsumeIntInRange(0, 3) if keys else 0
        if edit == 0:
            target.update({pick(KEYS): value}) if isinstance(target, dict) else target.append(value)
        elif edit == 1:
            del target[pick(keys)]
        else:
            target[pick(keys)] = value if edit == 2 else choices.ConsumeUnicode(8)
    data = json.dumps(document).encode()
    if choices.ConsumeIntInRange(0, 7) == 7:
        at = choices.ConsumeIntInRange(0, len(data))
        data = data[:at] + choices.ConsumeBytes(6) + data[at + choices.ConsumeIntInRange(0, 6) :]
    return data


class _RaiseErrors(logging.Handler):
    """The engine logs its own faults and carries on."""

    def emit(self, record):
        if record.levelno >= logging.ERROR:
            raise record.exc_info[1] if record.exc_info else AssertionError(record.getMessage())


def _conversation(world):
    from tests.support.world import Agent, tool

    agent = Agent(world, [tool(f"t{n}", words=2) for n in range(2)], "Rules.\nToday is 2026-03-01.", markers="last")
    requests = [agent.turn().sent]
    agent.tools += [tool("added", words=2), tool("later", words=2, defer_loading=True)]
    requests.append(agent.turn({"type": "text", "text": "Done."}).sent)
    agent.system = "Rules.\nToday is 2026-03-02."
    del agent.tools[1]
    return [*requests, agent.turn().sent, agent.request()]


def _call(world, body, endpoint="messages", platform="anthropic"):
    from keepwarm.engine import Call

    return Call(body, {"x-api-key": "key"}, world.settings.upstream, platform, endpoint)


def request_target(world):
    from keepwarm.engine import Refusal
    from tests.support.paused import Paused

    requests = _conversation(world)

    def check(choices):
        body, pick = damage(choices.PickValueInList(requests), choices), choices.PickValueInList
        check.input = body
        call = _call(world, body, pick(["count", "count", "messages"]), pick(["anthropic", "vertex"]))
        with suppress(Refusal):
            exchange = Paused(world.engine, call)
            if exchange.action == "passed":
                assert exchange.body == body
            else:
                sent, wire = (json.loads(b.decode(errors="replace"))["messages"] for b in (body, exchange.body))
                assert [m["role"] for m in wire if m["role"] != "system"] == [
                    m["role"] for m in sent if m["role"] != "system"
                ]
            exchange.answer(200)
            exchange.driver.headers["keepwarm-reason"].encode("ascii")

    return check


def tap_target(world):
    from keepwarm.api.reply import ReplyTap
    from keepwarm.emulator import Reply
    from tests.support.paused import Paused

    request = json.dumps(_conversation(world)[-1] | {"stream": True}).encode()
    blocks = [
        {"type": "thinking", "thinking": "Hm."},
        {"type": "text", "text": "word " * 260},
        {"type": "compaction", "content": "Summary"},
        {"type": "tool_use", "name": "t0", "input": {"x": "content_block_stop"}},
    ]
    streams = []
    for reply in (Reply(blocks), Reply(blocks[:2], status=529, message="Overloaded", mid_stream=True)):
        world.emulator.script(reply)
        body = json.dumps({**json.loads(request), "messages": [{"role": "user", "content": "hi"}]}).encode()
        headers = {"x-api-key": "key", "anthropic-version": "2023-06-01"}
        chunks = world.emulator.handle("POST", "/v1/messages", headers, body).chunks
        streams.append([json.loads(chunk.partition(b"data:")[2]) for chunk in chunks])
    KEYS[:] = "type usage iterations cache_creation stop_details diagnostics cache_miss_reason model content".split()  # noqa: SIM905

    def facts(pieces):
        tap = ReplyTap()
        for piece in pieces:
            tap.feed(piece)
        tap.close()
        return tap.clues, repr(tap.usage), tap.reply, tap.error, tap.stop_reason, tap.complete

    def check(choices):
        events = [json.dumps(event).encode() for event in choices.PickValueInList(streams)]
        for _ in range(choices.ConsumeIntInRange(1, 3)):
            at = choices.ConsumeIntInRange(0, len(events) - 1)
            events[at] = damage(choices.PickValueInList(choices.PickValueInList(streams)), choices)
        data = check.input = b"".join(b"event: e\ndata: %b\n\n" % event for event in events)
        cuts = sorted(choices.ConsumeIntInRange(0, len(data)) for _ in range(6))
        pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]
        assert facts(pieces) == facts([data])
        if choices.ConsumeIntInRange(0, 3) == 0:
            exchange = Paused(world.engine, _call(world, request))
            exchange.answer(200, data, closes_with=200)

    return check


def main() -> None:
    import atheris

    with atheris.instrument_imports(include=["keepwarm.api", "keepwarm.engine"], enable_loader_override=False):
        from tests.support.world import World

    name, seconds = (*sys.argv[1:2], "request")[0], (*sys.argv[2:3], "600")[0]
    folder, seen = Path(tempfile.mkdtemp(prefix="keepwarm-fuzz-")), set()
    check = {"request": request_target, "tap": tap_target}[name](World(folder))
    logging.getLogger("keepwarm").addHandler(_RaiseErrors())

    def one_input(data):
        try:
            check(atheris.FuzzedDataProvider(data))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (place := (frame.filename, frame.lineno, type(error))) not in seen:
                seen.add(place)
                (path := folder / f"failure-{len(seen)}").write_bytes(check.input)
                print(f"FAILURE {path} {os.path.relpath(frame.filename)}:{frame.lineno} {error!r:.200}", flush=True)

    (corpus := folder / "corpus").mkdir()
    for seed in range(200):
        (corpus / str(seed)).write_bytes(random.Random(seed).randbytes(100))
    atheris.Setup([sys.argv[0], f"-max_total_time={seconds}", "-max_len=200", "-timeout=20", str(corpus)], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
