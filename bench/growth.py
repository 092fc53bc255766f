"""The engine's CPU per request, store on, at one size and at ten times that. Linear time gives a ratio near 1."""

import tempfile
import time
from pathlib import Path

from bench.load.servers import events
from bench.load.traffic import Conversation
from keepwarm.engine import Call, Engine, Whole, run_blocking
from keepwarm.settings import Settings
from keepwarm.store.database import open_database

MEASURED = 30
CASES = {  # at a scale of 1 or 10: the conversation, and how many requests come before the measured ones
    "200 and 2,000 tools": lambda scale: (Conversation(200 * scale, 3000, 300), 3),
    "50 and 500 carried changes": lambda scale: (
        Conversation(8, 3000, 1500, change_every=1, thinks=True),  # without thinking to keep valid, it would be rebased
        50 * scale - MEASURED // 2,
    ),
    "20 and 200 KB of system prompt, changed each turn": lambda scale: (
        Conversation(8, 20_000 * scale, 100, 0, True),
        3,
    ),
}


def step(engine, conversation):
    body = conversation.body()
    reply, began = b"".join(events(conversation.call_id(), 25, len(body))), time.process_time()
    call = Call(body, {"x-api-key": "dummy"}, "mock", "anthropic")
    exchange = run_blocking(engine, call, lambda _: Whole.recorded(200, reply))[0].exchange
    conversation.advance()
    if exchange.action not in ("new", "unchanged", "carried"):
        raise RuntimeError(exchange.reason)
    return time.process_time() - began, len(body)


def run(conversation, warm_up):
    with tempfile.TemporaryDirectory() as folder:
        database = open_database(str(Path(folder) / "state.db"))
        engine = Engine(Settings(), database)
        steps = [step(engine, conversation) for _ in range(warm_up + MEASURED)][warm_up:]
        database.close()
    return [sum(values) / MEASURED for values in zip(*steps, strict=True)]


def main():
    for name, case in CASES.items():
        (small, small_bytes), (large, large_bytes) = run(*case(1)), run(*case(10))
        print(
            f"{name}: {small * 1000:.2f} ms at {small_bytes / 1000:.0f} KB, {large * 1000:.2f} ms at "
            f"{large_bytes / 1000:.0f} KB; per byte {large / large_bytes / (small / small_bytes):.2f}x"
        )


if __name__ == "__main__":
    main()
