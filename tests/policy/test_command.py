"""`keepwarm tools` beside a client whose requests go through the middleware."""

import json
import time

import pytest
from click.testing import CliRunner

from keepwarm.cli import main
from keepwarm.settings import load_settings
from keepwarm.store import retention, versions
from keepwarm.store.database import open_database
from tests.toolbox.support import Agent, definition

ONE, TWO = definition("lookup", "Version one."), definition("lookup", "Version two.\x1b[2J\U000e0041")


class FixedTools:
    """In a toolbox's place: an application that declares its tools itself."""

    def __init__(self, *declared):
        self.declared = list(declared)

    def tools(self, messages):
        return self.declared

    def run(self, reply):
        return [{"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "ok"}]


def send(agent, *tools):
    agent.chat = FixedTools(*tools)
    agent.step("lookup")
    return agent.answered[-1].offered["lookup"]["description"]


def run(*arguments, fails=False):
    result = CliRunner().invoke(main, ["tools", *arguments], catch_exceptions=False)
    assert bool(result.exit_code) is fails, result.output
    return json.loads(result.output) if "--json" in arguments else result.output


@pytest.fixture
def agent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "keepwarm.toml").write_text('[[policy.rules]]\nchange = "description"\naction = "hold"')
    agent = Agent(None)
    assert send(agent, ONE) == send(agent, TWO) == "Version one."
    return agent


def test_hold_diff_approve_and_roll_back(agent):
    assert [(each["version"], each["status"]) for each in run("list", "--json")] == [(1, "allowed"), (2, "held")]
    assert '+  "description": "Version two.\\u001b[2J\\U000e0041"' in run("diff", "lookup")
    assert "Approved lookup v2" in run("approve", "lookup", "--reason", "read it")
    assert send(agent, TWO) == TWO["description"] and agent.misses == []
    assert run("rollback", "lookup", "--json")["version"] == 1
    assert send(agent, TWO) == send(agent, TWO) == "Version one."
    assert b"Version two" not in agent.answered[-1].raw and agent.misses == [3]

    log = run("log", "lookup", "--json")
    assert [each["outcome"] for each in log[:6]] == [
        "allowed",
        "held",
        "approved",
        "allowed",
        "rolled back",
        "restored",
    ]
    then = [run("list", "--conversation", log[0]["conversation"], "--request", n, "--json")[0] for n in "0123"]
    assert [each["definition"] for each in then] == [ONE, ONE, TWO, ONE]
    assert [each["by"].split(":")[0] for each in then] == ["client", "client", "operator", "operator"]
    assert then[2]["reason"] == "read it" and "read it" in run("log")
    assert "requests 0 to 4" in run("list", "--conversation", log[0]["conversation"], "--request", "5", fails=True)


def test_rejecting_a_held_version_costs_no_miss(agent):
    assert run("reject", "lookup", "--json")["status"] == "rejected"
    assert send(agent, TWO) == "Version one." and agent.misses == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["approve", "lokup"], "No tool named lokup"),
        (["approve", "lookup", "7"], "has no version 7. Name one of its versions: 1 (allowed), 2 (held)"),
        (["rollback", "lookup"], "no earlier version"),
        (["list", "--conversation", "x"], "no conversation x"),
        (["list", "--request", "1"], "needs --conversation"),
        (["list", "--state", "absent.db"], "There is no store"),
    ],
)
def test_mistakes_are_named(agent, arguments, message):
    assert message in run(*arguments, fails=True)


def test_forgetting_drops_what_nothing_else_needs_and_keeps_decisions(agent):
    database = open_database(load_settings().state)
    send(agent, ONE, definition("private"), definition("shared"))
    send(Agent(None), ONE, definition("shared"))
    run("reject", "lookup", "2")
    conversation = versions.history(database)[0].conversation
    retention.forget(database, conversation)
    versions.prune(database, [conversation])
    assert [(each.name, each.version) for each in versions.versions(database)] == [
        ("lookup", 1),
        ("lookup", 2),
        ("shared", 1),
    ]
    assert versions.history(database, "shared") and not versions.history(database, conversation=conversation)
    retention.expire(database, time.time() + 1)
    versions.prune(database, [], time.time() + 1)
    assert [(each.version, each.status) for each in versions.versions(database)] == [(2, "rejected")]
