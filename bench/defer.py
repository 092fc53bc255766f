"""What `defer` saves with 527 real tools, emulated, and the CPU that it takes: `python -m bench.defer`."""

import json
import random
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from bench.toolbox import LIVEMCP, read_tools
from keepwarm.emulator import wire
from keepwarm.engine import Call, Driver, Transport
from keepwarm.stage.transport import run_now
from tests.defer.support import THOUGHT, Shopper, call, search
from tests.support.world import OPUS, World, prose, text

MODELS = [OPUS, "claude-sonnet-4-6"]
CONVERSATIONS, REQUESTS = 5, 12
DELTAS, ROUNDS = 2000, 15


@contextmanager
def world_of(via="engine", **settings):
    with tempfile.TemporaryDirectory() as folder, World(Path(folder), via, **settings) as world:
        yield world


def converse(world, tools, model):
    """Each conversation needs three tools, and searches for each if it can."""
    for number in range(CONVERSATIONS):
        agent = Shopper(world, tools, model=model, markers="tools system last", system=prose("rules", 1500))
        agent.messages[0]["content"], agent.result_words = prose(number, 100), 400
        needed = [each["name"] for each in random.Random(number).sample(tools, 3)]
        for step in range(REQUESTS):
            name = needed[step * 3 // REQUESTS]
            searches = world.settings.defer and step % (REQUESTS // 3) == 0
            agent.turn(*([search(name), THOUGHT] if searches else []), call(name))
            world.advance(20)


def money(tools):
    print(f"{CONVERSATIONS} conversations of {REQUESTS} requests, with 3 searches each (emulated)")
    for model in MODELS:
        with world_of("direct") as direct, world_of(defer=("*",)) as kept, world_of("direct") as bare:
            converse(direct, tools, model)
            converse(kept, tools, model)
            agent = Shopper(bare, [], model=model, system=prose("rules", 1500))
            agent.messages[0]["content"] = prose(0, 100)
            rest = agent.send(text("OK.")).usage.prompt
            sent, deferred = (world.emulator.requests[0].passes[0].prompt - rest for world in (direct, kept))
            reported = sum(row.saved_usd for row in kept.ledger.rows())
            print(
                f"  {model}: tool tokens {sent:,} to {deferred:,} ({1 - deferred / sent:.1%} fewer); "
                f"direct ${direct.cost():.2f}, deferred ${kept.cost():.2f}; "
                f"saved ${direct.cost() - kept.cost():.2f}, reported ${reported:.2f}"
            )


class Replaying(Transport):
    """Answers from memory, one event at a time."""

    status, is_stream, at_end = 200, True, False

    def __init__(self, events):
        self._events = events[::-1]

    async def send(self, wire):
        return self

    async def read_chunk(self):
        self.at_end = len(self._events) == 1
        return self._events.pop()


def events_of(*content):
    message = {"id": "msg", "content": content, "stop_reason": "end_turn", "usage": {"input_tokens": 1}}
    return wire.stream_response(wire.events(message, {}, None), {}).chunks


def timed(world, body, events):
    """The seconds of CPU before the reply, and for the reply."""
    call = Call(body, {"x-api-key": "key"}, world.settings.upstream, "anthropic")
    driver, began = Driver(world.engine, call, Replaying(events)), time.process_time()
    run_now(driver.start())
    sent = time.process_time()
    while not driver.at_end:
        run_now(driver.next_chunk())
    return sent - began, time.process_time() - sent


def speed(tools):
    words = text("word" * 16 * DELTAS)
    found = {"type": "tool_search_tool_result", "tool_use_id": "s", "content": {"tool_references": []}}
    cases = {
        "defer off": ((), events_of(words)),
        "deferred, no search": (("*",), events_of(words)),
        "deferred, after a search": (("*",), events_of(search("q", id="s"), found, words)),
    }
    print(f"The engine's CPU for the 20th request of a conversation, and for each of {DELTAS:,} streamed events")
    for name, (patterns, events) in cases.items():
        with world_of(defer=patterns) as world:
            agent = Shopper(world, tools)
            for step in range(19):
                wanted = tools[step // 5]["name"]
                agent.turn(*([search(wanted)] if patterns and step % 5 == 0 else []), call(wanted))
            body = json.dumps(agent.request() | {"stream": True}).encode()
            request, reply = map(min, zip(*(timed(world, body, events) for _ in range(ROUNDS)), strict=True))
        print(f"  {name:25} {request * 1e3:5.2f} ms   {reply / len(events) * 1e6:5.2f} µs")


if __name__ == "__main__":
    if not LIVEMCP.exists():
        print(f"Skipped: it needs {LIVEMCP}.")
        sys.exit()
    money(read_tools(LIVEMCP))
    speed(read_tools(LIVEMCP))
