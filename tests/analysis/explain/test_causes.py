"""Each cause is planted at request 3 of a conversation, and must be named there from every kind of log."""

import json

import pytest

from keepwarm.analysis.explain.ledger import explain_conversation, explain_ledger
from keepwarm.analysis.explain.misses import CAUSES
from keepwarm.analysis.explain.sources import explain_paths
from keepwarm.emulator import Emulator, Reply
from keepwarm.settings import Settings
from tests.analysis.explain.samples import Agent, as_har, lines, tool, without_responses

SETTINGS = Settings()


def edit(**fields):
    return lambda agent: agent.body.update(fields)


def edit_history(agent):
    agent.body["messages"][0]["content"] += " Edited."


def compact(agent):
    agent.body["messages"] = [{"role": "user", "content": "Summary of the conversation: " + "so " * 300}]


def many_blocks(agent):
    agent.body["messages"][-1]["content"] += [{"type": "text", "text": f"Note {n}."} for n in range(25)]


def another_workspace(agent):
    agent.emulator.workspace("dummy").cache.__init__()


PLANTED = {
    "tool_added": lambda agent: agent.body["tools"].insert(1, tool("new")),
    "tool_removed": lambda agent: agent.body["tools"].pop(),
    "tool_changed": edit(tools=[tool("read"), tool("write", "Writes."), tool("search")]),
    "tool_order": lambda agent: agent.body["tools"].reverse(),
    "first_deferred_tool": lambda agent: agent.body["tools"].append(tool("later", defer_loading=True)),
    "system_changed": lambda agent: agent.body.update(system=agent.body["system"].replace("Mode: A", "Mode: B")),
    "history_changed": edit_history,
    "compaction": compact,
    "model_changed": edit(model="claude-opus-5"),
    "parameter_changed": edit(tool_choice={"type": "any"}),
    "betas_changed": lambda agent: agent.betas.append("context-management-2025-06-27"),
    "marker_changed": edit(cache_control={"type": "ephemeral", "ttl": "1h"}),
    "lookback": many_blocks,
    "no_marker": lambda agent: agent.body.pop("cache_control"),
    "expired": lambda agent: agent.emulator.advance(400),
    "unknown": another_workspace,
}
FORMATS = {"exchanges": lines, "requests": without_responses, "har": as_har}


def planted(cause, **options):
    agent = Agent(**options).turns(3)
    PLANTED[cause](agent)
    return agent.turns(1 if cause == "no_marker" else 2)


def report_of(tmp_path, text):
    (tmp_path / "log").write_text(text)
    return explain_paths([tmp_path / "log"], SETTINGS)


def test_every_cause_is_planted():
    in_test_losses = {"refused", "rebased", "simultaneous_write", "prefix_not_shared"}
    assert set(CAUSES) == {*PLANTED, *in_test_losses}


@pytest.mark.parametrize("calls_tools", [True, False])
@pytest.mark.parametrize("cause", PLANTED)
def test_a_planted_cause_is_named(tmp_path, cause, calls_tools):
    agent = planted(cause, calls_tools=calls_tools)
    before, now = (entry.usage for entry in agent.emulator.requests[2:4])
    for name, write in FORMATS.items():
        report = report_of(tmp_path, write(agent.log))
        lost = min(before.cached, now.prompt) - now.read
        expected = [] if (cause, name) == ("unknown", "requests") else [(cause, 3, lost)]
        assert [(miss.cause, miss.request, miss.lost_tokens) for miss in report.misses] == expected, name
        assert len(report.conversations) == 1


@pytest.mark.parametrize("name", FORMATS)
def test_interleaved_conversations_with_no_miss_report_none(tmp_path, name):
    emulator, log = Emulator(), []
    agents = [Agent(str(n), emulator, calls_tools=n % 2, log=log) for n in range(4)]
    for agent in agents:
        agent.mark_system()
    agents[2].body["messages"][0] = agents[0].body["messages"][0]
    agents[2].body["tools"].pop()
    for _ in range(4):
        for agent in agents:
            agent.turns()
    del agents[1].body["messages"][3:]
    agents[1].turns()  # a rewind
    report = report_of(tmp_path, FORMATS[name](log))
    assert report.misses == []
    assert [len(conversation.steps) for conversation in report.conversations] == [4, 5, 4, 4]


# A client's own summary proves no parent, so the ledger starts a new conversation there. It counts no blocks.
@pytest.mark.parametrize("cause", [cause for cause in PLANTED if cause not in ("compaction", "lookback")])
def test_a_planted_cause_is_named_in_an_observing_ledger(through, cause):
    agent = planted(cause, **through(observe=True))
    report = explain_ledger(agent.engine.ledger, SETTINGS.profiles)
    assert [(miss.cause, miss.request) for miss in report.misses] == [(cause, 3)]


@pytest.mark.parametrize("source", ["ledger", "exchanges", "requests"])
def test_a_compaction_block_is_named(tmp_path, through, source):
    agent = Agent(**through(observe=True))
    agent.betas.append("compact-2026-09-04")
    agent.turns(3).body["compaction"] = {"type": "summarize"}
    block = agent.send(Reply.text("so " * 300))["content"]
    del agent.body["compaction"]
    agent.body["messages"] = [{"role": "assistant", "content": block}, {"role": "user", "content": "Go on."}]
    agent.turns(2)
    if source == "ledger":
        report = explain_ledger(agent.engine.ledger, SETTINGS.profiles)
    else:
        report = report_of(tmp_path, FORMATS[source](agent.log))
    assert [(miss.cause, miss.request, miss.inferred) for miss in report.misses] == [("compaction", 4, False)]
    assert report.usage.written == sum(entry.usage.written for entry in agent.emulator.requests)


def test_a_carried_change_is_no_miss_and_a_rebase_names_its_setting(through, cli, tmp_path):
    agent = planted("tool_changed", **through())
    PLANTED["system_changed"](agent)
    ledger = agent.turns().engine.ledger
    report = json.loads(cli("--state", tmp_path / "state.db", "--json").stdout)
    [miss] = report["misses"]
    assert (miss["cause"], miss["request"], miss["diff"]) == ("system_changed", 5, "- Mode: A\n+ Mode: B")
    assert "supersede" in miss["fix"]
    assert report["saved_usd"] > 0
    conversation = explain_conversation(ledger.conversation(miss["conversation"]), ledger, SETTINGS.profiles)
    assert ("tool_changed", "carried") in [(change.kind, change.outcome) for change in conversation.steps[3].changes]
    assert json.loads(cli(tmp_path / "state.db", "--json").stdout) == report


def test_a_carried_change_that_missed_is_blamed(through):
    parts = through()
    agent = planted("tool_added", engine=parts["engine"], emulator=Emulator(tool_changes_keep_cache=False))
    [miss] = explain_ledger(agent.engine.ledger, SETTINGS.profiles).misses
    assert miss.cause == "tool_added"
    assert "doctor" in miss.fix


def test_a_miss_has_its_place_diff_and_price(tmp_path):
    [miss] = report_of(tmp_path, lines(planted("tool_changed").log)).misses
    assert miss.detail == "tool write changed at input_schema.properties.query.description"
    assert miss.diff == '- "Looks things up."\n+ "Writes."'
    assert miss.cost_usd == pytest.approx(miss.lost_tokens * (6.25 - 0.5) / 1e6)
    assert not miss.inferred


def test_a_change_after_the_cache_expired_cost_nothing_more(tmp_path):
    agent = Agent().turns(2)
    for cause in ("expired", "tool_added"):
        PLANTED[cause](agent)
    [miss] = report_of(tmp_path, lines(agent.turns().log)).misses
    assert miss.cause == "expired"
    assert "tool new was added" in miss.detail


def test_a_client_that_never_sets_a_marker(tmp_path):
    agent = Agent()
    del agent.body["cache_control"]
    report = report_of(tmp_path, lines(agent.turns(5).log))
    assert [(total.cause, total.misses) for total in report.causes] == [("no_marker", 4)]
    assert report.would_save_usd > 0


@pytest.mark.parametrize("name", ["exchanges", "requests"])
def test_the_saving_equals_a_real_run_through_keepwarm(tmp_path, through, name):
    direct, kept = planted("tool_added"), planted("tool_added", **through())
    as_sent, with_keepwarm = (
        sum(e.usage.input * 5 + e.usage.read * 0.5 + e.usage.written * 6.25 for e in agent.emulator.requests) / 1e6
        for agent in (direct, kept)
    )
    saving = report_of(tmp_path, FORMATS[name](direct.log)).would_save_usd
    assert saving == pytest.approx(as_sent - with_keepwarm, abs=0.01 * as_sent)
    assert saving > 0.2 * as_sent


@pytest.mark.parametrize("labelled", [True, False])
def test_a_side_request_is_kept_apart(tmp_path, labelled):
    agent = Agent().turns(2)
    side = Agent(emulator=agent.emulator, log=agent.log)
    side.body |= {"tools": [], "messages": agent.body["messages"]} | ({} if labelled else {"system": "Give a title."})
    side.headers = {"keepwarm-side-request": "1"} if labelled else {}
    side.send()
    report = report_of(tmp_path, lines(agent.turns(2).log))
    assert [(c.kind, len(c.steps)) for c in report.conversations] == [("main", 4), ("side", 1)]
    assert report.misses == []


def test_independent_calls_with_the_same_examples_are_no_conversation(tmp_path):
    agent = Agent()
    examples = [{"role": "user", "content": "Nice."}, {"role": "assistant", "content": "positive"}]
    for number in range(3):
        agent.body["messages"] = [*examples, {"role": "user", "content": f"Review {number}. " * 200}]
        agent.send(Reply.text("positive"))
    report = report_of(tmp_path, lines(agent.log))
    assert len(report.conversations) == 3
    assert [(miss.cause, miss.request) for miss in report.misses] == [("prefix_not_shared", 0)] * 2
