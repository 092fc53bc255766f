"""Generated conversations: whatever the client and the model do, the model can reach exactly the client's tools."""

import json
import os
import random

import pytest

from tests.defer.support import SEARCH, THOUGHT, Shopper, call, catalogue, search
from tests.support.world import OPUS, PLACEHOLDER, blocks, text, tool, unmarked

MODELS = [OPUS, "claude-sonnet-5-5", "claude-sonnet-5", "claude-sonnet-4-5"]
KEEP_THE_CACHE = ("nothing", "arrive", "leave unloaded", "restart")
STEPS = (*KEEP_THE_CACHE * 2, "leave", "redefine", "add", "clock", "rewind", "cut", "drop thinking", "idle", "compact")


def change(shopper, step, chance, loaded):
    index = chance.randrange(1, len(shopper.tools))
    name, fresh = shopper.tools[index]["name"], f"{chance.getrandbits(32):x}"
    if step in ("arrive", "add"):
        shopper.tools.insert(index, tool(f"mcp__{fresh}" if step == "arrive" else f"own_{fresh}"))
    elif step == "leave" or (step == "leave unloaded" and name not in loaded):
        del shopper.tools[index]
    elif step == "redefine":
        shopper.tools[index] = tool(name, fresh)
    elif step == "clock":
        shopper.system = f"{shopper.system[:-2]}{int(shopper.system[-2:]) + 1}"
    elif step == "rewind" and len(shopper.messages) > 3:
        del shopper.messages[-2:]
    elif step == "cut" and len(shopper.messages) > 5 and "compaction" not in json.dumps(shopper.messages[0]):
        del shopper.messages[1:3]
        shopper.drop_thinking()
    elif step == "drop thinking":
        shopper.drop_thinking()
    elif step == "restart":
        shopper.world.restart()
    elif step == "idle":
        shopper.world.advance(400)
    elif step == "compact" and shopper.fields["model"] == OPUS and len(shopper.messages) > 3:
        kept, shopper.messages = shopper.messages[-2:], shopper.messages[:-2]
        body = shopper.request() | {"compaction": {"type": "summarize"}}
        shopper.world.emulator.responder = None
        summary = shopper.world.post(body, betas=shopper.betas, headers=shopper.headers).reply["content"]
        shopper.messages = [{"role": "assistant", "content": summary}, *kept]


def reply(shopper, chance):
    name = chance.choice(shopper.tools)["name"]
    looking = [search(name.rpartition("_")[2], input={"query": name.rpartition("_")[2], "limit": 2})]
    looking += [THOUGHT] * shopper.thinking
    words = text(f"Reply {chance.getrandbits(32)}.")
    return chance.choice([[call("t0")], [words], [*looking, call(name)], [words, *looking, words], [*looking, words]])


def assert_faithful(result):
    def plain(entry):
        return {key: value for key, value in entry.items() if key not in ("defer_loading", "cache_control")}

    reachable = {entry["name"]: entry for entry in result.wire["tools"] if entry.get("defer_loading")}
    reachable |= result.seen.offered
    assert {name: plain(entry) for name, entry in reachable.items() if name not in (SEARCH, PLACEHOLDER)} == {
        entry["name"]: plain(entry) for entry in result.sent["tools"]
    }
    on_the_wire = iter([block for message in result.wire["messages"] for block in unmarked(message)["content"]])
    theirs = [block for message in result.sent["messages"] for block in blocks(unmarked(message))]
    for block in (block for block in theirs if block["type"] != "thinking"):
        assert any(b == block or b.get("tool_use_id", 0) == block.get("tool_use_id") for b in on_the_wire)
    assert "tool_search" not in json.dumps(result.reply["content"])


@pytest.mark.parametrize("seed", range(int(os.environ.get("DEFER_SEEDS", "6"))))
def test_a_generated_conversation(worlds, seed):
    chance = random.Random(seed)
    world = worlds(
        defer=("mcp__*",), ttl="5m", workarounds=seed % 2 == 1, platform=chance.choice(["anthropic", "vertex"])
    )
    model, markers = chance.choice(MODELS), chance.choice(["top", "tools system last", "system two"])
    shopper = Shopper(world, catalogue(20), model=model, markers=markers, thinking=chance.random() < 0.7)
    shopper.headers, shopper.betas = {"keepwarm-user": "ann"}, ["compact-2026-09-04"] * (model == OPUS)
    shopper.system += "\nNow: 2027-01-15 10:10"
    earlier, loaded = shopper.turn(*reply(shopper, chance)), set()
    for _ in range(14):
        loaded |= earlier.seen.offered.keys() | {
            t["name"] for t in shopper.tools if t["name"] in str(earlier.seen.reply)
        }
        change(shopper, step := chance.choice(STEPS), chance, loaded)
        # This model forgets its thinking, and with it the cache, at each new question. A call can also force a load.
        is_calm = not (model.endswith("4-5") and shopper.thinking)
        result = shopper.turn(*reply(shopper, chance))
        assert_faithful(result)
        if step in KEEP_THE_CACHE and is_calm and "is needed" not in result.reason and "clock" not in result.reason:
            assert len(result.attempts) == 1
            assert result.seen.passes[0].read >= earlier.seen.passes[0].cached > 0, (step, result.reason)
        earlier = result
