"""Deferral on each cloud, on PostgreSQL, and beside keepwarm's other features."""

import json

import anthropic
import pytest

import keepwarm
from keepwarm.emulator import Emulator, Reply
from keepwarm.errors import SettingsError
from keepwarm.settings import load_settings
from tests.defer.support import PATTERNS, THOUGHT, Shopper, call, catalogue, find_and_call, hits, item
from tests.middleware.agent import connect
from tests.middleware.test_clouds import CLIENTS, NOWHERE
from tests.support import site


@pytest.mark.parametrize(("name", "platform", "credentials"), [client[:3] for client in CLIENTS[1:7]])
def test_a_stream_on_each_cloud(name, platform, credentials, tmp_path):
    if "bedrock" in platform:
        pytest.importorskip("botocore", reason="the SDK signs and streams for Bedrock with botocore")
    emulator, kind = Emulator(platform), "regex" if platform == "bedrock-invoke" else "bm25"
    emulator.script(Reply.search("item1$", Reply([], "pause_turn"), kind=kind), Reply([THOUGHT, call(item(1))]))
    ours = keepwarm.Middleware(defer=PATTERNS, state=tmp_path / "state.db")
    client = connect(emulator, ours, kind=getattr(anthropic, name), base_url=NOWHERE, **credentials)
    request = {"model": "claude-opus-5-6", "max_tokens": 100, "tools": catalogue(3)}
    messages = [{"role": "user", "content": "Go."}]
    with client.messages.stream(**request, messages=messages) as stream:
        content = stream.get_final_message().content
    assert [block.type for block in content] == ["thinking", "tool_use"]
    result = {"type": "tool_result", "tool_use_id": content[-1].id, "content": "ok"}
    messages += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    client.messages.create(**request, messages=messages)
    assert [entry.status for entry in emulator.requests] == [200] * 3
    assert [*emulator.requests[-1].offered] == ["t0", f"tool_search_tool_{kind}", item(1)]


def test_two_replicas_take_turns(worlds, state):
    one = worlds(defer="auto", state=state)
    replicas = [one, worlds(defer="auto", state=state, emulator=one.emulator)]
    shopper = Shopper(one, catalogue(90), stream=True)
    earlier = shopper.turn(*find_and_call(0))
    for number in range(1, 4):
        shopper.world = replicas[number % 2]
        result = shopper.turn(*find_and_call(number))
        assert hits(result, earlier)
        earlier = result
    assert item(89) not in earlier.seen.offered


def test_patient_history_holds_back_a_cut_with_its_searches(worlds):
    shopper = Shopper(worlds(defer=PATTERNS, history="patient"))
    shopper.headers, shopper.result_words = {"keepwarm-user": "ann"}, 400
    turns = [shopper.turn(*find_and_call(number)) for number in range(6)]
    del shopper.messages[1:3]
    result = shopper.turn()
    assert hits(result, turns[-1])
    assert item(0) in result.seen.offered


def test_a_refresh_reads_the_deferred_prompt(worlds):
    world = worlds(defer=PATTERNS, keep_alive=True)
    shopper = Shopper(world)
    shopper.result_words = 20_000
    shopper.turn(*find_and_call(1))
    last = shopper.turn()
    world.advance(285)
    refreshes = world.emulator.requests[-world.engine.keep_alive.refresh_due() :]
    assert refreshes[0].usage.read == last.usage.cached
    assert [entry.usage.written for entry in refreshes] == [0] * len(refreshes)


def test_a_recording_replays_to_the_same_wire_and_shows_no_miss(worlds):
    world = worlds(defer=PATTERNS, record=True)
    shopper = Shopper(world, stream=True)
    conversation = [shopper.turn(*find_and_call(number)) for number in range(3)].pop().conversation
    replayed = site.keepwarm("replay", conversation, "--state", world.settings.state, "--json")
    requests = json.loads(replayed.output)["requests"]
    assert [request["identical"] for request in requests] == [True] * 3
    assert "No cache misses." in site.keepwarm("explain", "--state", world.settings.state).output
    assert "tool_added" not in "".join(row.changes for row in world.ledger.rows())


def test_the_setting_takes_auto_or_patterns(monkeypatch):
    monkeypatch.setenv("KEEPWARM_DEFER", "auto")
    assert load_settings().defer == "auto"
    monkeypatch.setenv("KEEPWARM_DEFER", '["a*"]')
    assert load_settings().defer == ("a*",)
    with pytest.raises(SettingsError, match="defer"):
        load_settings(defer="mcp__*")
