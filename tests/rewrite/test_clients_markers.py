"""The client's own markers: left alone when asked, moved where the API refuses them, and quick in any number."""

import cProfile
import json
from itertools import pairwise

import pytest

from keepwarm.api import messages
from keepwarm.api.messages import blocks_of
from tests.support.fleets import MARKERS
from tests.support.prompts import BOUNDARY
from tests.support.world import MARK, Agent, World, prose, text, tool


def markers_in(body):
    """Each marker, with the block that it is on."""
    found = [("top", body["cache_control"])] if "cache_control" in body else []
    listed = [*body["tools"], *(body["system"] if isinstance(body["system"], list) else [])]
    listed += [block for message in body["messages"] for block in message["content"] if isinstance(block, dict)]
    marked = [block for block in listed if "cache_control" in block]
    return found + [
        (each.get("name") or each.get("tool_use_id") or each["type"], each["cache_control"]) for each in marked
    ]


@pytest.mark.parametrize("markers", MARKERS)
def test_with_markers_off_none_is_added_moved_or_lengthened(tmp_path, markers):
    with World(tmp_path, markers="off", reversible=False) as world:
        for user in range(3):
            agent = Agent(world, markers=markers, metadata={"user_id": f"user {user}"})
            agent.system += f"\n{BOUNDARY}\nUser {user}"
            for pause in (5, 900, 900, 5):
                world.advance(pause)
                result = agent.turn()
                assert markers_in(result.wire) == markers_in(result.sent)
                assert result.seen.raw.count(b"cache_control") == json.dumps(result.sent).count("cache_control")
                assert markers or not result.usage.cached


def test_with_markers_off_a_change_is_still_carried_and_nothing_is_cached(tmp_path):
    with World(tmp_path, markers="off", ttl="1h") as world:
        agent = Agent(world, markers="")
        agent.turn()
        agent.tools.append(tool("late"))
        result = agent.turn()
    assert result.action == "carried" and b"cache_control" not in result.seen.raw


def test_with_markers_off_even_a_fifth_is_the_clients_own_affair(tmp_path):
    with World(tmp_path, markers="off") as world:
        agent = Agent(world, markers="")
        agent.system = [text(f"Rule {number}", cache_control=MARK) for number in range(5)]
        result = agent.send()
    assert result.status == 400 and result.attempts[0].raw.count(b"cache_control") == 5


def end_the_prompt_with_empty_text(agent):
    agent.system = [text(agent.system), text("", cache_control=MARK)]


def mark_the_thinking(agent):
    agent.messages[-2]["content"][0]["cache_control"] = MARK


def mark_an_empty_result(agent):
    agent.messages[-1]["content"][-1]["content"] = [text("", cache_control=MARK)]


@pytest.mark.parametrize("setting", ["auto", "keep"])
@pytest.mark.parametrize("misplace", [end_the_prompt_with_empty_text, mark_the_thinking, mark_an_empty_result])
def test_a_marker_on_a_block_that_cannot_take_one_is_moved(tmp_path, misplace, setting):
    with World(tmp_path, markers=setting) as world, World(tmp_path, "direct") as direct:
        ours, theirs = (Agent(each, markers="") for each in (world, direct))
        for agent in (ours, theirs):
            if misplace is not end_the_prompt_with_empty_text:
                agent.turn()
            misplace(agent)
        assert "cache_control cannot be set" in theirs.send().reply["error"]["message"]
        results = [ours.turn() for _ in range(6)]
    assert [len(result.attempts) for result in results] == [1] * 6
    assert all(later.hits(earlier) for earlier, later in pairwise(results))


def test_a_marker_on_an_empty_result_is_moved_in_a_steady_conversation_too(tmp_path):
    with World(tmp_path) as world:
        agent = Agent(world, markers="")
        before = [agent.turn() for _ in range(6)][-1]
        mark_an_empty_result(agent)
        results = [agent.turn() for _ in range(3)]
    assert [len(result.attempts) for result in results] == [1] * 3 and results[0].hits(before)


def calls_for(blocks, folder, monkeypatch):
    """How many functions a turn calls, and how many bytes of messages it takes apart."""
    folder.mkdir()
    taken_apart = []
    with World(folder) as world, monkeypatch.context() as patch:
        agent = Agent(world, markers="", thinking=False)
        lines = [text(f"{number} {prose(number % 9, 5)}", cache_control=MARK) for number in range(blocks)]
        agent.messages = [{"role": "user", "content": lines}]
        first = agent.turn()
        patch.setattr(messages, "blocks_of", lambda source: taken_apart.append(len(source)) or blocks_of(source))
        with cProfile.Profile() as profile:
            second = agent.turn()
    assert second.hits(first) and second.usage.read > 0.95 * first.usage.prompt
    return sum(entry.callcount for entry in profile.getstats()), sum(taken_apart)


def test_the_work_for_a_message_of_marked_blocks_is_linear(tmp_path, monkeypatch):
    few, many = (calls_for(blocks, tmp_path / str(blocks), monkeypatch) for blocks in (100, 800))
    assert many[0] < 8 * few[0] and 0 < many[1] < 9 * few[1]
