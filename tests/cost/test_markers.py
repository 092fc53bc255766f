import re

import pytest

from tests.support.editors import Editor, window
from tests.support.scenarios import BOUNDARY
from tests.support.world import MARK, MARK_1H, Agent, prose, text, tool


def count(result):
    return result.seen.raw.count(b'"cache_control"')


@pytest.mark.parametrize(
    "markers",
    ["top", "last", "tools system top", "tools system last top", "tools system last two", "tools system last 1h"],
)
@pytest.mark.parametrize("platform", ["anthropic", "bedrock"])
def test_thirty_tools_at_once_keep_the_lookback_in_reach(worlds, markers, platform):
    agent = Agent(worlds(platform=platform), markers=markers)
    before = agent.turn()
    agent.tools += [tool(f"new{n}", words=5) for n in range(30)]
    for _ in range(3):
        now = agent.turn()
        assert now.hits(before) and len(now.attempts) == 1
        before = now


@pytest.mark.parametrize("parts", [18, 19])
def test_the_parents_entry_is_read_from_either_side_of_the_lookback(world, parts):
    agent = Agent(world, markers="last", thinking=False)
    first = agent.turn(*[text(f"part {n}") for n in range(parts)])
    assert agent.turn().hits(first)


def test_the_clients_hour_holds_for_our_markers_when_its_own_is_dropped(world):
    agent = Editor(world, window(2), markers="last 1h")
    last = agent.chat(6, calls=0)
    assert "dropped 1 marker" in last.reason and count(last) == last.seen.raw.count(b'"1h"') > 0


def test_a_marker_on_a_tool_that_went_inline_moves_to_the_end_of_the_head(world):
    agent = Agent(world, markers="tools 1h")
    agent.tools[0] = tool("t0", words=900)
    first = agent.turn()
    agent.tools.append(tool("x"))
    second = agent.turn()
    assert second.hits(first) and [t.get("cache_control") for t in second.wire["tools"][:3]] == [None, None, MARK_1H]


def test_unknown_marker_keys_are_forwarded_and_never_added(world):
    scoped = MARK | {"scope": "global"}
    agent = Agent(world, system=[text(prose(0, 900), cache_control=scoped)], markers="top")
    agent.betas = ["prompt-caching-scope-2026-01-05"]
    agent.turn()
    agent.tools.append(tool("x"))
    second = agent.turn()
    assert second.seen.raw.count(b'"scope"') == 1
    assert second.wire["system"][0]["cache_control"] == scoped


def test_an_agent_without_markers_gets_them_at_once_and_a_plain_chat_once_it_goes_on(world):
    agent = Agent(world, markers="")
    first = agent.turn()
    assert agent.turn().hits(first)
    chat = Agent(world, tools=0, system="", markers="")
    chat.messages[0]["content"] = prose("question", 2000)
    assert [bool(chat.turn(text("Yes.")).usage.written) for _ in range(2)] == [False, True]


def test_a_slow_chat_soon_stops_paying_for_writes(worlds):
    world = worlds(ttl="5m")
    agent, writes = Agent(world, markers=""), []
    for _ in range(10):
        writes.append(bool(agent.turn().usage.written))
        world.advance(400)
    assert writes[0] and not any(writes[6:])


def test_a_client_whose_every_request_misses_soon_stops_being_marked(world):
    agent = Agent(world, model="claude-sonnet-4-6", markers="")
    rules, writes = agent.system, []
    for minute in range(10):
        agent.system = f"It is 10:0{minute}.\n{rules}"
        writes.append(bool(agent.turn().usage.written))
    assert writes[0] and not any(writes[5:])


def test_the_ttl_setting_is_for_keepwarms_own_markers(worlds):
    world = worlds(ttl="1h")
    agent = Agent(world, markers="")
    agent.turn()
    world.advance(1000)
    assert agent.turn().usage.write_1h
    assert not any(Agent(world, markers="last").turn().usage.write_1h for _ in range(2))


@pytest.mark.parametrize("markers", ["", "top", "system last", "system last 1h"])
def test_conversations_share_the_static_block(world, markers):
    static = prose("static", 900)
    first, second = (Agent(world, system=f"{static}\n{BOUNDARY}\nUser {n}", markers=markers).turn() for n in "AB")
    assert [block["text"] for block in second.wire["system"]] == [f"{static}\n", "User B"]
    assert second.usage.read > 900 and first.usage.read == 0


def test_a_new_conversation_reuses_its_owners_recent_tool_order(world):
    tools = [tool(f"t{n}") for n in range(4)]
    first = Agent(world, tools).turn()
    assert Agent(world, tools[::-1]).turn().hits(first)
    assert [each["name"] for each in Agent(world, tools[::-1], key="other").turn().wire["tools"][:4]] == [
        "t3",
        "t2",
        "t1",
        "t0",
    ]


def test_a_new_conversation_does_not_take_another_users_tool_order(world):
    tools = [tool("t0"), tool("t1")]
    Agent(world, tools, metadata={"user_id": "ada"}).turn()
    assert Agent(world, tools[::-1], metadata={"user_id": "bo"}).turn().wire["tools"][0]["name"] == "t1"


@pytest.mark.parametrize("markers", ["top", "last"])
def test_a_side_request_is_marked_one_message_earlier(world, markers):
    agent = Agent(world, markers=markers)
    first = agent.turn(text("Done."), say=f"Suggest a title. {prose(1, 500)}")
    agent.headers = {"keepwarm-side-request": "1"}
    side = agent.send()
    assert side.hits(first) and side.usage.input > 500 and count(side) == 1
    assert "cache_control" in side.wire["messages"][-2]["content"][-1]


def test_own_markers_never_put_an_hour_after_five_minutes(worlds):
    agent = Agent(worlds(ttl="1h"), markers="system last")
    agent.turn()
    agent.turn(*[text(f"part {n}") for n in range(25)])
    third = agent.turn()
    assert count(third) == 3 and not re.search(b'"1h"', third.seen.raw)
