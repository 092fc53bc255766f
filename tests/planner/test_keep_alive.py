import pytest

from tests.support.world import Agent


def idle(world, seconds):
    for _ in range(seconds // 10):
        world.advance(10)
        world.engine.keep_alive.refresh_due()


def refreshes(world):
    return [row for row in world.ledger.rows() if row.kind == "refresh"]


def test_it_is_off_by_default(world):
    assert world.engine.keep_alive is None


def test_an_idle_conversation_is_still_warm_after_twenty_minutes(worlds):
    world = worlds(keep_alive=True)
    agent = Agent(world, stream=False)
    first = agent.turn()
    idle(world, 1200)
    assert agent.turn().hits(first)
    assert [entry.body["max_tokens"] for entry in world.emulator.requests] == [100, 0, 0, 0, 0, 100]
    assert sum(row.cost_usd for row in world.ledger.rows()) == pytest.approx(world.cost())
    assert len(world.ledger.conversation(first.conversation)) == 2


def test_with_nothing_learnt_it_soon_gives_up(worlds):
    world = worlds(keep_alive=True)
    Agent(world).turn()
    idle(world, 5000)
    assert len(refreshes(world)) == 4


def test_it_stops_at_the_cap(worlds):
    world = worlds(keep_alive=True, keep_alive_cap_usd=0.004)
    Agent(world).turn()
    idle(world, 3000)
    assert 0.002 < sum(row.cost_usd for row in refreshes(world)) <= 0.004


def test_it_stops_when_a_refresh_writes(worlds):
    world = worlds(keep_alive=True)
    Agent(world).turn()
    world.emulator.advance(200)  # the entry expires earlier than keepwarm expects
    idle(world, 2000)
    assert [bool(row.write_5m_tokens) for row in refreshes(world)] == [True]


@pytest.mark.parametrize("options", [{"markers": ""}, {"model": "claude-opus-5", "tool_choice": {"type": "any"}}])
def test_nothing_is_refreshed_that_is_not_cached_or_that_the_api_would_refuse(worlds, options):
    world = worlds(keep_alive=True)
    Agent(world, **options).turn()
    idle(world, 600)
    assert not refreshes(world)
