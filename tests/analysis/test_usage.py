import csv
import io
import json
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from keepwarm.analysis.explain.ledger import explain_ledger
from keepwarm.analysis.pilot import steps
from keepwarm.analysis.spend import counter_of
from keepwarm.analysis.spend.bookkeeper import Bookkeeper
from keepwarm.analysis.spend.losses import losses_among
from keepwarm.analysis.spend.usage import Usage
from keepwarm.cli.usage import _as_text
from keepwarm.emulator import Reply
from keepwarm.engine.background import Housekeeping
from keepwarm.store.totals import Sums
from tests.store.conftest import cluster, state  # noqa: F401
from tests.store.support import dump
from tests.store.test_released import RELEASED
from tests.support import fleets
from tests.support.site import MIDNIGHT, MODEL, Agent, Site, keepwarm, tool

DAY = 86400


def usage(site, *arguments):
    return json.loads(keepwarm("usage", "--state", site.state, "--json", *arguments).stdout)


def work(site, **request):
    """A carried change, an edit, a pause, an outage, a rewind and a fresh start."""
    agent = Agent(site, **request).call()
    agent.tools["refund"] = tool("refund")
    agent.call().call()
    agent.system = agent.system.replace("a receipt", "approval")
    agent.call(seconds=4000)
    agent.ask(Reply.error(529, "Overloaded"))
    agent.call().call()
    del agent.messages[-4:]
    agent.call()
    agent.messages[2]["content"][0]["content"] = "Trimmed."
    other = Agent(site, **request)
    other.system = f"For {agent.conversation}.\n{agent.system}"
    other.tools = agent.tools
    other.answer()
    return agent.answer()


def test_it_agrees_with_the_bill_and_with_explain_however_it_was_counted(state, monkeypatch):  # noqa: F811
    monkeypatch.setattr(steps, "_BATCH", 3)
    with closing(Site(state)) as site:
        for labels, holdout in (("team=pay", 0), ("team=pay,app=a", 100), ("team=Pay", 0), ("", 0)):
            site.restart(labels=labels, holdout=holdout)
            slow = Agent(site).open()
            work(site)
            with ThreadPoolExecutor(3) as pool:
                [*pool.map(Bookkeeper.catch_up, [Bookkeeper(site.ledger, site.settings.profiles) for _ in range(3)])]
            site.complete(slow, Reply.text("Late."))
        (whole,), report = usage(site), explain_ledger(site.ledger, site.settings.profiles)
        prices = site.settings.profiles.get(MODEL).model.prices
        bill = sum(entry.usage.usd(prices) for entry in site.emulator.requests if entry.status == 200)
        assert (whole["requests"], whole["failed_requests"], whole["misses"]) == (44, 4, len(report.misses))
        assert [whole[key] for key in ("cost_usd", "saved_usd", "would_save_usd")] == pytest.approx(
            [bill, report.saved_usd, report.would_save_usd]
        )
        lost = {row["cause"]: row["lost_usd"] for row in usage(site, "--by", "cause") if row["cause"]}
        assert len(lost) > 2 and lost == pytest.approx({each.cause: each.cost_usd for each in report.causes})
        assert {row["team"]: row["requests"] for row in usage(site, "--by", "team")} == {"pay": 22, "Pay": 11, None: 11}
        (held_out,) = usage(site, "--label", "team=pay", "--label", "app=a", "--by", "arm", "--by", "model")
        assert (held_out["arm"], held_out["model"], held_out["saved_usd"]) == ("holdout", MODEL, 0)


@pytest.mark.parametrize("seed", range(8))
def test_a_request_judged_alone_loses_what_it_does_in_explain(seed):
    with fleets.played(fleets.generate(seed)) as run:
        ledger, profiles = run.world.ledger, run.world.settings.profiles
        steps = [step for each in explain_ledger(ledger, profiles).conversations for step in each.steps]
        expected = [{s.row: (s.miss.cause, s.miss.lost_tokens, s.miss.cost_usd or 0)} if s.miss else {} for s in steps]
        assert steps and [losses_among([step.row], ledger, profiles) for step in steps] == expected


def test_days_and_parts_of_days(site):
    for hour in (1, 13, 25, 37, 49, 61):
        site.now = MIDNIGHT + hour * 3600
        agent = Agent(site, words=5).answer()

    def days(*arguments):
        return [(row["day"], row["requests"]) for row in usage(site, "--by", "day", *arguments)]

    assert days() == [("2026-12-31", 2), ("2027-01-01", 2), ("2027-01-02", 2)]
    assert days("--since", "2027-01", "--until", "2027-01-02") == [("2027-01-01", 2)]
    ragged = "--since", "2026-12-31T14:00+01:00", "--until", "2027-01-02T13:00"
    assert days(*ragged) == [("2026-12-31", 1), ("2027-01-01", 2), ("2027-01-02", 1)]
    assert days("--since", MIDNIGHT, "--until", MIDNIGHT + 7200) == [("2026-12-31", 1)]
    assert days("--since", "99999w") == days() and days("--until", "2020-01-01") == []
    keepwarm("forget", agent.conversation, "--state", site.state)
    assert "2027-01-02, 1 were forgotten" in keepwarm("usage", "--state", site.state, *ragged).stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("--since", "last week"), "Cannot read the time"),
        (("--since", "1d", "--until", "2d"), "must be before"),
        (("--by", "a,b"), "--by takes"),
        (("--json", "--csv"), "either"),
        (("--label", "team"), "needs a value"),
    ],
)
def test_bad_options_are_named(site, arguments, complaint):
    result = keepwarm("usage", "--state", site.state, *arguments)
    assert result.exit_code and complaint in result.output


def test_the_csv_runs_no_formula_and_keeps_its_numbers(site):
    hostile = ['=HYPERLINK("x")', "+1", "-1+1", "@SUM(A1)", "a;=1"]
    for value in hostile:
        site.restart(labels={"team": value})
        Agent(site, words=5, model=value).answer()
    site.database.rows("UPDATE requests SET saved_usd = -0.5")
    text = keepwarm("usage", "--state", site.state, "--csv", "--by", "team", "--by", "model").stdout
    rows = [*csv.DictReader(io.StringIO(text))]
    assert {row["team"] for row in rows} == {row["model"] for row in rows} == {*("'" + v for v in hostile[:4]), "a;=1"}
    assert '"a;=1"' in text and {(row["saved_usd"], row["cost_usd"]) for row in rows} == {("-0.5", "")}


def test_totals_outlive_retention_and_forget_and_hold_nothing_personal(site):
    site.now = time.time() - 100 * DAY
    expired = work(site)
    site.now = time.time()
    site.restart(labels="team=pay,customer=alice")
    agent = Agent(site, metadata={"user_id": "alice"})
    agent.tools["pay_alice"] = tool("pay_alice")
    agent.call("pay_alice").answer()
    before = explain_ledger(site.ledger, site.settings.profiles)
    Housekeeping(site.engine, counter_of(site.engine)).run_due()
    agent.answer()
    cost = before.cost_usd + [*site.ledger.rows()][-1].cost_usd
    assert "3 requests" in keepwarm("forget", "--user", "alice", "--state", site.state).output
    (whole,) = usage(site)
    assert not [*site.ledger.rows()] and whole["requests"] == 13
    assert (whole["cost_usd"], whole["lost_usd"]) == pytest.approx((cost, sum(m.cost_usd for m in before.misses)))
    assert [row["customer"] for row in usage(site, "--by", "customer", "--label", "team=pay")] == ["(forgotten)"]
    left = dump(site.database)
    assert [text for text in ("alice", agent.conversation, expired.conversation) if text.encode() in left] == []


def test_rows_of_the_first_release_count_and_their_saving_is_unknown(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as connection, connection:
        connection.executescript((RELEASED / "format-2.sql").read_text())
        cost = connection.execute("SELECT SUM(cost_usd) FROM requests").fetchone()[0]
    (whole,) = json.loads(keepwarm("usage", "--state", tmp_path / "old.db", "--json").stdout)
    assert (whole["requests"], whole["saved_usd"], whole["saving_unknown_requests"]) == (3, None, 3)
    assert whole["cost_usd"] == pytest.approx(cost) and cost > 0
    assert "unknown" in keepwarm("usage", "--state", tmp_path / "old.db").stdout


def test_compare_takes_labels(site):
    for labels in ("team=a,release=1", "team=a,release=2", "team=a,release=2", "team=b,release=2"):
        site.restart(labels=labels)
        Agent(site, words=5).answer()
    arguments = "--label", "team=a", "--sides", "release=1", "release=2"
    compared = json.loads(keepwarm("compare", site.state, "--json", *arguments).stdout)
    assert [(compared[side]["name"], compared[side]["requests"]) for side in ("first", "second")] == [
        ("release=1", 1),
        ("release=2", 2),
    ]


def test_a_grouping_that_no_request_has_is_explained(site):
    site.restart(labels="team=pay")
    Agent(site).answer()
    by_user, by_typo, by_team = (
        keepwarm("usage", "--state", site.state, "--by", by) for by in ("user", "taem", "team")
    )
    assert "keeps no totals by user" in by_user.stderr
    assert "None of these requests has the label taem" in by_typo.stderr
    assert by_team.stderr == "" and "pay" in by_team.stdout


def test_a_negative_saving_has_its_sign_before_the_dollar():
    sums = Sums(requests=1, cost_usd=2, saved_usd=-0.04)
    assert " -$0.04 " in _as_text(Usage(["team"], [(("pay",), sums)], []))
