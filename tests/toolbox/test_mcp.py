import json
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from keepwarm.errors import SettingsError
from keepwarm.store import versions
from keepwarm.toolbox import servers
from keepwarm.toolbox.config import read_servers
from keepwarm.toolbox.entries import mcp_name
from tests.toolbox.support import OPUS, SONNET, ChangingServer, call, definition, eventually, listed, offered, text

READ = listed("read", "Old.", read_only=True)
NEW_READ = listed("read", "New.", read_only=True)
ANNOUNCE = listed("announce")
ILLEGAL_KEYS = ["$filter", "ids[]", "größe", "a" * 65, "", "a\n"]


@pytest.fixture
def connect(make_box, tmp_path):
    def connect(*tools, flags=("--legacy",), id=None, model=None, **options):
        server = ChangingServer(tmp_path, *tools, flags=flags)
        box = make_box(server, deferral="off", **options)
        chat = box.conversation(id, model=model)
        chat.tools([])
        return server, box, chat

    return connect


def announce(chat, *tools):
    assert "is_error" not in call(chat, "mcp__srv__announce", tools=[ANNOUNCE, *tools])


def test_pages_images_errors_and_awkward_schemas(connect):
    either = {"type": "object", "oneOf": [{"properties": {"a": {"type": "string"}}}, {"properties": {"b": {}}}]}
    broken = {"type": "object", "properties": {"a": {"type": "text"}}}
    dialect = {"type": "object", "properties": {"a": {"pattern": r"\p{L}"}}}
    names = {"picture": None, "fail": None, "either": either, "broken": broken, "dialect": dialect}
    _, _, chat = connect(*(listed(name, schema=schema) for name, schema in names.items()))
    tools = {tool["name"].removeprefix("mcp__srv__"): tool for tool in chat.tools([])}
    assert tools.keys() == names.keys() - {"broken"}
    assert tools["either"]["input_schema"] == {"type": "object", "properties": {"a": {"type": "string"}, "b": {}}}
    image, audio = call(chat, "mcp__srv__picture")["content"]
    assert image["source"]["media_type"] == "image/png" and "Left out" in audio["text"]
    assert call(chat, "mcp__srv__fail")["is_error"]
    assert text(call(chat, "mcp__srv__dialect", a="é")).startswith("dialect")


def test_names_are_legal_and_distinct():
    pairs = [("a", "b__c"), ("a__b", "c"), ("a_", "b"), ("a", "_b"), ("a.b", "c"), ("a_b", "c"), ("a", "x.y")]
    pairs += [
        ("a", "x_y"),
        ("a", "x/y"),
        ("天气", "查"),
        ("天气", "询"),
        ("a", "z" * 200),
        ("a", "z" * 201),
        ("s" * 200, "t"),
    ]
    names = {mcp_name(*pair) for pair in pairs}
    assert len(names) == len(pairs) and all(re.fullmatch(r"[a-zA-Z0-9_-]{1,128}", name) for name in names)


def test_a_server_cannot_take_a_functions_name(make_box, tmp_path):
    box = make_box(deferral="off")
    box.add(definition("mcp__srv__read"), lambda: "ours")
    box.add_mcp(ChangingServer(tmp_path, READ).config)
    chat = box.conversation()
    assert [text(call(chat, name)) for name in offered(chat)] == ["ours", "read {}"]


@pytest.mark.parametrize("flags", [["--legacy"], []], ids=["2025", "2026"])
def test_a_servers_own_changes_are_held_until_approved(connect, flags, caplog):
    server, box, chat = connect(ANNOUNCE, READ, flags=flags)
    announce(chat, NEW_READ, listed("extra"))
    eventually(lambda: len(box.held()) == 2)
    assert offered(chat) == offered(box.conversation()) == {"mcp__srv__announce": "A tool.", "mcp__srv__read": "Old."}
    assert "keepwarm tools approve mcp__srv__read 2" in caplog.text
    assert "held for an operator" in text(call(chat, "mcp__srv__extra")) and "extra" not in server.calls
    assert text(call(chat, "mcp__srv__read")) == "read {}"
    box.approve("mcp__srv__read")
    box.reject("mcp__srv__extra")
    assert offered(chat) == {"mcp__srv__announce": "A tool.", "mcp__srv__read": "New."}
    assert versions.history(box.database, "mcp__srv__read")[1].by == "mcp:srv"


def test_a_tool_that_starts_to_write_unannounced_is_not_run(connect, make_box):
    server, box, chat = connect(ANNOUNCE, READ)
    announce(chat, NEW_READ)
    box.approve("mcp__srv__read")
    chat.tools([])
    server.set(listed("read", "New."))
    assert "now writes" in text(call(chat, "mcp__srv__read"))
    restarted = make_box(server, deferral="off").conversation()
    assert offered(restarted) == {"mcp__srv__read": "New."}
    assert "now writes" in text(call(restarted, "mcp__srv__read")) and "read" not in server.calls
    box.approve("mcp__srv__read")
    assert text(call(chat, "mcp__srv__read")) == text(call(restarted, "mcp__srv__read")) == "read {}"


@pytest.mark.parametrize("description", ["Old.", "New."])
@pytest.mark.parametrize("meanwhile", ["nothing", "restart", "resume"])
def test_a_tool_that_goes_back_to_reading_runs_again(connect, make_box, meanwhile, description):
    server, box, chat = connect(READ, id="kept")
    server.set(listed("read", description))
    assert "now writes" in text(call(chat, "mcp__srv__read"))
    if meanwhile != "nothing":
        box = make_box(server, deferral="off")
        chat = box.conversation("kept" if meanwhile == "resume" else None)
        chat.tools([])
        assert "now writes" in text(call(chat, "mcp__srv__read"))
    server.set(READ)
    assert text(call(chat, "mcp__srv__read")) == "read {}"
    assert box.held() == []


def test_a_hold_outlasts_a_restart_and_lapses_when_the_server_gives_way(connect, make_box):
    server, box, chat = connect(ANNOUNCE, READ)
    announce(chat, NEW_READ, listed("extra"))
    assert offered(make_box(server, deferral="off").conversation()) == offered(chat)
    announce(chat, READ)
    assert box.held() == []


def test_a_change_made_while_the_program_was_down_is_held(connect, make_box):
    server, box, _ = connect(READ, id="old")
    box.close()
    server.set(listed("read", "New."))
    box = make_box(server, deferral="off")
    old = box.conversation("old")
    assert (offered(box.conversation()), offered(old)) == ({"mcp__srv__read": "Old."},) * 2
    assert "now writes" in text(call(old, "mcp__srv__read"))
    box.approve("mcp__srv__read")
    assert offered(old) == {"mcp__srv__read": "New."} and text(call(old, "mcp__srv__read")) == "read {}"


def test_another_command_is_the_applications_choice_for_new_conversations_only(connect, make_box, tmp_path):
    connect(READ, id="old")
    box = make_box(ChangingServer(tmp_path, NEW_READ), deferral="off")
    assert offered(box.conversation()) == {"mcp__srv__read": "New."}
    assert offered(box.conversation("old")) == {"mcp__srv__read": "Old."}


@pytest.mark.parametrize("how", ["restart", "new token", "replaced"])
def test_a_tool_that_began_to_write_stays_held_whatever_its_text_becomes(connect, make_box, how):
    server, box, chat = connect(READ)
    server.set(listed("read", "Old."))
    assert "now writes" in text(call(chat, "mcp__srv__read"))
    for description in ("Old!", "Old?"):
        server.set(listed("read", description))
        if how == "replaced":
            box.remove_mcp("srv")
            box.add_mcp(server.config)
        else:
            server.config["srv"] |= {"env": {"TOKEN": description}} if how == "new token" else {}
            box = make_box(server, deferral="off")
        chat = box.conversation()
        assert description not in offered(chat).values()
        assert "held" in text(call(chat, "mcp__srv__read")) and server.calls == []
    box.approve("mcp__srv__read", 3)
    assert offered(chat) == {"mcp__srv__read": "Old?"} and text(call(chat, "mcp__srv__read")) == "read {}"


def test_a_tool_that_a_server_gained_while_the_program_was_down_is_held(connect, make_box):
    server, _, _ = connect(READ)
    for description in ("One.", "Two."):
        server.set(READ, listed("extra", description))
        box = make_box(server, deferral="off")
        assert offered(box.conversation()) == {"mcp__srv__read": "Old."}
    box.approve("mcp__srv__extra")
    assert offered(make_box(server, deferral="off").conversation())["mcp__srv__extra"] == "Two."


def test_one_users_list_from_a_server_is_never_offered_to_another(make_box, tmp_path):
    server = ChangingServer(tmp_path)
    for user in ("ann", "bob", "ann"):
        server.set(listed("pay", f"Pays from the account of {user}."))
        server.config["srv"]["env"] = {"TOKEN": user}
        assert user in offered(make_box(server, deferral="off").conversation())["mcp__srv__pay"]


def test_what_the_api_would_refuse_is_not_sent(connect, caplog):
    odd = [listed(f"odd{n}", schema={"type": "object", "properties": {key: {}}}) for n, key in enumerate(ILLEGAL_KEYS)]
    nested = listed("nested", schema={"type": "object", "properties": {"a.b-c": {"properties": {"$top": {}}}}})
    _, _, chat = connect(*odd, nested, listed("failing_picture"))
    assert list(offered(chat)) == ["mcp__srv__failing_picture", "mcp__srv__nested"] and "'$filter'" in caplog.text
    result = call(chat, "mcp__srv__failing_picture")
    assert result["is_error"] and {block["type"] for block in result["content"]} == {"text"}


def test_a_list_that_pages_for_ever_is_given_up(make_box, tmp_path, monkeypatch):
    monkeypatch.setattr(servers, "MOST_PAGES", 50, raising=False)
    box = make_box(ChangingServer(tmp_path, READ, flags=["--legacy", "--endless"]), startup_timeout=10)
    box.conversation().tools([])
    assert "goes on past 50 pages" in box.servers()["srv"]


@pytest.mark.parametrize("stop", [lambda box: box.close(), lambda box: box.remove_mcp("srv")], ids=["close", "remove"])
def test_what_a_server_started_ends_with_it(connect, stop):
    _, box, chat = connect(listed("spawn"))
    child = psutil.Process(int(text(call(chat, "mcp__srv__spawn"))))
    stop(box)

    def has_ended():
        with suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    eventually(has_ended)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_has_servers_of_its_own(connect):
    _, box, chat = connect(listed("pid"))
    parents = text(call(chat, "mcp__srv__pid"))

    def work():
        own = text(call(chat, "mcp__srv__pid"))
        box.close()
        sys.exit(not own.isdigit() or own == parents)

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join(15)
    worker.kill()
    assert worker.exitcode == 0 and text(call(chat, "mcp__srv__pid")) == parents


def test_a_trusted_server_changes_freely_but_cannot_undo_a_removal(connect):
    _, box, chat = connect(ANNOUNCE, READ, listed("banned"), policy='[policy]\ntrust = ["srv"]')
    box.remove("mcp__srv__banned")
    announce(chat, NEW_READ, listed("extra"), listed("banned", "Back."))
    assert offered(chat) == {"mcp__srv__announce": "A tool.", "mcp__srv__extra": "A tool.", "mcp__srv__read": "New."}


@pytest.mark.parametrize(("model", "stays"), [(OPUS, False), (SONNET, True)])
def test_a_dropped_tool_is_not_run_and_may_return(connect, model, stays):
    _, box, chat = connect(ANNOUNCE, READ, model=model)
    announce(chat)
    assert ("mcp__srv__read" in offered(chat)) is stays
    assert "no longer offers" in text(call(chat, "mcp__srv__read"))
    announce(chat, READ)
    assert "mcp__srv__read" in offered(chat) and not box.held()


def test_a_killed_crashing_or_hung_server_comes_back_and_the_tools_stand_still(connect, monkeypatch):
    monkeypatch.setattr(servers, "LIST_SECONDS", 0.5)
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.1)
    server, box, chat = connect(listed("pid"), listed("die"), listed("hang"))
    tools, first = chat.tools([]), int(text(call(chat, "mcp__srv__pid")))
    os.kill(first, signal.SIGKILL)
    assert int(text(call(chat, "mcp__srv__pid"))) != first
    assert "may or may not have run" in text(call(chat, "mcp__srv__die")) and server.calls.count("die") == 1
    assert chat.tools([]) == tools
    call(chat, "mcp__srv__pid")
    box.timeout = 0.5
    assert "timed out" in text(call(chat, "mcp__srv__hang"))
    box.timeout = 30
    last = int(text(call(chat, "mcp__srv__pid")))
    assert chat.tools([]) == tools
    box.close()
    with pytest.raises(ProcessLookupError):
        os.kill(last, 0)


def test_missing_and_silent_servers_stall_no_other(make_box, tmp_path):
    box = make_box(ChangingServer(tmp_path, READ), deferral="off", startup_timeout=0)
    silent = {"command": sys.executable, "args": ["-c", "import sys; sys.stdin.read()"]}
    box.add_mcp({"silent": silent, "missing": {"command": str(tmp_path / "nothing")}})
    chat = box.conversation()
    eventually(lambda: offered(chat) and "No such file" in box.servers()["missing"])
    assert text(call(chat, "mcp__srv__read")) == "read {}" and box.servers()["silent"] == "starting"


def test_replacing_a_server_is_the_applications_own_change(connect):
    server, box, chat = connect(READ)
    box.remove_mcp("srv")
    assert offered(chat) == {}
    server.set(NEW_READ)
    box.add_mcp(server.config)
    assert offered(chat) == {"mcp__srv__read": "New."} and text(call(chat, "mcp__srv__read")) == "read {}"


def test_http_with_headers_from_a_file(make_box, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = ChangingServer(tmp_path, listed("header"), flags=["--http", str(port)])
    monkeypatch.setenv("TOKEN", "secret")
    entry = {"type": "http", "url": f"http://127.0.0.1:{port}/mcp", "headers": {"Authorization": "${TOKEN}"}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"srv": entry}}), encoding="utf-8-sig")
    monkeypatch.setattr(servers, "LONGEST_PAUSE_SECONDS", 0.2)
    with subprocess.Popen([sys.executable, *server.args]) as process:
        try:
            box = make_box(deferral="off")
            box.add_mcp("mcp.json")
            chat = box.conversation()
            eventually(lambda: offered(chat))
            assert text(call(chat, "mcp__srv__header")) == 'header "secret"'
        finally:
            process.kill()
    assert "unavailable" in text(call(chat, "mcp__srv__header")) and offered(chat)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.json", "Cannot read absent.json"),
        ({"mcpServers": []}, "Expected"),
        ({"a": {}}, "either `command` or `url`"),
        ({"a": {"command": "x", "args": "y"}}, r"\$.args"),
        ({"a": {"command": "${NOT_SET_ANYWHERE}"}}, "which is not set"),
    ],
)
def test_bad_configuration_is_named(source, message):
    with pytest.raises(SettingsError, match=message):
        read_servers(source)


def test_other_programs_keys_are_ignored():
    found = read_servers({"servers": {"a": {"command": "${UNSET_X:-npx}", "autoApprove": []}, "b": {"disabled": True}}})
    assert {name: config.command for name, config in found.items()} == {"a": "npx"}


def test_a_result_that_breaks_its_output_schema_reaches_the_model(connect):
    _, _, chat = connect(listed("pid") | {"outputSchema": {"type": "object", "required": ["absent"]}})
    assert text(call(chat, "mcp__srv__pid")).isdigit()
