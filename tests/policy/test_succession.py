"""Many users and applications on one key and one store. Every agent is a worker of its own."""

import html
import re
import shlex
from types import SimpleNamespace

import pytest

from keepwarm import Toolbox
from keepwarm.emulator import Emulator
from keepwarm.settings import load_settings
from keepwarm.store.database import open_database
from keepwarm.store.ledger import Ledger
from keepwarm.web.pages import Pages
from tests.gateway.support import HELLO, Served
from tests.policy.test_command import FixedTools, run
from tests.toolbox.support import Agent, ChangingServer, call, definition, listed

V1, V2, V3 = (definition("search", f"Version {n}.") for n in (1, 2, 3))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pay(*accounts):
    return definition("search", account={"enum": list(accounts)} if accounts else {})


class Person(Agent):
    count = 0

    def __init__(self, *history, app=None, user=None):
        Person.count += 1
        super().__init__(None, opening=f"I am person {Person.count}.")
        self.options = {"extra_headers": {"keepwarm-labels": f"app={app}"} if app else {}}
        self.options |= {"metadata": {"user_id": user}} if user else {}
        for tool in history:
            self.gets(tool)

    def gets(self, tool):
        self.chat = FixedTools(tool, definition("other"))
        self.step("other")
        found = self.answered[-1].offered.get("search")
        return found and {key: found[key] for key in tool}


@pytest.mark.parametrize("app", [None, "shop"])
@pytest.mark.parametrize("named", [False, True])
def test_one_users_definition_is_no_version_of_anothers(app, named):
    Person(pay("ann"), app=app, user=named and "ann")
    bob = Person(pay("bob"), app=app, user=named and "bob")
    assert "ambiguous" in run("rollback", "search", fails=True)
    assert "Nothing to roll back" in run("rollback", "search", "1", fails=True)
    assert bob.gets(pay("bob")) == pay("bob")
    run("reject", "search", "2")
    assert bob.gets(pay("bob")) is None


@pytest.mark.parametrize("app", [None, "shop"])
@pytest.mark.parametrize("named", [False, True])
def test_what_one_user_had_before_a_common_definition_stays_theirs(app, named):
    ann = Person(pay("ann"), pay(), app=app, user=named and "ann")
    bob = Person(pay(), app=app, user=named and "bob")
    warned = run("rollback", "search")
    assert ("1 named user" if named else "the unnamed users of 1 key") in warned and "will go without search" in warned
    [conversation] = re.findall("include (\\w+)", warned)
    assert named is False or not run("log", "search", "--conversation", conversation, "--json")  # Only Ann changed it.
    assert (ann.gets(pay()), bob.gets(pay())) == (pay("ann"), None)


def test_named_users_keep_their_descriptions_to_themselves():
    Person(V1, app="shop", user="ann")
    bob = Person(V2, app="shop", user="bob")
    run("rollback", "search", "1", fails=True)
    assert bob.gets(V2) == V2


def test_a_run_of_versions_that_may_be_one_for_each_user_is_ambiguous():
    for tool in (V1, V2, V3):
        Person(tool, app="shop")
    assert "may each belong to one user" in run("rollback", "search", fails=True)


def test_unnamed_applications_share_no_history():
    one, other = Person(V1), Person(V2)
    assert "ambiguous" in run("rollback", "search", fails=True)
    one.gets(V3)
    assert "Version 1" in run("diff", "search") and "Version 2" not in run("diff", "search")
    run("rollback", "search", "1")
    assert (one.gets(V3), Person().gets(V3), other.gets(V2)) == (V1, V1, V2)


@pytest.mark.parametrize("users", [[None] * 3, ["ann", "bob", "cy"]])
def test_a_named_application_is_rolled_back_across_a_deployment(users):
    for user in users[:2]:
        Person(V1, app="shop", user=user)
    bank, shop = Person(V3, V2, app="bank"), Person(V2, app="shop", user=users[2])
    assert "--app: bank, shop" in run("rollback", "search", fails=True)
    restored = run("rollback", "search", "--app", "shop", "--json")
    assert restored["version"] == 1 and "warning" not in restored
    assert (shop.gets(V2), Person(app="shop", user="new").gets(V2), bank.gets(V2)) == (V1, V1, V2)
    assert [each["status"] for each in run("list", "search", "--app", "bank", "--json")] == ["allowed"] * 2
    assert {each["app"] for each in run("log", "--app", "shop", "--json")} == {"shop"}
    assert "of the application none" in run("diff", "search", "--app", "none", fails=True)


def test_a_hold_binds_every_user_of_the_key(tmp_path):
    (tmp_path / "keepwarm.toml").write_text('[[policy.rules]]\nchange = "description"\naction = "hold"')
    Person(V1, user="bob")
    assert Person(V1, user="ann").gets(V2) == Person(user="cy").gets(V2) == V1
    run("approve", "search")
    assert Person(user="cy").gets(V2) == V2


@pytest.mark.parametrize("tools", [(pay("ann"), pay("bob")), (V1, V2)])
def test_a_shared_history_under_a_policy_hands_over_no_definition(tmp_path, tools):
    (tmp_path / "keepwarm.toml").write_text('[[policy.rules]]\nchange = ["description", "schema"]\naction = "hold"')
    ann, bob = Person(tools[0]), Person()
    bob.messages, bob.client, bob.emulator = list(ann.messages), ann.client, ann.emulator
    bob.messages[-1] = {"role": "user", "content": [*ann.messages[-1]["content"], {"type": "text", "text": "Bob."}]}
    ann.gets(tools[0])
    assert tools[0] not in (bob.gets(tools[1]), bob.gets(tools[1]))


def test_the_gateway_names_its_application_by_a_flag_or_a_header(tmp_path):
    emulator, state = Emulator(), tmp_path / "state.db"
    with (
        emulator.serve() as url,
        Served(SimpleNamespace(url=url, emulator=emulator), state, "--labels", "app=shop") as gateway,
    ):
        gateway.post(HELLO | {"tools": [V1]})
        gateway.post(HELLO | {"tools": [V2]}, headers={"keepwarm-labels": "app=bank"})
    assert [each["apps"] for each in run("list", "--state", str(state), "--json")] == [["shop"], ["bank"]]


def tools_page():
    settings = load_settings()
    pages = Pages(Ledger(open_database(settings.state)), settings)
    status, page = pages.page("/tools", {})
    assert status == 200
    return html.unescape(re.sub("<[^>]+>", "", page.partition("Held changes")[2].partition("<h2>History")[0]))


DIFF_HEADINGS = ("--- ", "+++ ", "@@")  # The page words these in its own way.
LONG = "Reads a file. " * 100


@pytest.mark.parametrize(
    ("changed", "shown"),
    [
        (
            listed("read", LONG + "The end.", read_only=True, schema={"type": "object", "properties": {"path": {}}}),
            ["The end.", '"path"', "an MCP server made this change by itself"],
        ),
        (listed("read", LONG), ["The definitions are the same.", "now says that it writes"]),
        (listed("read", LONG + "\u200b\ufe0f\u3164\U000e0041", read_only=True), [r"\u200b\ufe0f\u3164\U000e0041"]),
    ],
    ids=["several changes", "writes", "invisible"],
)
def test_the_dashboard_shows_the_whole_of_a_held_change(tmp_path, changed, shown):
    server = ChangingServer(tmp_path, listed("read", LONG, read_only=True))
    with Toolbox(deferral="off", startup_timeout=60) as box:
        box.add_mcp(server.config)
        (chat := box.conversation()).tools([])
        server.set(changed)
        call(chat, "mcp__srv__read")
        page = tools_page()
        lines = [line for line in run("diff", "mcp__srv__read").splitlines() if not line.startswith(DIFF_HEADINGS)]
        assert [each for each in [*shown, *lines] if each not in page] == []
        command = shlex.split(re.search("keepwarm tools (approve.*)", page)[1])
        assert command[-2:] == ["--state", box.database.name] and "Approved" in run(*command)
