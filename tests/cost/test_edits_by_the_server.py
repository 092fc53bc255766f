"""Histories that the server shortens, and prefills, judged by the emulator's bills."""

import pytest

from bench.following import log_to
from keepwarm.analysis.explain.sources import opened
from keepwarm.emulator import Reply
from tests.support.workloads import Site, manual, run, says
from tests.support.world import Agent, prose, text, tool

CLEAR_RESULTS = {
    "type": "clear_tool_uses_20250919",
    "trigger": {"type": "tool_uses", "value": 2},
    "keep": {"type": "tool_uses", "value": 1},
}


def clears_results(agent, turn):
    agent.betas, agent.fields["context_management"] = ["context-management-2025-06-27"], {"edits": [CLEAR_RESULTS]}
    agent.turn(content=prose((agent.user, turn), 6000))


def compacts(agent, turn):
    agent.betas, agent.fields["context_management"] = ["compact-2026-01-12"], {"edits": [{"type": "compact_20260112"}]}
    summary = [{"type": "compaction", "content": prose(agent.user, 800)}, text("On.")] * (turn == 2)
    agent.turn(*summary, content=prose((agent.user, turn), 20_000))


def prefills(agent, turn):
    agent.fields["model"] = "claude-haiku-4-5"
    asking = agent.fork()
    asking.messages.append({"role": "assistant", "content": "{"})
    said = asking.send(text(f"{agent.user} {turn}}}")).reply["content"][0]["text"]
    agent.messages += [{"role": "assistant", "content": "{" + said}, says((agent.user, turn), 6000)]


def thinks_on_an_older_model(agent, turn):
    agent.fields |= {"model": "claude-haiku-4-5", "max_tokens": 2000}
    agent.fields["thinking"], agent.thinking = {"type": "enabled", "budget_tokens": 1024}, True
    agent.turn(*[text(f"Done {agent.user}.")] * (turn % 3 == 2), content=prose((agent.user, turn), 6000))


def chats(step, markers="system last", gains_a_tool=False):
    def workload(site):
        for user in range(4):
            agent = Agent(site.worlds[0], markers=markers, thinking=False, system=manual("app", 120))
            agent.messages, agent.user, agent.headers = [says(user)], user, {"keepwarm-user": str(user)}
            for turn in range(7):
                agent.tools += [tool(f"of_{user}")] * (gains_a_tool and turn == 4)
                step(agent, turn)
                site.wait(10)

    return workload


@pytest.mark.parametrize("options", [{"gains_a_tool": True}, {"markers": ""}], ids=str)
@pytest.mark.parametrize("step", [clears_results, compacts, prefills])
def test_the_saving_is_true_and_no_route_is_blamed(step, options, caplog, tmp_path):
    workload = chats(step, **options)
    with Site(replicas=0) as site, (tmp_path / "log.jsonl").open("w") as file:
        log_to(file, site.worlds[0])
        workload(site)
        direct, settings = site.bill().cost, site.worlds[0].settings
    kept, observed = run(workload), run(workload, observe=True)
    with opened([file.name], settings, {}) as (logged, _):
        savings = [kept.reported_saving, observed.reported_saving, logged.would_save_usd]
    assert kept.cost < direct and "keeps missing" not in caplog.text
    assert savings == pytest.approx([direct - kept.cost] * 3, abs=0.04 * direct)


@pytest.mark.parametrize(("step", "most"), [(clears_results, 0.97), (prefills, 0.5)])
def test_markers_go_where_they_will_be_read(step, most):
    assert run(chats(step)).cost < most * run(chats(step), replicas=0).cost


@pytest.mark.parametrize(
    ("step", "words"),
    [(clears_results, "context_management"), (prefills, "prefill"), (thinks_on_an_older_model, "earlier thinking")],
)
def test_the_ledger_explains_an_edit_that_no_request_shows(step, words):
    with Site(observe=True) as site:
        chats(step)(site)
        with opened([], site.worlds[0].settings, {}) as (report, _):
            assert report.misses and all(words in miss.detail and not miss.api_reason for miss in report.misses)


def test_a_logged_error_without_its_status_costs_nothing(tmp_path):
    with Site(replicas=0) as site, (tmp_path / "log.jsonl").open("w") as file:
        log_to(file, site.worlds[0])
        site.emulator.script(Reply.error(529, "Overloaded"))
        assert Agent(site.worlds[0]).send().status == 529
    with opened([file.name], site.worlds[0].settings, {}) as (report, _):
        assert (report.requests, report.cost_usd) == (1, 0)
