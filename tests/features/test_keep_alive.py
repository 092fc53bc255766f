import threading
import time

import pytest

from keepwarm.engine import Engine
from keepwarm.features.keep_alive.pacing import EARLIEST_SECONDS, MOST_AT_ONCE, Pace
from tests.support.world import Agent, prose


def idle(world, seconds, step=10):
    for _ in range(seconds // step):
        world.advance(step)
        world.engine.keep_alive.refresh_due()


def refreshes(world):
    return [row for row in world.ledger.rows() if row.kind == "refresh"]


def test_it_is_off_by_default(world):
    assert world.engine.keep_alive is None


@pytest.mark.parametrize("via", ["engine", "gateway"])
def test_an_idle_conversation_is_still_warm_after_twenty_minutes(worlds, via):
    world = worlds(keep_alive=True, via=via)
    agent = Agent(world, stream=False)
    first = agent.turn()
    idle(world, 1200)
    assert agent.turn().hits(first)
    assert [entry.body["max_tokens"] for entry in world.emulator.requests] == [100, 0, 0, 0, 0, 100]
    assert sum(row.cost_usd for row in world.ledger.rows()) == pytest.approx(world.cost())
    assert len(world.ledger.conversation(first.conversation)) == 2


def test_an_entry_of_an_hour_is_not_refreshed_because_the_head_has_a_shorter_one(worlds):
    world = worlds(keep_alive=True)
    short, long = Agent(world, markers="tools system", tools=20), Agent(world, markers="", tools=20)
    short.turn()
    long.messages[0]["content"], long.fields["cache_control"] = prose("task", 4000), {"type": "ephemeral", "ttl": "1h"}
    long.turn()
    conversation = long.turn().conversation
    idle(world, 1200)
    assert [row for row in refreshes(world) if row.conversation == conversation and row.parent] == []


def test_the_saving_is_true_when_it_keeps_a_split_prompt_warm(worlds):
    kept, direct = worlds(keep_alive=True), worlds(via="direct")
    for world in (kept, direct):
        for name in range(16):
            rules = "\n".join(prose(n, 60) for n in range(100))
            agent = Agent(world, system=f"{rules}\nUser: {name}", markers="system last", thinking=False)
            for _ in range(3):
                agent.turn()
            idle(world, 700) if world is kept else world.advance(700)
    saved = sum(row.saved_usd for row in kept.ledger.rows())
    assert saved == pytest.approx(direct.cost() - kept.cost(), abs=0.05 * direct.cost())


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


@pytest.mark.parametrize(
    "options", [{"markers": "", "tools": 0, "system": ""}, {"model": "claude-opus-5", "tool_choice": {"type": "any"}}]
)
def test_nothing_is_refreshed_that_is_not_cached_or_that_the_api_would_refuse(worlds, options):
    world = worlds(keep_alive=True)
    Agent(world, **options).turn()
    idle(world, 600)
    assert not refreshes(world)


def own_prompt(world, name, words=3000, **options):
    agent = Agent(world, tools=0, system=f"{name} {prose('rules', words)}", **options)
    agent.headers = {"keepwarm-labels": "app=chat"}
    return agent


def talk(agent):
    return agent.turn({"type": "text", "text": f"Reply {agent.turns}."})


def test_it_stops_where_nobody_comes_back(worlds):
    world = worlds(keep_alive=True)
    for number in range(25):
        last = talk(own_prompt(world, number))
        idle(world, 600)
    assert 0 < len(refreshes(world)) < 25
    assert last.conversation not in {row.conversation for row in refreshes(world)}


def test_it_looks_past_intervals_in_which_nobody_returns(worlds):
    world = worlds(keep_alive=True, ttl="5m")
    agent, results = own_prompt(world, "a"), []
    for _ in range(7):
        results.append(talk(agent))
        idle(world, 2400)
    assert not results[1].usage.read and results[-1].hits(results[-2])


def test_pauses_of_hours_get_an_hour_and_hourly_refreshes(worlds):
    world = worlds(keep_alive=True)
    agent = own_prompt(world, "a")
    for _ in range(7):
        before, sent = talk(agent), len(refreshes(world))
        idle(world, 9000, step=30)
    assert talk(agent).hits(before) and len(refreshes(world)) - sent == 2


def test_a_small_prompt_is_not_worth_a_request(worlds):
    world = worlds(keep_alive=True)
    assert talk(own_prompt(world, "a", words=700)).usage.cached
    idle(world, 600)
    assert not refreshes(world)


@pytest.mark.parametrize("words", [10, 3000])
def test_a_shared_head_is_refreshed_once(worlds, words):
    world = worlds(keep_alive=True)

    def ask(number):
        agent = Agent(world, markers="system last")
        agent.messages = [{"role": "user", "content": f"{number} {prose('question', words)}"}]
        return agent.turn()

    for number in range(5):
        head = ask(number).usage.read
    idle(world, 400)
    reads = [row.read_tokens for row in refreshes(world)]
    # Where each conversation has much of its own to lose, their refreshes renew the head.
    assert reads == [pytest.approx(head, rel=0.02)] if words == 10 else len(reads) == 5 and min(reads) > head
    assert ask(5).usage.read == head > 9000


@pytest.mark.parametrize("via", ["gateway", "middleware"])
@pytest.mark.parametrize("words", [10, 3000])
def test_a_customer_pays_for_its_own_refreshes_and_for_none_of_a_shared_head(worlds, via, words):
    world = worlds(keep_alive=True, via=via)
    for number in range(5):
        agent = Agent(world, markers="system last", stream=False, billing_policy={"bill_to": "user_profile"})
        agent.headers = {"Anthropic-User-Profile-Id": f"customer {number}"}
        agent.messages = [{"role": "user", "content": f"{number} {prose('question', words)}"}]
        agent.turn()
    assert len({row.user_id for row in world.ledger.rows()} - {0}) == 5
    idle(world, 400)
    sent = world.emulator.requests[5:]
    billed = [(entry.headers.get("anthropic-user-profile-id"), "billing_policy" in entry.body) for entry in sent]
    assert sorted(billed) == ([(None, False)] if words == 10 else [(f"customer {n}", True) for n in range(5)])


def test_a_side_request_does_not_end_it_but_another_replicas_request_does(worlds):
    world = worlds(keep_alive=True)
    agent, first_replica = Agent(world), world.engine.keep_alive
    agent.turn()
    agent.headers = {"keepwarm-side-request": "1"}
    agent.send()
    world.advance(280)
    assert first_replica.refresh_due() == 1
    world.engine, agent.headers = Engine(world.settings, world.ledger.database, lambda: world.now), {}
    agent.turn()
    world.advance(280)
    assert first_replica.refresh_due() + world.engine.keep_alive.refresh_due() == 1


def test_the_daily_cap_serves_the_most_valuable_and_outlasts_a_restart(worlds, caplog):
    world = worlds(keep_alive=True, keep_alive_daily_cap_usd=0.003)
    results = [talk(own_prompt(world, words, words)) for words in (3000, 7000, 4000)]
    idle(world, 600)
    assert [row.conversation for row in refreshes(world)] == [results[1].conversation]
    assert "keep_alive_daily_cap_usd" in caplog.text
    for wait, count in ((0, 1), (86400, 2)):
        world.advance(wait)
        world.restart()
        agent = own_prompt(world, wait, 4000)
        agent.headers = {"keepwarm-labels": f"app=new{wait}"}
        talk(agent)
        idle(world, 300)
        assert len(refreshes(world)) == count


def test_a_host_that_looks_once_a_minute_is_not_too_late(worlds):
    world = worlds(keep_alive=True)
    agent = Agent(world)
    first = agent.turn()
    idle(world, 840, step=60)
    assert agent.turn().hits(first)


def test_none_is_sent_that_might_arrive_late(worlds, caplog):
    world = worlds(keep_alive=True)
    Agent(world).turn()
    world.advance(299)
    assert world.engine.keep_alive.refresh_due() == 0
    assert "falling behind: 1 " in caplog.text


def test_a_crowd_before_a_slow_upstream_loses_the_least_valuable_and_pays_for_no_write(worlds, caplog):
    world, one_at_a_time = worlds(keep_alive=True), threading.Lock()
    results = [talk(own_prompt(world, number, 2000 + 50 * number)) for number in range(40)]
    answer = world._direct

    def slowly(*request):
        with one_at_a_time:
            time.sleep(0.005)  # so that the others queue behind it
            world.advance(1)
            return answer(*request)

    world._direct = slowly
    world.advance(270)
    world.engine.keep_alive.refresh_due()
    served = {row.conversation for row in refreshes(world) if row.read_tokens}
    assert not any(row.write_5m_tokens for row in refreshes(world))
    assert results[-1].conversation in served and results[0].conversation not in served
    assert "falling behind" in caplog.text


def test_a_crowd_starts_early_if_it_must():
    pace = Pace(latencies=(2,))
    assert pace.backlog([100] * 400) == 0
    left, waiting = EARLIEST_SECONDS, 5000
    while waiting > 0:
        waiting -= min(MOST_AT_ONCE, waiting if left <= pace.lead else pace.backlog([left] * waiting))
        left -= 2
    assert pace.margin < left < pace.lead


def test_one_straggler_does_not_end_the_other_refreshes():
    pace = Pace(latencies=(1,) * 20)
    pace.note_refresh(0, 60)
    assert pace.margin == 5
    pace.note_refresh(40, 60)
    assert pace.margin == 43 < pace.lead


def test_beyond_the_memory_bound_requests_are_compressed_and_then_dropped(worlds, monkeypatch, caplog):
    world = worlds(keep_alive=True)
    monkeypatch.setattr("keepwarm.features.keep_alive.held.MAX_HELD_BYTES", 100_000)
    conversations = [talk(own_prompt(world, number)).conversation for number in range(10)]
    assert world.engine.keep_alive.held.bytes <= 100_000
    idle(world, 300)
    served = [row.conversation for row in refreshes(world) if row.read_tokens]
    assert 5 < len(served) < 10 and set(served) == set(conversations[-len(served) :])
    assert "out of room" in caplog.text
