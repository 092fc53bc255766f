"""What becomes of conversations when keepwarm stops acting: under `observe`, without its store, on a subscription."""

import time

import pytest

from keepwarm.analysis.explain.ledger import explain_ledger
from keepwarm.analysis.explain.terminal import print_report
from keepwarm.analysis.metrics import Metrics
from keepwarm.emulator import Emulator
from tests.faults.test_refusals import ALTERING, with_a_carried_tool
from tests.support.fixtures import agent, world, worlds  # noqa: F401
from tests.support.thoughts import dropping, store_down, thoughts_read
from tests.support.world import INLINE, Agent, text, tool

# ruff: noqa: F811

SUBSCRIPTION = "oauth-2025-04-20"


def observe(world):
    world.settings.observe = True
    world.restart()


def is_untouched(result):
    return result.wire == result.sent and INLINE not in result.seen.betas


def test_observe_finishes_an_altered_conversation_and_touches_no_new_one(world, agent):
    before = with_a_carried_tool(agent)
    observe(world)
    after = agent.turn()
    assert (thoughts_read(after), len(after.attempts), after.hits(before)) == (3, 1, True)
    agent.tools.append(tool("y"))
    assert thoughts_read(agent.turn()) == 4
    newcomer = Agent(world, system="Another agent.")
    assert is_untouched(newcomer.turn()) and is_untouched(newcomer.turn())


@pytest.mark.parametrize("way", ALTERING)
def test_observe_finishes_a_conversation_that_asked_to_be_altered(worlds, way):
    settings, options = ALTERING[way]
    agent = Agent(world := worlds(**settings), **options)
    agent.turn(text("Done."))
    observe(world)
    assert [thoughts_read(agent.turn(text("Done."))) for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("setting", [{"observe": True}, {"holdout": 100}], ids=str)
def test_an_altered_conversation_is_finished_under_a_new_token_too(worlds, world, agent, setting):
    with_a_carried_tool(agent)
    agent.world, agent.key = worlds(emulator=world.emulator, state=world.settings.state, **setting), "refreshed"
    assert [thoughts_read(agent.turn()) for _ in range(2)] == [3, 4]


def test_the_metrics_and_explain_count_altered_conversations_for_a_day(world, capsys):
    def gauge():
        page = Metrics(world.ledger, world.settings.profiles, lambda: world.now).render().decode()
        return next(line for line in page.splitlines() if line.startswith("keepwarm_altered_conversations"))

    world.now = time.time()
    for key in ("one", "two"):
        with_a_carried_tool(Agent(world, key=key))
    observe(world)
    with_a_carried_tool(Agent(world, key="three", thinking=False))
    assert gauge() == "keepwarm_altered_conversations 2.0"
    print_report(explain_ledger(world.ledger, world.settings.profiles), 5)
    assert "keepwarm has altered 2 conversations" in capsys.readouterr().out
    world.advance(25 * 3600)
    assert gauge() == "keepwarm_altered_conversations 0.0"


@pytest.mark.parametrize("settings", [{}, {"holdout": 100}, {"observe": True}], ids=str)
@pytest.mark.parametrize("drops", [False, True])
def test_an_unaltered_conversation_goes_on_while_the_store_is_down(worlds, settings, drops):
    agent = Agent(world := worlds(**settings))
    agent = dropping(agent) if drops else agent
    results = [agent.turn(), agent.turn()]
    with store_down(world):
        results += agent.turn(), agent.turn()
    results.append(agent.turn())
    assert [(thoughts_read(result), len(result.attempts)) for result in results] == [(n, 1) for n in range(5)]


@pytest.mark.parametrize("way", [*ALTERING, "a carried tool"])
@pytest.mark.parametrize("drops", [False, True])
def test_an_altered_conversation_waits_for_the_store_and_then_goes_on(worlds, way, drops):
    settings, options = ALTERING.get(way, ({}, {}))
    agent = Agent(world := worlds(**settings), **options)
    agent = dropping(agent) if drops else agent
    agent.turn(text("Done."))
    agent.tools += [tool("x")] * (way not in ALTERING)
    before = agent.turn(text("Done."))
    with store_down(world):
        refused = agent.send()
    assert (refused.status, refused.headers["x-should-retry"]) == (503, "true")
    after = agent.turn(text("Done."))
    assert (thoughts_read(after), len(after.attempts), after.hits(before)) == (2, 1, True)


@pytest.mark.parametrize("way", ALTERING)
def test_a_conversation_that_begins_without_the_store_is_not_altered(worlds, way):
    settings, options = ALTERING[way]
    agent = Agent(world := worlds(**settings), **options)
    with store_down(world):
        assert INLINE in agent.turn(text("Done.")).seen.betas
    results = [agent.turn(text("Done."))]
    agent.world = worlds(via="direct", emulator=world.emulator)
    results.append(agent.turn(text("Done.")))
    assert [(thoughts_read(result), len(result.attempts)) for result in results] == [(1, 1), (2, 1)]


def test_without_the_store_an_upstream_that_refuses_the_preparation_gets_the_clients_request(worlds):
    world = worlds(emulator=Emulator(rejected_betas=(INLINE,), caching_disabled=True))
    with store_down(world):
        assert is_untouched(Agent(world, markers="").turn())


def test_a_subscription_is_only_observed_and_never_refreshed(worlds):
    world = worlds(keep_alive=True, defer=("t*",))
    agent = Agent(world, thinking=False)
    agent.betas = [SUBSCRIPTION]
    results = [agent.turn()]
    agent.tools.append(tool("x"))
    results.append(agent.turn())
    with store_down(world):
        results.append(agent.turn())
    assert all(is_untouched(result) and [*result.seen.betas] == [SUBSCRIPTION] for result in results)
    assert [row.arm for row in world.ledger.rows()] == ["observe"] * 2
    assert not world.engine.keep_alive.held.by_key


def test_a_subscriptions_altered_conversation_is_finished_but_not_refreshed(worlds):
    world = worlds(keep_alive=True)
    with_a_carried_tool(agent := Agent(world))
    world.restart()
    agent.betas = [SUBSCRIPTION]
    assert thoughts_read(agent.turn()) == 3
    assert not world.engine.keep_alive.held.by_key


def test_observe_finishes_a_conversation_whose_tool_results_came_back_in_another_order(world, agent):
    calls = [{"type": "tool_use", "name": name, "input": {}} for name in ("t0", "t1")]
    agent.turn(*calls)
    agent.turn()
    agent.messages[2]["content"].reverse()
    assert thoughts_read(agent.turn()) == 2
    observe(world)
    assert thoughts_read(agent.turn()) == 3
