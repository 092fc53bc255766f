"""Turns that the generated fleets do not take."""

import pytest

from tests.support.prompts import BOUNDARY
from tests.support.world import Agent, World, text, tool


@pytest.fixture
def world(tmp_path):
    with World(tmp_path) as running:
        yield running


@pytest.mark.parametrize(("own", "other"), [("work_files", "home_files"), ("home_files", "work_files")])
def test_one_users_two_chats_with_the_same_opening_stay_apart(world, own, other):
    chats = {}
    for name in ("work_files", "home_files"):
        chats[name] = Agent(world, [tool("t0"), tool(name)], thinking=False, metadata={"user_id": "ada"})
        chats[name].turn(text("Hello!"))
    chats[own].tools.pop()
    assert other not in chats[own].turn(text("Done.")).seen.raw.decode()


def test_a_server_tools_name_is_not_given_to_a_custom_tool_in_place(world):
    agent = Agent(world, [tool("t0"), {"type": "web_search_20250305", "name": "web_search"}], thinking=False)
    agent.turn()
    agent.tools[1] = tool("web_search")
    result = agent.turn()
    assert (result.action, len(result.attempts)) == ("rebased", 1)


def test_forcing_a_tool_that_was_carried_puts_it_in_the_head(world):
    agent = Agent(world, model="claude-opus-5", thinking=False)
    agent.turn()
    agent.tools.append(tool("late"))
    assert agent.turn().action == "carried"
    agent.fields["tool_choice"] = {"type": "tool", "name": "late"}
    result = agent.turn({"type": "tool_use", "name": "late", "input": {}})
    assert "late" in [each["name"] for each in result.wire["tools"] if not each.get("defer_loading")]
    assert len(result.attempts) == 1


def test_the_static_part_is_still_marked_after_a_restart(world):
    agent = Agent(world)
    agent.system += f"\n{BOUNDARY}\nBranch: main"
    agent.turn()
    world.restart()
    world.advance(400)
    static, _ = agent.turn().wire["system"]
    assert "cache_control" in static


def test_text_carried_before_a_compaction_block_in_the_history_is_said_again(world):
    agent = Agent(world, thinking=False, metadata={"user_id": "ada"})
    agent.betas, rules = ["compact-2026-01-12"], agent.system
    agent.fields["context_management"] = {"edits": [{"type": "compact_20260112"}]}
    agent.system = f"{rules}\n{BOUNDARY}\nBranch: main"
    agent.turn()
    agent.system = f"{rules}\n{BOUNDARY}\nBranch: release"
    assert agent.turn({"type": "compaction", "content": "So far."}, text("Done.")).action == "carried"
    wire = agent.turn().wire
    compacted_at = next(index for index, message in enumerate(wire["messages"]) if "So far." in str(message))
    assert "Branch: release" in str([wire["system"], wire["messages"][compacted_at:]])


def test_a_held_change_to_a_deferred_tool_keeps_its_earlier_definition_after_a_restart(tmp_path):
    with World(tmp_path, policy={"rules": [{"action": "hold", "change": "description"}]}) as world:
        agent = Agent(world, [tool("t0"), tool("refund", defer_loading=True)], thinking=False)
        agent.turn()
        world.restart()
        agent.tools[1] = tool("refund", version=2, defer_loading=True)
        assert tool("refund", defer_loading=True) in agent.turn().wire["tools"]
