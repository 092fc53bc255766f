"""CPU per request through the emulator, beside decoding and re-encoding the same body with the standard library."""

import json
import time
from collections.abc import Callable

from keepwarm.emulator import Emulator, Reply

HEADERS = {"x-api-key": "dummy"}
SENTENCE = "The function reads 3 files, checks each one and reports what it found. "


def conversation(emulator: Emulator, turns: int) -> bytes:
    """An agent's request after `turns` tool calls, each with signed thinking."""
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    request = {
        "model": "claude-opus-5-6",
        "max_tokens": 1000,
        "cache_control": {"type": "ephemeral"},
        "tools": [{"name": f"tool_{n}", "description": SENTENCE * 3, "input_schema": schema} for n in range(turns)],
        "system": SENTENCE * 40,
        "messages": [{"role": "user", "content": "Check the project."}],
    }
    for turn in range(turns):
        emulator.script(Reply.tool_use("tool_0", {"path": f"src/{turn}.py"}, thinking=SENTENCE))
        content = emulator.handle("POST", "/v1/messages", HEADERS, json.dumps(request).encode()).json()["content"]
        result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": SENTENCE * 30}
        request["messages"] += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    return json.dumps(request).encode()


def cpu_ms(work: Callable[[], object], times: int) -> float:
    start = time.process_time()
    for _ in range(times):
        work()
    return (time.process_time() - start) / times * 1000


def measure(turns: int) -> None:
    emulator = Emulator(log_limit=1)
    body, times = conversation(emulator, turns), 4000 // turns
    emulated = cpu_ms(lambda: emulator.handle("POST", "/v1/messages", HEADERS, body), times)
    assert emulator.requests[-1].usage.read
    baseline = cpu_ms(lambda: json.dumps(json.loads(body)), times)
    print(f"{turns:>6}{len(body) // 1000:>6}{emulated:>13.2f}{baseline:>20.2f}{emulated / baseline:>7.1f}x")


def main() -> None:
    print(f"{'turns':>6}{'KB':>6}{'emulator ms':>13}{'json round trip ms':>20}{'ratio':>8}")
    for turns in (2, 20, 200):
        measure(turns)


if __name__ == "__main__":
    main()
