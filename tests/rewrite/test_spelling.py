"""A message that comes back in another spelling goes out in its first."""

import json
import random
from itertools import pairwise

import pytest

from keepwarm.api.messages import read_message
from keepwarm.api.spelling import respelled
from tests.support.editors import Editor, from_a_database, window
from tests.support.world import INLINE, World, blocks, text, tool


def shuffled(value, rng):
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample([*value], len(value))}
    return [shuffled(item, rng) for item in value] if isinstance(value, list) else value


def all_hit(results):
    return all(after.hits(before) for before, after in pairwise(results))


@pytest.mark.parametrize("via", ["engine", "gateway", "middleware"])
def test_sorted_keys_hit_from_the_first_such_turn_and_across_restarts(tmp_path, via):
    with World(tmp_path, via) as world:
        agent = Editor(world, from_a_database, thinking=True)
        for _ in range(3):
            last = agent.chat(1, calls=2)
            world.restart()
        assert all_hit(agent.results)
        assert "put the JSON keys of 4 messages back" in last.reason
        assert last.wire["messages"] == last.sent["messages"]
    assert b"Oslo" not in b"".join(path.read_bytes() for path in tmp_path.iterdir())


def test_any_order_on_any_request_hits(tmp_path):
    rng = random.Random(1)
    with World(tmp_path) as world:
        agent = Editor(world, lambda messages: shuffled(messages, rng), user=None)
        agent.chat(5)
        assert all_hit(agent.results)


def test_a_stated_default_and_the_clients_own_inline_schema_hit(tmp_path):
    def reloaded(messages):
        def stated(block):
            return block | {"is_error": False} if block["type"] == "tool_result" else block

        messages = [message | {"content": [*map(stated, blocks(message))]} for message in messages]
        return json.loads(json.dumps(messages, sort_keys=True))

    with World(tmp_path) as world:
        agent = Editor(world)
        agent.betas = [INLINE]
        addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("late")}}
        agent.messages.append({"role": "system", "content": [addition]})
        agent.chat(2)
        agent.views.append(reloaded)
        agent.chat(2)
        assert all_hit(agent.results)


def test_a_cold_conversation_takes_the_new_spelling(tmp_path):
    with World(tmp_path) as world:
        agent = Editor(world)
        agent.chat(2, pause=200)
        world.advance(200)
        agent.messages = json.loads(json.dumps(agent.messages, sort_keys=True))
        agent.chat(2)
        assert all_hit(agent.results[4:])
        assert not any("JSON keys" in result.reason for result in agent.results)


@pytest.mark.parametrize("settings", [{"observe": True}, {"holdout": 100}])
def test_other_arms_go_as_sent(tmp_path, settings):
    with World(tmp_path, history="patient", **settings) as world:
        last = Editor(world, from_a_database, window(2)).chat(4)
        assert json.dumps(last.wire) == json.dumps(last.sent)


def test_a_client_that_respells_nothing_costs_no_query(tmp_path):
    with World(tmp_path) as world:
        world.engine.spellings = None
        assert Editor(world).chat(3).action == "unchanged"


def test_strings_and_numbers_keep_their_bytes():
    def message(arguments):
        return b'{"role":"assistant","content":[{"type":"tool_use","id":"a","name":"n","input":%b}]}' % arguments

    first = message(rb'{"b":[{"z":1.50,"a":1e2},[]],"a":"\u00e9","":{}}')
    later = message(rb'{ "": { }, "a": "\u00e9", "b": [ {"a": 1e2, "z": 1.50}, [ ] ] }')
    assert bytes(respelled(later, read_message(first).spelling)) == first


def test_a_lone_surrogate_survives(tmp_path):
    with World(tmp_path) as world:
        world.emulator.handle = lambda *call, handle=world.emulator.handle: (
            bodies.append(call[3]) or handle(*call[:3], call[3].replace(rb"\ud83d", b"?"))
        )
        bodies, agent = [], Editor(world, from_a_database)
        agent.messages[0] = {"role": "user", "content": [text("half \ud83d")]}
        assert "JSON keys" in agent.chat(2).reason
        assert rb"half \ud83d" in bodies[-1]
