"""`ttl = "auto"`, judged by the emulator's bills."""

import pytest

from keepwarm.emulator import Emulator
from tests.support.world import MARK, Agent, prose, text


def chat(world, pause, turns=4, name="", **options):
    """One conversation with a head of its own. Gives the usage of each request."""
    agent = Agent(world, system=f"Support. {name or world.now} {prose('rules', 4000)}", **options)
    agent.headers = {"keepwarm-labels": f"app={name or 'chat'}"}
    agent.messages = [{"role": "user", "content": f"{world.now} {prose('question', 3000)}"}]
    usages = []
    for _ in range(turns):
        usages.append(agent.turn().usage)
        world.advance(pause)
    return usages


def teach(world, **options):
    for _ in range(2):
        chat(world, 900, **options)


@pytest.mark.parametrize("markers", ["top", "tools system last", ""])
def test_long_pauses_earn_an_hour(worlds, markers):
    world, direct = worlds(), worlds(via="direct")
    for each in (world, direct):
        usages = [chat(each, 900, turns=6, markers=markers) for _ in range(5)][-1]
        assert all(usage.read for usage in usages[2:]) == (each is world)
    assert world.cost() < 0.65 * direct.cost()


@pytest.mark.parametrize("pause", [20, 5000])
def test_pauses_that_an_hour_would_not_help_earn_nothing(world, pause):
    assert not any(usage.write_1h for _ in range(6) for usage in chat(world, pause))


def test_two_returns_are_not_evidence(world):
    assert not any(usage.write_1h for usage in chat(world, 900, turns=3))


def test_nor_are_they_without_a_label_though_the_account_has_seen_them_too(world):
    agent = Agent(world)
    for _ in range(3):
        assert not agent.turn().usage.write_1h
        world.advance(900)


def test_replicas_share_what_was_learnt(world):
    teach(world)
    world.restart()
    assert chat(world, 0, turns=1)[0].write_1h


def test_each_application_has_its_own_pauses(world):
    teach(world, name="slow")
    hours = [any(usage.write_1h for usage in chat(world, 10, name="quick")) for _ in range(4)]
    assert hours[0] and not any(hours[2:])  # It starts from its account's.
    assert chat(world, 0, turns=1, name="slow")[0].write_1h


def test_users_with_prompts_of_their_own_learn_from_their_account(world):
    for number in range(5):
        agent, hours = Agent(world, system=prose(number, 8000)), []
        for _ in range(4):
            hours.append(agent.turn().usage.write_1h)
            world.advance(900)
    assert hours[0]


def test_it_follows_a_change_of_habits(world):
    teach(world)
    hours = [bool(chat(world, 200, turns=2)[0].write_1h) for _ in range(20)]
    assert hours[0] and not any(hours[-8:])


def test_a_warm_conversation_is_not_rewritten_for_the_sake_of_an_hour(world):
    early = Agent(world)
    early.headers = {"keepwarm-labels": "app=chat"}
    others = [Agent(world, system=prose(n, 4000)) for n in range(6)]
    before = early.turn()
    for tick in range(16):
        for other in others if tick % 4 == 0 else ():
            other.headers, other.result_words = early.headers, 5
            latest = other.turn()
        world.advance(200)
        result = early.turn()
        assert result.hits(before) and not result.usage.write_1h
        before = result
    assert latest.usage.write_1h
    world.advance(400)
    assert early.turn().usage.write_1h


@pytest.mark.parametrize(
    ("on_system", "on_last", "top", "hours"),
    [
        (None, "5m", False, (True, False)),
        ("5m", None, False, (False, False)),
        ("1h", None, False, (True, True)),
        (None, None, "5m", (True, False)),
        (None, "5m", None, (True, False)),
        (None, None, None, (True, True)),
    ],
)
def test_a_stated_lifetime_is_kept_and_the_order_stays_legal(world, on_system, on_last, top, hours):
    def marker(ttl):
        return MARK | ({"ttl": ttl} if ttl else {})

    teach(world)
    body = Agent(world, markers="").request() | ({} if top is False else {"cache_control": marker(top)})
    body["system"] = [text(prose("new", 3000), cache_control=marker(on_system))]
    body["messages"] = [{"role": "user", "content": [text(prose("ask", 3000), cache_control=marker(on_last))]}]
    result = world.post(body, headers={"keepwarm-labels": "app=chat"})
    assert (result.status, len(result.attempts)) == (200, 1)
    sent = result.wire["system"][-1], result.wire["messages"][0]["content"][0]
    assert tuple(block.get("cache_control", {}).get("ttl") == "1h" for block in sent) == hours


def test_a_fixed_ttl_leaves_the_clients_markers_alone(worlds):
    world = worlds(ttl="5m")
    teach(world)
    assert not chat(world, 0, turns=1)[0].write_1h


@pytest.mark.parametrize("markers", ["system last", "top", ""])
def test_a_job_every_twenty_minutes_gets_a_lasting_head_and_a_short_tail(world, markers):
    for number in range(7):
        agent = Agent(world, markers=markers)
        agent.messages = [{"role": "user", "content": prose(number, 2000)}]
        usage = agent.turn().usage
        world.advance(1200)
    assert usage.read > 9000 and not usage.write_1h


class ShortOnly(Emulator):
    asked = 0

    def handle(self, method, path, headers, body):
        self.asked += b'"1h"' in body
        return super().handle(method, path, headers, body.replace(b'"1h"', b'"5m"'))


def test_it_stops_asking_an_upstream_that_writes_five_minutes(worlds, caplog):
    world = worlds(emulator=ShortOnly())
    teach(world)
    world.restart()
    world.emulator.asked = 0
    caplog.clear()
    chat(world, 400, turns=6)
    assert world.emulator.asked == 1
    assert caplog.text.count("does not honour 1-hour") == 1


def fleet(world, markers, pauses):
    """Conversations with one head, a new one every two minutes. Their pauses are in minutes."""
    waiting, results = [], []
    for minute in range(130):
        if minute < 60 and minute % 2 == 0:
            agent = Agent(world, markers=markers)
            agent.messages, agent.result_words = [{"role": "user", "content": f"{minute} {prose(1, 2000)}"}], 200
            waiting.append((minute, agent))
        for _, agent in [each for each in waiting if each[0] == minute]:
            results.append(agent.turn())
            if agent.turns <= len(pauses):
                waiting.append((minute + pauses[agent.turns - 1], agent))
        world.advance(60)
        if world.via != "direct" and world.engine.keep_alive:
            world.engine.keep_alive.refresh_due()
    return results


def test_a_head_that_a_busy_fleet_keeps_warm_is_upgraded_once(world):
    results = fleet(world, "top", (1, 12, 1, 12, 12))
    assert results[-1].usage.write_1h
    assert sum(not result.usage.read for result in results) == 2


@pytest.mark.parametrize("settings", [{}, {"keep_alive": True}, {"keep_alive": True, "ttl": "5m"}])
def test_the_reported_saving_is_the_difference_between_two_bills(worlds, settings):
    world, direct = worlds(**settings), worlds(via="direct")
    for each in (world, direct):
        fleet(each, "system last", (1, 12, 8, 20))
    saved = direct.cost() - world.cost()
    assert saved > 0.1 * direct.cost()
    assert sum(row.saved_usd for row in world.ledger.rows()) == pytest.approx(saved, abs=0.02 * direct.cost())
