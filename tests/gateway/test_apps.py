"""`[apps.NAME]`, through every way in."""

import pytest

from keepwarm.analysis.rehearsal import Rehearsal, temporary_store
from keepwarm.engine import Call
from keepwarm.settings import Settings
from tests.support.world import Agent, tool

WAYS = pytest.mark.parametrize("via", ["gateway", "middleware"])


def agent_of(world, app, **options):
    agent = Agent(world, **options)
    agent.headers = {"keepwarm-labels": f"app={app}"} if app else {}
    return agent


@WAYS
def test_one_application_has_settings_of_its_own(make_world, via):
    world = make_world(via, apps={"search": {"defer": ["t1", "t2"]}, "pilot": {"holdout": 100, "labels": "team=a"}})
    results = {app: agent_of(world, app).turn() for app in ("search", "pilot", "other", None)}
    offered = {app: "t1" in result.seen.offered for app, result in results.items()}
    assert offered == {"search": False, "pilot": True, "other": True, None: True}
    rows = [*world.ledger.rows()]
    assert [row.arm for row in rows] == ["keepwarm", "holdout", "keepwarm", "keepwarm"]
    assert rows[1].labels == '{"app":"pilot","team":"a"}'


@WAYS
def test_the_default_label_names_the_application_too(make_world, via):
    world = make_world(via, labels="app=pay", observe=True, apps={"pay": {"observe": False}})
    assert [agent_of(world, app).turn().action for app in (None, "other")] == ["new", "passed"]


def test_a_caller_cannot_escape_the_policy_by_naming_an_observed_application(make_world):
    policy = {"rules": [{"name": "wipe", "action": "deny"}]}
    world = make_world("gateway", policy=policy, apps={"trial": {"observe": True}})
    result = agent_of(world, "trial", tools=[tool("t0"), tool("wipe")]).turn()
    assert (result.action, [*result.seen.offered]) == ("passed", ["t0"])


def test_only_the_application_that_asks_is_kept_alive_until_a_reload_ends_that(make_world):
    world = make_world(apps={"chat": {"keep_alive": True}})
    held = world.engine.keep_alive.held.by_key
    for app in ("chat", "other"):
        agent = agent_of(world, app, key=app)
        agent.result_words = 4000
        for _ in range(3):
            agent.turn()
    assert {idle.row.labels for idle in held.values()} == {'{"app":"chat"}'}
    world.engine.with_settings(Settings(apps={"other": {"keep_alive": True}}))
    assert not held


def test_a_rehearsal_tries_the_settings_that_it_is_given():
    with temporary_store() as store:
        engine = Rehearsal(Settings(ttl="1h", apps={"a": {"ttl": "5m", "holdout": 100}}), store).engine
        settings = engine.for_call(Call(b"", {"keepwarm-labels": "app=a"}, "", "anthropic")).settings
    assert (settings.ttl, settings.holdout) == ("1h", 0)
