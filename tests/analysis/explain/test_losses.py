"""Losses that no single pair of requests shows, from a request log and from an observing ledger alike."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest
from click.testing import CliRunner

from keepwarm.analysis.explain.ledger import explain_conversation, explain_ledger
from keepwarm.analysis.explain.sources import explain_paths
from keepwarm.cli import main
from keepwarm.emulator import Emulator, Reply
from keepwarm.settings import Settings
from tests.analysis.explain.samples import Agent, lines, tool, without_responses
from tests.support.world import text

SETTINGS = Settings()
WRITE_OVER_READ = (6.25 - 0.5) / 1e6


@pytest.fixture
def observed(through):
    return through(observe=True) | {"log": []}


@pytest.fixture
def reports(tmp_path, observed):
    def read():
        (tmp_path / "log").write_text(lines(sorted(observed["log"], key=lambda entry: entry["ts"])))
        ledger = observed["engine"].ledger
        whole = explain_ledger(ledger, SETTINGS.profiles)
        alone = [
            explain_conversation(ledger.conversation(c.id), ledger, SETTINGS.profiles) for c in whole.conversations
        ]
        assert [c.misses for c in alone] == [c.misses for c in whole.conversations]
        [summed] = json.loads(CliRunner().invoke(main, ["usage", "--json", "--state", ledger.database.name]).stdout)
        assert summed["lost_usd"] == pytest.approx(sum(total.cost_usd for total in whole.causes), abs=1e-5)
        return explain_paths([tmp_path / "log"], SETTINGS), whole

    return read


def causes(report):
    return {total.cause: total.misses for total in report.causes}


def system(edit):
    return lambda agent: agent.body.update(system=edit(agent.name, agent.body["system"])) or agent.mark_system()


UNSHARED = {
    "no markers": (lambda agent: agent.body.pop("cache_control"), False),
    "only the end is marked": (lambda agent: None, False),
    "a name at the end": (system(lambda name, text: f"{text}\nCustomer: {name}"), False),
    "a name on top": (system(lambda name, text: f"Customer: {name}\n{text}"), True),
    "ids at both ends": (system(lambda name, text: f"{uuid.uuid4()}\n{text}\n{uuid.uuid4()}"), True),
    "a name in one long line": (system(lambda name, text: f"For {name}: {' '.join(text.split())}"), True),
    "a name in a tool": (lambda agent: agent.mark_system().body["tools"].insert(0, tool("pay", agent.name)), True),
}


@pytest.mark.parametrize("how", UNSHARED)
def test_a_prompt_that_conversations_could_have_shared(observed, reports, how):
    spoil, must_move = UNSHARED[how]
    for name in ("Ann", "Bo", "Cy", "Di"):
        spoil(agent := Agent(name, **observed))
        agent.send()
    best = Emulator()
    for name in ("Ann", "Bo"):
        Agent(name, best).mark_system().send()
    for report in reports():
        assert causes(report) == {"prefix_not_shared": 3}
        for miss in report.misses:
            assert miss.lost_tokens == pytest.approx(best.requests[1].usage.read, rel=0.05)
            assert bool(miss.behind_tokens) == must_move


def test_nothing_is_lost_by_other_applications_accounts_or_times(observed, reports):
    Agent("a", **observed).send()
    other = Agent("b", **observed)
    other.body["system"] = "Other words. " * 1500
    other.send()
    tenant = Agent("c", **observed)
    tenant.headers = {"x-api-key": "another"}
    tenant.send()
    observed["emulator"].advance(400)
    Agent("d", **observed).send()
    assert [report.misses for report in reports()] == [[], []]


def test_requests_that_start_together_each_pay_the_write(observed, reports, explain):
    emulator = observed["emulator"]
    emulator.rules = type(emulator.rules)(latency_seconds=0.3)
    emulator.advance = lambda seconds: None
    with ThreadPoolExecutor(4) as pool:
        [*pool.map(lambda name: Agent(name, **observed).mark_system().send(), "abcd")]
    assert not any(entry.usage.read for entry in emulator.requests)
    log, ledger = reports()
    assert causes(log) == causes(ledger) == {"simultaneous_write": 3}
    assert log.would_save_usd == pytest.approx(log.causes[0].cost_usd, rel=0.1)
    assert [miss["cause"] for miss in explain(without_responses(observed["log"]))["misses"]] == [*causes(log)] * 3


def slide(agent):
    agent.body["messages"] = agent.body["messages"][-7:]


def move_the_reminder(agent):
    *earlier, newest = (m for m in agent.body["messages"][2:] if m["role"] == "user")
    for message in earlier:
        message["content"] = message["content"][-1:]
    newest["content"].insert(0, {"type": "text", "text": "<reminder>Be brief.</reminder>"})


def new_call_ids(agent):
    for call, result in zip(agent.body["messages"][1::2], agent.body["messages"][2::2], strict=True):
        call["content"][0]["id"] = result["content"][0]["tool_use_id"] = f"toolu_{uuid.uuid4().hex}"


@pytest.mark.parametrize("edit", [slide, move_the_reminder, new_call_ids])
def test_a_client_that_edits_its_history_on_every_turn(observed, reports, edit):
    agent = Agent(calls_tools=edit is new_call_ids, **observed).mark_system()
    for _ in range(12):
        edit(agent.turns())
    usages = [entry.usage for entry in agent.emulator.requests]
    lost = sum(max(0, min(a.cached, b.prompt) - b.read) for a, b in zip(usages, usages[1:], strict=False))  # noqa: RUF007
    for report in reports():
        assert [*causes(report)] == ["history_changed"]
        assert report.causes[0].cost_usd == pytest.approx(lost * WRITE_OVER_READ, rel=0.05)


def test_keys_that_come_back_in_another_order(observed, reports):
    agent = Agent(**observed).turns(1)
    agent.body["messages"][1]["content"][0]["input"] = {"query": "", "limit": 1}
    agent.turns(2).body["messages"][1]["content"][0]["input"] = {"limit": 1, "query": ""}
    agent.send()
    assert [causes(report) for report in reports()] == [{"history_changed": 1}] * 2


def test_a_trim_after_a_pause_is_not_blamed_on_the_pause(observed, reports):
    agent = Agent(**observed).turns(3)
    agent.emulator.advance(270)
    agent.calls_tools = False
    agent.turns()
    agent.emulator.advance(60)
    del agent.body["messages"][1:3]
    agent.send()
    for report in reports():
        assert causes(report) == {"history_changed": 1}


def five_markers(agent):
    agent.mark_system().body["system"] *= 5


def stale_thinking(agent):
    agent.body["model"] = "claude-opus-5-6"
    reply = agent.send(Reply([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]))
    agent.body["messages"] += [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": "On."}]
    agent.body["system"] += " Edited."


def lost_reference(agent):
    agent.turns().body["messages"][-1]["content"][0]["content"] = [{"type": "tool_reference", "tool_name": "gone"}]


@pytest.mark.parametrize("spoil", [five_markers, stale_thinking, lost_reference])
def test_a_refusal_is_a_miss(observed, reports, cli, tmp_path, spoil):
    spoil(agent := Agent(**observed))
    words = agent.send()["error"]["message"]
    log, ledger = reports()
    assert causes(log) == causes(ledger) == {"refused": 1}
    assert words[:40] in log.misses[0].detail
    assert cli(tmp_path / "log", "--fail-on-miss").exit_code == 1


def test_another_400_is_no_miss(observed, reports):
    agent = Agent(**observed)
    del agent.body["max_tokens"]
    assert agent.send()["type"] == "error"
    assert [report.misses for report in reports()] == [[], []]


def test_a_rebase_that_keepwarm_chose_is_its_own(through):
    agent = Agent(words=600, **through())
    agent.body["tools"] += [tool(f"big{n}", "Long words. " * 500) for n in range(6)]
    del agent.turns(2).body["tools"][3:]
    report = explain_ledger(agent.turns(30).engine.ledger, SETTINGS.profiles)
    assert causes(report) == {"rebased": 1}


def test_labels_are_shown_and_filter(observed, reports, cli, tmp_path):
    for team in ("pay", "search"):
        agent = Agent(team, **observed)
        agent.headers = {"keepwarm-labels": f"team={team},env=prod"}
        agent.turns(2)
    reports()
    for source in (tmp_path / "log", tmp_path / "state.db"):
        whole, pay, search = (
            json.loads(cli(source, "--json", *options).stdout)
            for options in ((), ("--label", "team=pay"), ("--label", "team=search", "--label", "env=prod"))
        )
        assert (pay["requests"], pay["misses"], search["misses"]) == (2, [], whole["misses"])
        assert whole["misses"][0]["labels"] == whole["conversations"][1]["labels"] == {"team": "search", "env": "prod"}
        by_label = {total["label"]: total["cost_usd"] for total in whole["labels"]}
        assert by_label["team=pay"] == pytest.approx(pay["cost_usd"])
        assert "team=search" in cli(source).stdout
    assert "Bad --label" in cli(tmp_path / "log", "--label", "pay").output


def test_a_marker_that_keepwarm_dropped_is_not_blamed_on_the_client(through):
    live = through()
    for number in range(60):
        agent = Agent(f"user {number}", **live).mark_system()
        agent.body["messages"][0]["content"] = f"Document {number}. " * 2000
        agent.send()
        live["emulator"].advance(100)
    agent = Agent("the one who stays", **live).mark_system()
    agent.body["messages"][0]["content"] = "A long document. " * 2000
    agent.turns(2)
    [miss] = explain_ledger(live["engine"].ledger, SETTINGS.profiles).conversations[-1].misses
    assert miss.cause == "rebased" and "dropped 1 marker" in miss.detail and 'markers = "keep"' in miss.fix


DOCUMENT = "\n".join(f"Clause {n} of the contract says what it says." for n in range(400))
ASKING = {
    "in one string": (lambda name: f"{DOCUMENT}\nWhat about {name}?", False),
    "the question first": (lambda name: [text(f"What about {name}?"), text(DOCUMENT)], True),
    "the document first": (lambda name: [text(DOCUMENT), text(f"What about {name}?")], False),
}


@pytest.mark.parametrize("how", ASKING)
def test_a_document_that_first_messages_could_have_shared(observed, reports, how):
    content, must_move = ASKING[how]
    for name in "abcdefgh":
        agent = Agent(name, **observed, words=10)
        agent.body["messages"][0]["content"] = content(name)
        agent.send()
    size = observed["emulator"].requests[-1].usage.prompt
    for report in reports():
        assert causes(report)["prefix_not_shared"] >= 5
        for miss in report.misses:
            assert miss.lost_tokens == pytest.approx(size, rel=0.1)
            assert bool(miss.behind_tokens) == must_move


def passages(name):
    return "\n".join(
        f"Passage {n}, line {line}, says what it says." for n in Random(name).sample(range(12), 5) for line in range(40)
    )


OWN_TEXT = {
    "documents": lambda name: DOCUMENT.replace("the contract", f"contract {name}"),
    "tables": lambda name: (
        "Sum up the following table for me.\n" + "\n".join(f"{name},{n},{n * 7}" for n in range(900))
    ),
    "passages that overlap by chance": passages,
}


@pytest.mark.parametrize("what", OWN_TEXT)
def test_text_of_their_own_is_no_loss(observed, reports, what):
    for name in "abcdefgh":
        agent = Agent(name, **observed, words=10)
        agent.body["messages"][0]["content"] = OWN_TEXT[what](name)
        agent.send()
    assert [report.misses for report in reports()] == [[], []]


def test_an_observed_request_expires_when_its_own_marker_does(through):
    observing = through(observe=True, ttl="1h")
    agent = Agent(**observing).turns()
    observing["emulator"].advance(420)
    agent.turns()
    assert causes(explain_ledger(observing["engine"].ledger, SETTINGS.profiles)) == {"expired": 1}
