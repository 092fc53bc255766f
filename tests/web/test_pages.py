import os
import re
import subprocess
import sys
from contextlib import contextmanager

import httpx2
import pytest

from keepwarm.analysis.advise import THOROUGH, advise_ledger
from keepwarm.analysis.explain.ledger import explain_ledger
from keepwarm.analysis.explain.report import Report
from keepwarm.analysis.figures import figure, money_format
from keepwarm.emulator import Reply
from keepwarm.errors import KeepwarmError
from keepwarm.store.retention import forget
from keepwarm.web import links, pages, report_file
from tests.support.site import KEY, MODEL, Agent, keepwarm, tool

OLDER = "claude-sonnet-4-6"
HOSTILE = "</style></title><script>document.title='run'</script><img src=x>\u202e"


@pytest.fixture
def agent(site):
    """A carried change, a rebase and a held change, all with markup in them."""
    site.restart(policy={"rules": [{"name": ["wipe"], "action": "hold", "change": ["add"]}]})
    agent = Agent(site).call()
    agent.tools["search"] = tool("search") | {"description": HOSTILE}
    agent.call(fails=True)
    agent.system = agent.system.replace("a receipt", HOSTILE)
    agent.call()
    agent.tools["wipe"] = tool("wipe") | {"description": HOSTILE}
    Agent(site, model=HOSTILE).call().answer()
    return agent.answer()


@contextmanager
def dashboard_process(state, *options):
    command = [sys.executable, "-m", "keepwarm", "dashboard", "--state", state, "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
        finally:
            process.terminate()


def write(site, path):
    report_file.write_page(explain_ledger(site.ledger, site.settings.profiles), path, site.ledger)
    return path


def test_the_file_is_whole_private_and_escaped(site, agent, tmp_path):
    page = write(site, tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and not re.search(f"<script|<img|\u202e|https?:|{KEY}|secret order", page)
    assert "The system prompt changed" in page and "keepwarm tools approve wipe 1" in page
    assert set(re.findall(r'href="#([^"]+)"', page)) <= set(re.findall(r' id="([^"]+)"', page))
    assert os.name == "nt" or (tmp_path / "page.html").stat().st_mode & 0o777 == 0o600


def test_a_file_of_nothing_and_a_file_that_cannot_be_written(tmp_path):
    report_file.write_page(Report.of([]), tmp_path / "page.html")
    assert "No requests yet" in (tmp_path / "page.html").read_text(encoding="utf-8")
    with pytest.raises(KeepwarmError, match="Cannot write"):
        report_file.write_page(Report.of([]), tmp_path / "absent" / "page.html")


def test_a_file_keeps_the_misses_of_a_conversation_too_long_to_draw(site, agent, tmp_path, monkeypatch):
    monkeypatch.setattr(report_file, "_MAX_DRAWN_EACH", 1)
    page = write(site, tmp_path / "page.html").read_text(encoding="utf-8")
    assert 'id="c0-2"' in page and 'id="c0-3"' not in page and "1 of 4 requests can be opened" in page


def test_the_dashboard_keeps_up_with_explain_and_keeps_the_totals_of_what_is_forgotten(site, agent, read):
    def headline():
        report = explain_ledger(site.ledger, site.settings.profiles)
        lost = sum(miss.cost_usd or 0 for miss in report.misses)
        return (
            f"${report.cost_usd:.4f} spent on {report.requests} requests",
            f"${lost:.4f} lost to {len(report.misses)}",
        )

    assert all(words in read("/") for words in headline())
    site.now += 4000
    agent.call()
    expected = headline()
    assert all(words in read("/") for words in expected) and "Refunds need" in read("/")
    forget(site.database, agent.conversation)
    assert all(words in read("/") for words in expected) and "Only the totals remain" in read("/")
    for path in ("/", "/misses", "/conversations", "/tools", "/pilot"):
        assert "Refunds need" not in read(path) and agent.conversation not in read.html and read.status == 200


def test_filters_and_search_select_requests(site, read):
    for labels, holdout, model in (("team=pay", 0, MODEL), ("team=pay", 100, OLDER), ("team=Risk", 0, OLDER)):
        site.restart(labels=labels, holdout=holdout)
        agent = Agent(site, words=6000, model=model).call()
        site.now += 86400
        agent.answer()
    for query, requests in (
        ({"label": "team=pay"}, 4),
        ({"label": "team=pay", "model": OLDER}, 2),
        ({"arm": "keepwarm"}, 4),
        ({"cause": "expired"}, 3),
        ({"from": "2027-01-01", "to": "2027-01-02"}, 4),
    ):
        assert f"spent on {requests} requests" in read("/", **query), query
    assert "No requests match" in read("/", label="team=PAY")
    for search, count in (
        (agent.conversation.upper()[:9], 1),
        (OLDER, 2),
        (f"HOLDOUT {OLDER}", 1),
        ("team=risk", 1),
        ("2027-01-01", 2),
        ("%", 0),
    ):
        assert f" {count} conversation" in read("/conversations", search=search, page="x", order="?"), search
    assert "conversations 0 1 " in read("/pilot", label="team=Risk")
    for query in ({"from": "soon"}, {"label": "team"}):
        assert "Write it as" in read("/", **query) and read.status == 400


def test_every_miss_of_a_cause_is_listed_with_its_edit_and_a_link_to_its_page(site, read, monkeypatch):
    monkeypatch.setattr(pages, "PAGE", 2)
    monkeypatch.setattr(links, "PAGE", 2)
    monkeypatch.setattr(pages, "_MISSES", 3)
    site.restart(record=True)
    agent = Agent(site).call(words=900).call(words=900)
    for number in range(5):
        agent.messages[-3]["content"][0]["content"] = f"Cut {number}."
        agent.call(words=900)
    count = sum(miss.cause == "history_changed" for miss in explain_ledger(site.ledger, site.settings.profiles).misses)
    assert count > 3 and f"All {count} misses" in read("/")
    listed = read("/misses", cause="history_changed") + read("/misses", cause="history_changed", page="2")
    assert len(set(re.findall(r'\+ "Cut (\d)', listed))) == count and "page 2 of 2" in listed
    page, request = re.search(r"page=(\d)#r-(\d)", read.html).groups()
    read("/conversation", id=agent.conversation, page=page)
    assert f'id="r-{request}"' in read.html


def test_losses_are_split_by_arm_and_a_fix_says_what_to_do(site, read):
    for holdout, model in ((100, MODEL), (0, OLDER)):
        site.restart(holdout=holdout)
        agent = Agent(site, words=6000, model=model).call()
        agent.tools["refund"] = tool("refund")
        agent.call()
    page = read("/")
    own, held_out = page.split("What broke the cache")[1:]
    assert "lost to 1 miss behind keepwarm" in page and "lost to 1 miss in the holdout" in page
    assert "held out for comparison" in held_out and "Run behind keepwarm" not in page
    assert re.search("Fix: Set workarounds = true .* Where: keepwarm.toml.* Catch: It changes", own) and "`" not in page


def test_a_conversation_shows_outages_holds_and_models(site, agent, read):
    agent.ask(Reply.error(529, "Overloaded"))
    agent.request["model"] = OLDER
    events = read("/conversation", id=agent.call().conversation).partition("What happened")
    assert f"{MODEL} {OLDER}" in events[0]
    assert "status 529 overloaded_error" in events[2] and re.search("tool policy .*wipe.* is held", events[2])


def test_the_overview_leads_with_the_advice(site, read):
    site.restart(observe=True)
    for _ in range(3):
        agent = Agent(site, words=4000).call()
        agent.tools[agent.conversation] = tool(agent.conversation)
        agent.call().answer()
    first = advise_ledger(site.ledger, site.settings, budget=THOROUGH).first
    assert f"Do this first: {first.title[:15]}" in read("/").partition("Dollars per")[0]


def test_figures_are_tidy():
    assert [figure(value, "ms", signed=True) for value in (-0.2, -1, 2)] == ["0ms", "-1ms", "+2ms"]
    assert [*map(money_format(12), (12, 0.0843, 0.001, -0.001, -2))] == ["$12.00", "$0.08", "<$0.01", "$0.00", "-$2.00"]


def test_the_dashboard_only_reads_and_only_for_this_machine(site, agent):
    with dashboard_process(site.state) as url, httpx2.Client(base_url=url, trust_env=False) as client:
        for path in ("/", "/conversations?search=<img>", f"/conversation?id={agent.conversation}", "/tools", "/pilot"):
            response = client.get(path, headers={"sec-fetch-site": "same-origin"})
            assert response.status_code == 200 and not re.search("<script|<img", response.text)
            assert "default-src 'none'" in response.headers["content-security-policy"]
        assert client.get("/conversation?id=%00").status_code == client.get("/state.db").status_code == 404
        assert client.post("/").status_code == 405
        for headers in ({"host": "pages.example"}, {"origin": "https://pages.example"}):
            assert client.get("/", headers=headers).status_code == 403
        assert "another --port" in keepwarm("dashboard", "--state", site.state, "--port", url.rpartition(":")[2]).output
