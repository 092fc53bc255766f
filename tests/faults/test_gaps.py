"""A conversation changes its head after requests that the store has not seen, and must keep its thinking."""

import json
from contextlib import contextmanager

import pytest

from keepwarm.api.system import BOUNDARY
from keepwarm.engine import background, backlog
from tests.support.fixtures import agent, world, worlds  # noqa: F401
from tests.support.thoughts import dropping, store_down, thoughts_read
from tests.support.world import Agent, prose, text, tool

# ruff: noqa: F811

CHANGES = {
    "a tool is added": lambda agent: agent.tools.append(tool("x")),
    "a tool is removed": lambda agent: agent.tools.pop(),
    "a tool is redefined": lambda agent: agent.tools.__setitem__(1, tool("t1", version=2)),
    "a rule is added": lambda agent: setattr(agent, "system", f"{agent.system}\n\nBe brief."),
}


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    monkeypatch.setattr(backlog, "CATCH_UP_SECONDS", 0.01)


@contextmanager
def going_direct(worlds, agent):
    world, agent.world = agent.world, worlds(via="direct", emulator=agent.world.emulator)
    yield
    agent.world = world


def goes_on_with_its_thinking(agent):
    results = [agent.turn(), agent.turn()]
    turns = agent.turns
    assert [(thoughts_read(each), len(each.attempts)) for each in results] == [(turns - 2, 1), (turns - 1, 1)]
    assert results[0].action == "carried" and results[1].hits(results[0])
    return results[0]


def housekeep(world):
    background.Housekeeping(world.engine, lambda: float("inf")).run_due()


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize("known_to", ["the store", "the process", "both"])
def test_a_change_after_an_outage_is_carried(world, agent, change, drops, known_to):
    agent = dropping(agent) if drops else agent
    if known_to != "the process":
        agent.turn()
    with store_down(world):
        agent.turn()
        last = agent.turn()
    if known_to == "the store":
        world.restart()
    CHANGES[change](agent)
    assert goes_on_with_its_thinking(agent).hits(last)


@pytest.mark.parametrize("via", ["gateway", "middleware"])
def test_a_change_during_an_outage_waits_and_is_then_carried(worlds, via):
    agent = Agent(world := worlds(via=via))
    with store_down(world):
        agent.turn()
        agent.tools.append(tool("x"))
        assert agent.send().status == 503
    goes_on_with_its_thinking(agent)


def test_a_streamed_reply_is_remembered(world, agent):
    with store_down(world):
        agent.send()  # This only tells the emulator what to reply.
        raw = json.dumps(agent.request() | {"stream": True}).encode()
        world.send("/v1/messages", {"authorization": "Bearer key", "anthropic-version": "2023-06-01"}, raw)
    agent.take(world.emulator.requests[-1])
    agent.tools.append(tool("x"))
    goes_on_with_its_thinking(agent)


def test_the_last_request_of_an_outage_reaches_the_store_for_other_workers(world, agent):
    first = agent.turn()
    with store_down(world):
        agent.turn()
        last = agent.turn()
    housekeep(world)
    housekeep(world)
    world.restart()
    _, late = world.ledger.rows()
    assert (late.conversation, late.action, late.usage) == (first.conversation, "passed", last.usage)
    agent.tools.append(tool("x"))
    goes_on_with_its_thinking(agent)


def test_a_worker_waits_for_the_one_that_served_the_conversation(worlds, world, agent, monkeypatch):
    other = worlds(emulator=world.emulator, state=world.settings.state)
    with store_down(world), store_down(other):
        agent.turn()
        Agent(other).turn()
    monkeypatch.setattr(backlog, "CATCH_UP_SECONDS", 0.2)
    monkeypatch.setattr("keepwarm.stage.transport.time.sleep", lambda seconds: housekeep(world))
    agent.world = other
    agent.tools.append(tool("x"))
    goes_on_with_its_thinking(agent)


def test_a_boundary_line_that_was_sent_whole_stays_whole(world):
    agent = Agent(world, system=f"{prose(1, 3000)}\n{BOUNDARY}\nThe customer is Ada.")
    with store_down(world):
        agent.turn()
    agent.tools.append(tool("x"))
    goes_on_with_its_thinking(agent)


@pytest.mark.parametrize("gap", [2, 70])
def test_a_change_after_going_direct_is_carried(worlds, gap):
    agent = Agent(worlds(), system="Be helpful. " * 900)
    with going_direct(worlds, agent):
        agent.turn()
    for _ in range(gap // 2 + 1):
        agent.turn()
    with going_direct(worlds, agent):
        for _ in range(gap):
            agent.turn()
    agent.tools.append(tool("x"))
    goes_on_with_its_thinking(agent)
    assert "miss" not in [row.verified for row in agent.world.ledger.rows()]


@pytest.mark.parametrize("drops", [False, True])
def test_thinking_that_is_signed_over_a_change_in_the_gap_is_kept(worlds, agent, drops):
    agent = dropping(agent) if drops else agent
    agent.turn()
    agent.drop_thinking()
    agent.tools.append(tool("x"))
    with going_direct(worlds, agent):
        agent.turn()
    assert [thoughts_read(agent.turn()) for _ in range(2)] == [1, 2]


def test_a_head_that_keepwarm_never_saw_cannot_be_recovered(worlds, agent):
    with going_direct(worlds, agent):
        agent.turn()
    agent.tools.append(tool("x"))
    result = agent.turn()
    assert (thoughts_read(result), result.headers["keepwarm-recovery"]) == (0, "thinking-stripped")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("stranger", ["another key", "another user", "unnamed"])
def test_nobody_inherits_a_head_from_across_the_gap(world, stranger, restarts):
    named = {} if stranger != "another user" else {"metadata": {"user_id": "ada"}}
    agent = Agent(world, system=f"{prose(1, 2000)}\n{BOUNDARY}\nThe patient is Ada.", **named)
    agent.tools.append(tool("chart", description="Ada's chart"))
    with store_down(world):
        agent.turn(text("Noted."))
    housekeep(world)
    with store_down(world):
        agent.turn(text("Noted again."))
    if restarts:
        world.restart()
    agent.system = agent.system.replace("Ada", "Bob")
    agent.tools[-1] = tool("chart", description="Bob's chart")
    agent.key = "other" if stranger == "another key" else agent.key
    agent.fields |= {"metadata": {"user_id": "bob"}} if named else {}
    attempts = agent.send(text("Hello.")).attempts
    assert {(b"Ada" in attempt.raw, b"Bob" in attempt.raw) for attempt in attempts} == {(False, True)}


def test_the_backlog_is_bounded(world, monkeypatch):
    monkeypatch.setattr(backlog, "_MAX_BYTES", 100_000)
    agents = [Agent(world, key=f"key {number}") for number in range(4)]
    with store_down(world):
        for each in agents:
            each.turn()
    housekeep(world)
    assert len([*world.ledger.rows()]) == 2
    agents[-1].tools.append(tool("x"))
    goes_on_with_its_thinking(agents[-1])
