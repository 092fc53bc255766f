"""Deferred loading, from the toolbox through the middleware to the emulator."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from bench import toolbox as bench
from keepwarm.emulator import Reply
from keepwarm.store import versions
from keepwarm.toolbox import discovery
from tests.toolbox.support import OPUS, SONNET, Agent, ChangingServer, call, definition, listed, offered, text, use

both_models = pytest.mark.parametrize("model", [OPUS, SONNET])
HEAD = ["tool_search", "keepwarm_placeholder"]


def stocked(box, names=("weather", "invoice", "translate")):
    for name in names:
        box.add(definition(name, f"Handles the {name}."), lambda name=name: f"{name} ran", defer=True)
    return box


def on_offer(agent):
    return set(agent.answered[-1].offered)


@both_models
def test_search_load_call_and_late_arrivals_keep_the_cache(box, model):
    agent = Agent(stocked(box).conversation(), model)
    assert list(offered(agent.chat)) == HEAD and "invoice, translate, weather" in offered(agent.chat)["tool_search"]
    assert "search for it first" in text(call(agent.chat, "weather"))
    assert agent.step("tool_search", query="weather")["content"] == [{"type": "tool_reference", "tool_name": "weather"}]
    stocked(box, ["late"])
    assert text(agent.step("weather")).endswith("can now also find these.]\nlate")
    assert text(agent.step("weather")) == "weather ran"
    agent.load("late")
    assert text(agent.step("late")) == "late ran"
    assert "No tool matches" in text(agent.step("tool_search", query="zebra"))
    assert on_offer(agent) == {"tool_search", "weather", "late"} and agent.misses == []
    assert b"Handles the invoice" not in agent.answered[-1].raw


@both_models
@pytest.mark.parametrize("id", ["c1", None])
def test_a_restart_with_another_catalogue_moves_nothing(make_box, model, id):
    agent = Agent(stocked(make_box()).conversation(id), model)
    agent.load("weather")
    agent.chat = stocked(make_box(deferral="off"), ["weather", "novel"]).conversation(id)
    assert text(agent.step("weather")).startswith("weather ran") and "novel" in str(agent.messages[-1])
    assert agent.misses == []


def test_history_alone_rebuilds_what_was_found(make_box):
    agent = Agent(stocked(make_box()).conversation(), SONNET)
    agent.load("weather")
    agent.chat = stocked(make_box(state="other.db", deferral="auto")).conversation()
    assert text(agent.step("weather")) == "weather ran" and agent.misses == []


@both_models
def test_found_tools_survive_a_summary_and_a_restart(make_box, model):
    agent = Agent(stocked(make_box()).conversation("c1"), model)
    agent.load("weather")
    agent.messages = [{"role": "user", "content": "A summary. " * 800}]
    agent.chat = stocked(make_box()).conversation("c1")
    assert text(agent.step("weather")) == "weather ran" and "weather" in on_offer(agent)
    assert "Already loaded" in text(agent.load("weather"))


def test_found_tools_survive_compaction(box):
    agent = Agent(stocked(box).conversation())
    agent.load("weather")
    agent.options = {"betas": ["compact-2026-09-04"]}
    summary = agent.send(compaction={"type": "summarize"})
    agent.messages = [{"role": "assistant", "content": summary.content}, {"role": "user", "content": "Go on."}]
    assert text(agent.step("weather")) == "weather ran" and "weather" in on_offer(agent)


@both_models
@pytest.mark.parametrize("used", [True, False], ids=["after use", "before it was ever declared"])
def test_a_found_tool_can_be_removed(box, model, used):
    agent = Agent(stocked(box).conversation(), model)
    agent.load("weather")
    if used:
        agent.step("weather")
    box.remove("weather")
    agent.load("invoice")
    assert text(agent.step("invoice")) == "invoice ran" and "removed" in text(call(agent.chat, "weather"))
    assert "Handles the weather" not in str(agent.answered[-1].offered)


def test_only_a_search_can_load_a_tool(box):
    chat, reference = stocked(box).conversation(), {"type": "tool_reference", "tool_name": "weather"}
    other, typed = use("other"), use("tool_search")
    results = [{"type": "tool_result", "tool_use_id": each["id"], "content": [reference]} for each in (other, typed)]
    assert (
        list(offered(chat, [{"role": "assistant", "content": [other]}, {"role": "user", "content": [typed, *results]}]))
        == HEAD
    )


def test_search_sees_only_what_the_conversation_may_have(box):
    box.add(definition("payroll"), print, defer=True, when=lambda chat: chat.state)
    inside, outside = box.conversation(state={"staff": True}), box.conversation()
    assert "payroll" in str(offered(inside)) and "payroll" not in str(offered(outside))
    assert "No tool matches" in text(call(outside, "tool_search", query="select:payroll"))


def test_modes_and_pins(make_box):
    assert list(offered(stocked(make_box(deferral="off")).conversation())) == ["invoice", "translate", "weather"]
    assert list(offered(make_box(deferral="on").conversation())) == HEAD
    box = stocked(make_box(deferral="auto", auto_share=0.001))
    small = box.conversation(model="claude-haiku-4-5")
    assert "tool_search" not in offered(small)
    stocked(box, [f"more_{n}" for n in range(10)]).pin("wea*")
    assert "tool_search" not in offered(small) and "tool_search" not in offered(box.conversation(model=OPUS))
    assert list(offered(box.conversation(model="claude-haiku-4-5"))) == ["weather", *HEAD]


@both_models
def test_the_apis_own_search(make_box, model):
    agent = Agent(stocked(make_box(search="regex")).conversation(), model)
    assert agent.chat.searchable() == "invoice, translate, weather"
    search = {"type": "server_tool_use", "name": "tool_search_tool_regex", "input": {"pattern": "weather"}}
    assert text(agent.play(Reply([search, {"type": "tool_use", "name": "weather"}]))) == "weather ran"
    stocked(agent.chat, ["late"])
    agent.step("weather")
    assert "search for it first" in text(call(agent.chat, "invoice")) and agent.misses == []


@pytest.mark.parametrize(("platform", "search"), [("anthropic", "bm25"), ("bedrock-invoke", "regex")])
def test_bm25_is_sent_only_to_a_platform_that_has_it(make_box, monkeypatch, platform, search):
    monkeypatch.setenv("KEEPWARM_PLATFORM", platform)
    names = offered(stocked(make_box(search="bm25")).conversation(model=OPUS))
    assert [name for name in names if name.startswith("tool_search")] == [f"tool_search_tool_{search}"]


def test_the_listing_stays_small_for_any_catalogue():
    names = [f"mcp__server{server}__tool_{n}" for server in range(700) for n in range(50)]
    assert len(discovery.listing(names)) < 4100 and discovery.listing(names).endswith("more servers")


def test_loading_is_no_addition_under_a_policy_and_the_history_is_one(make_box):
    box = stocked(make_box(policy='[policy]\nrules = [{change = "add", action = "hold"}]'))
    agent = Agent(box.conversation())
    agent.load("weather")
    assert text(agent.step("weather")) == "weather ran"
    assert [(e.version, e.by, e.outcome) for e in versions.history(box.database, "weather")] == [
        (1, "code", "allowed"),
        (1, "client", "allowed"),
    ]


def test_a_rule_for_clients_does_not_swap_versions_behind_the_toolboxs_back(make_box):
    box = make_box(policy='[policy]\nrules = [{by = "client", change = "description", action = "hold"}]')
    box.add(definition("t", "Old."), lambda: "old")
    agent = Agent(box.conversation())
    agent.step("t")
    box.upgrade(definition("t", "New."), lambda: "new")
    assert text(agent.step("t")) == "new" and agent.answered[-1].offered["t"]["description"] == "New."


@both_models
def test_rejecting_a_found_tool_takes_its_text_off_the_wire(box, model):
    agent = Agent(stocked(box).conversation(), model)
    agent.load("weather")
    agent.step("weather")
    box.reject("weather", 1)
    agent.load("invoice")
    assert b"Handles the weather" not in agent.answered[-1].raw and "rejected" in text(call(agent.chat, "weather"))


@both_models
def test_a_server_that_flaps_or_is_down_after_a_restart_costs_no_miss(make_box, tmp_path, model):
    tools = [listed("announce"), listed("read")]
    server = ChangingServer(tmp_path, *tools)
    agent = Agent(make_box(server).conversation("c1"), model)
    agent.load("mcp__srv__announce,mcp__srv__read")
    for now in (tools[:1], tools, tools[:1], tools):
        agent.step("mcp__srv__announce", tools=now)
    assert text(agent.step("mcp__srv__read")) == "read {}"
    server.file.write_text("not JSON, so the server dies")
    agent.chat = make_box(server).conversation("c1")
    assert agent.step("mcp__srv__read")["is_error"] and agent.misses == []


@both_models
def test_527_real_tools(shared_data, model):
    tools = bench.read_tools(shared_data / "toolsearch/livemcp/tools.jsonl")
    with bench.filled(tools) as box:
        assert bench.tool_tokens(model, box.conversation().tools([])) <= 0.05 * bench.tool_tokens(model, tools)
        agent = bench.ten_loads(box, tools, model)
    assert agent.answered[0].usage.written >= 283_000
    assert len(tools) == 527 and len(on_offer(agent)) == 11 and agent.misses == []


@pytest.mark.clients
def test_real_servers_through_a_kill_an_upgrade_and_a_rollback(make_box, tmp_path, npm_servers):
    (tmp_path / "note.txt").write_text("hello")
    # The shell records its pid and then becomes the server.
    record_pid = ["-c", 'echo $$ > pid; exec "$0" .', str(npm_servers / "mcp-server-filesystem")]
    servers = {
        "files": {"command": "sh", "args": record_pid},
        "all": {"command": str(npm_servers / "mcp-server-everything")},
    }
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    changing = ChangingServer(tmp_path, listed("quote", "Quotes v1."), flags=())
    box = make_box(changing)
    box.add_mcp("mcp.json")
    agent = Agent(box.conversation())

    agent.step("tool_search", query="read a text file")
    assert text(agent.step("mcp__files__read_text_file", path=str(tmp_path / "note.txt"))) == "hello"
    agent.step("tool_search", query="+all tiny image or echo")
    assert text(agent.step("mcp__all__echo", message="hi")) == "Echo: hi"
    # Kept out of the history: the API itself drops the cache at a conversation's first image.
    assert "image" in [block["type"] for block in call(agent.chat, "mcp__all__get-tiny-image")["content"]]
    os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    assert text(agent.step("mcp__files__read_text_file", path=str(tmp_path / "note.txt"))) == "hello"

    agent.load("mcp__srv__quote")
    changing.set(listed("quote", "Quotes v2."))
    agent.step("mcp__srv__quote")
    agent.step("mcp__srv__quote")
    assert [each.name for each in box.held()] == ["mcp__srv__quote"] and b"Quotes v2" not in agent.answered[-1].raw
    box.approve("mcp__srv__quote")
    agent.step("mcp__srv__quote")
    assert agent.answered[-1].offered["mcp__srv__quote"]["description"] == "Quotes v2." and agent.misses == []

    box.rollback("mcp__srv__quote")
    rollback = len(agent.answered)
    assert text(agent.step("mcp__srv__quote")) == text(agent.step("mcp__srv__quote")) == "quote {}"
    assert b"Quotes v2" not in agent.answered[-1].raw and agent.misses == [rollback]


@pytest.fixture(scope="session")
def npm_servers(tmp_path_factory):
    if not (npm := shutil.which("npm")):
        pytest.skip("needs npm")
    folder = tmp_path_factory.mktemp("npm")
    packages = [f"@modelcontextprotocol/server-{name}@2026.8.31" for name in ("filesystem", "everything")]
    subprocess.run([npm, "install", "--no-audit", "--ignore-scripts", "--prefix", folder, *packages], check=True)
    return folder / "node_modules" / ".bin"
