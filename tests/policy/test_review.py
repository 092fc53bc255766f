import json

import pytest

from keepwarm.api.tools import read_tool
from keepwarm.errors import KeepwarmError, SettingsError
from keepwarm.policy.governor import Governor, read_policy
from keepwarm.policy.rules import ProposedChange
from keepwarm.settings import Settings
from keepwarm.store import versions
from keepwarm.store.database import open_database


def tool(name="t", description="one", **more):
    fields = {"name": name, "description": description, "input_schema": {"type": "object"}} | more
    return read_tool(json.dumps(fields).encode())


V1, V2, V3, OTHER = tool(), tool(description="two"), tool(description="three"), tool("other")


class Client:
    """One conversation, as the engine would put it to the governor."""

    def __init__(self, governor, owner="me", name="c1"):
        self.governor, self.owner, self.name, self.before = governor, owner, name, None

    def send(self, *wanted, record=True, **more):
        self.review = self.governor.review(
            wanted, before=self.before, owner=self.owner, conversation=self.name, record=record, **more
        )
        sent = [self.review.replaced.get(each.digest, each) for each in wanted]
        self.before = {each.name: each for each in sent if each}
        return [each.digest for each in self.before.values()]


@pytest.fixture
def operator(tmp_path):
    """The store through another connection, as the command line has it."""
    return open_database(str(tmp_path / "state.db"))


@pytest.fixture
def govern(operator):
    return lambda *rules: Governor(open_database(operator.name), Settings(policy={"rules": list(rules)}))


def log(database):
    return [(entry.name, entry.version, entry.change, entry.outcome) for entry in versions.history(database)]


def test_by_default_changes_pass_and_only_changes_are_stored(govern, operator):
    governor = govern()
    client = Client(governor)
    for wanted in ([V1], [V1], [V2, OTHER], [V2, OTHER], [V2]):
        assert client.send(*wanted) == [each.digest for each in wanted]
    for number in range(5):
        Client(governor, f"owner{number % 2}", f"later{number}").send(V2)
    Client(governor).send(V3, record=False)
    assert not governor.enforcing
    assert log(operator) == [
        ("t", 1, "declare", "allowed"),
        ("t", 2, "description", "allowed"),
        ("other", 1, "add", "allowed"),
        ("other", 1, "remove", "allowed"),
    ]


@pytest.mark.parametrize("rules", [[], [{"change": "description", "action": "hold"}]])
def test_a_repeated_request_costs_one_read(govern, rules):
    client = Client(govern(*rules))
    for wanted in (V1, V2, V2, V2):
        client.send(wanted)
    statements = []
    with client.governor.database.reading() as connection:
        connection.set_trace_callback(statements.append)
    client.send(V2)
    assert statements == ["SELECT epoch FROM tool_epoch"]


def test_a_hold_lasts_into_new_conversations_until_approved(govern, operator):
    client = Client(govern({"change": "description", "action": "hold"}))
    client.send(V1)
    assert client.send(V2) == [V1.digest]
    assert client.review.notes[0].endswith("keepwarm tools approve t 2")
    assert client.send(V2) == Client(client.governor, name="c2").send(V2) == [V1.digest]
    assert Client(govern(), name="no policy").send(V2, record=False) == [V2.digest]
    assert [each.version for each in versions.held(operator)] == [2]
    versions.approve(operator, "t", by="operator")
    assert client.send(V2) == [V2.digest] and not versions.held(operator)
    assert [outcome for *_, outcome in log(operator)] == ["allowed", "held", "approved", "allowed"]


@pytest.mark.parametrize("redefined", [V2, tool(strict=True)], ids=["description", "schema"])
def test_any_redefinition_by_a_client_may_write(govern, operator, redefined):
    client = Client(govern({"change": ["write"], "action": "hold"}))
    client.send(V1)
    assert client.send(redefined, OTHER) == [V1.digest, OTHER.digest] and "may write" in client.review.notes[0]
    assert Client(client.governor, name="c2").send(redefined) == [V1.digest]
    versions.approve(operator, "t", by="operator")
    assert client.send(redefined) == [redefined.digest]


@pytest.mark.parametrize(
    "rules",
    [
        [{"change": "write", "by": "mcp", "action": "hold"}],
        [{"change": ["declare", "description"], "action": "allow"}, {"action": "deny"}],
    ],
)
def test_only_a_rule_on_a_clients_writing_holds_its_redefinitions(govern, rules):
    client = Client(govern(*rules))
    client.send(V1)
    assert client.send(V2) == [V2.digest]


def test_a_denial_reaches_running_conversations_and_no_approval_lifts_it(govern, operator):
    client = Client(govern())
    client.send(V1, OTHER)
    client.governor = govern({"name": ["x", "oth*"], "action": "deny"})
    versions.approve(operator, "other", 1, by="operator")
    assert client.send(V1, OTHER) == client.send(V1, OTHER) == [V1.digest]


def test_the_clients_own_tool_additions_are_judged(govern):
    client = Client(govern({"change": ["add", "schema"], "action": "hold"}))
    assert client.send(V1, OTHER, inline={OTHER.digest}) == [V1.digest]
    assert client.send(V1, V2) == client.send(V1, V2) == [V2.digest] and not client.review.replaced
    assert client.send(V1, V2, tool(description="two", strict=True)) == [V2.digest]


def test_rollback_and_rejection_apply_with_no_policy(govern, operator):
    client = Client(govern())
    for wanted in (V1, V2, V3):
        client.send(wanted)
    assert versions.rollback(operator, "t", by="operator").version == 2
    assert client.send(V3) == [V2.digest] and client.review.withdrawn == {V3.digest}
    versions.rollback(operator, "t", by="operator")
    assert client.send(tool(description="three", defer_loading=True)) == [V1.digest] and client.before["t"].deferred
    versions.reject(operator, "t", 1, by="operator")
    assert client.send(V3) == []
    versions.approve(operator, "t", 3, by="operator")
    assert client.send(V3) == [V3.digest]


def test_one_owners_definition_never_stands_in_for_anothers(govern, operator):
    governor = govern()
    mine, theirs, copier = Client(governor), Client(governor, "them", "c2"), Client(governor, "copier", "c3")
    mine.send(V1)
    theirs.send(V2)
    with pytest.raises(KeepwarmError, match="ambiguous"):
        versions.rollback(operator, "t", by="operator")
    mine.send(V3)
    copier.send(V3)
    assert versions.rollback(operator, "t", 1, by="operator").version == 1
    assert (mine.send(V3), theirs.send(V2), copier.send(V3)) == ([V1.digest], [V2.digest], [])


@pytest.mark.parametrize(
    ("table", "kinds", "action"),
    [
        ({}, {"declare"}, "allow"),
        *(({}, {kind}, "hold") for kind in ("add", "description", "schema", "write")),
        ({"trust": "gi*"}, {"write"}, "allow"),
        ({"trust": ["git"], "rules": [{"change": "write", "action": "deny"}]}, {"schema", "write"}, "deny"),
        ({"rules": [{"name": "t", "action": "allow"}, {"action": "deny"}]}, {"schema"}, "hold"),
        ({"rules": [{"change": "description", "action": "allow"}]}, {"description"}, "allow"),
        ({"rules": [{"change": "description", "action": "allow"}]}, {"description", "schema"}, "hold"),
    ],
)
def test_rulings_on_a_servers_change(table, kinds, action):
    assert read_policy(table).judge(ProposedChange("t", frozenset(kinds), "mcp", "git")).action == action


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"trusted": []}, "'trusted'.*Did you mean 'trust'"),
        ({"rules": [{"action": "deny", "names": "x"}]}, "'names' in rule 1"),
        ({"rules": [{"action": "block"}]}, "'block'"),
        ({"rules": [{"action": "deny", "change": "remove"}]}, "removals always pass"),
    ],
)
def test_a_bad_policy_is_named(table, message):
    with pytest.raises(SettingsError, match=message):
        read_policy(table)
