import json
import random

import numpy as np
import pytest

from keepwarm.analysis.pilot import intervals
from keepwarm.analysis.pilot.compare import Sample, compare
from keepwarm.analysis.pilot.steps import Follower
from keepwarm.emulator import Reply
from tests.support.site import Agent, keepwarm, pilot_day, tool


def measures(*arguments):
    report = json.loads(keepwarm("compare", "--json", *arguments).output)
    return report, {line["measure"]: line for line in report["measures"]}


def test_a_holdout_is_left_alone_for_life_and_the_saving_shows(site):
    random.seed(5)
    site.restart(holdout=50)
    agents = [Agent(site).call() for _ in range(80)]
    site.restart(holdout=0)
    for number, agent in enumerate(agents):
        agent.tools[f"extra_{number}"] = tool(f"extra_{number}")
        exchange = agent.open()
        assert (exchange.body == exchange.call.body) == (exchange.row.arm == "holdout")
        site.complete(exchange, None)
    rows = [*site.ledger.rows()]
    assert len({(row.conversation, row.arm) for row in rows}) == 80

    report, lines = measures("--state", site.state)
    held = [row for row in rows if row.arm == "holdout"]
    assert report["first"] == {"name": "holdout", "conversations": len(held) / 2, "requests": len(held)}
    cost = lines["cost per conversation"]
    assert cost["first"]["value"] == pytest.approx(sum(row.cost_usd for row in held) / (len(held) / 2))
    assert cost["verdict"] == lines["input read from cache"]["verdict"] == "better"
    assert lines["tool errors"]["verdict"] == "no clear difference"
    assert lines["task time p99"]["verdict"] == "too little data"
    assert measures(site.state, "--arms", "keepwarm", "holdout")[1]["cost per request"]["verdict"] == "worse"
    assert measures(site.state, "--model", "claude-haiku-4-5")[0]["second"]["requests"] == 0


def test_two_small_ledgers_get_no_verdict(tmp_path):
    for name in ("a.db", "b.db"):
        pilot_day(tmp_path / name, conversations=2, steps=6, words=600)
    report, lines = measures(tmp_path / "a.db", tmp_path / "b.db")
    assert {line["verdict"] for line in lines.values()} == {"too little data"}
    before, after = report["ledgers"][0]["changes"][:2]
    assert (before["change"], before["calls"], after["calls"]) == ("search v1 to v2", 3, 3)
    assert "has 2 of the 30 conversations" in keepwarm("compare", tmp_path / "a.db", tmp_path / "b.db").output


def test_an_unpriced_model_is_not_free_and_names_stay_text(site):
    Agent(site, model="[red]\x1b[2Jnew").call().answer()
    report, lines = measures(site.state)
    assert lines["cost per conversation"]["second"]["value"] is report["ledgers"][0]["arms"][0]["cost_usd"] is None
    output = keepwarm("compare", site.state).output
    assert "unpriced" in output and "[red]\\x1b[2Jnew" in output


def test_bad_input_says_what_to_do(tmp_path):
    assert "There is no store at" in keepwarm("compare", tmp_path / "typo.db").output
    assert "either two ledgers" in keepwarm("compare", "a", "b", "c").output
    assert not [*tmp_path.iterdir()]


def simulated(chance, conversations):
    """Conversations differ in length, price, speed and luck, and the requests of one are alike."""
    lengths = chance.geometric(0.1, conversations)
    owners = np.repeat(np.arange(conversations), lengths)
    times = np.exp(chance.normal(0, 0.7, conversations)[owners] + chance.normal(0, 0.3, len(owners)))
    errors = chance.binomial(lengths, chance.beta(0.5, 4.5, conversations))
    return [
        intervals.mean(lengths * chance.lognormal(0, 0.7, conversations), np.ones(conversations)),
        intervals.share(errors.astype(float), lengths.astype(float)),
        intervals.percentile(times, owners, 50),
    ]


def test_like_arms_are_seldom_called_different():
    chance, trials = np.random.default_rng(1), 300
    gaps = [[*map(intervals.difference, simulated(chance, 40), simulated(chance, 160))] for _ in range(trials)]
    alarms = np.mean([[not gap.low <= 0 <= gap.high for gap in trial] for trial in gaps], axis=0)
    assert all(0.01 < rate < 0.1 for rate in alarms), alarms


def thinking_pilot(site):
    """The manual's pilot: an agent that thinks is handed a tool partway through."""
    for holdout in (0, 100):
        site.restart(holdout=holdout)
        for _ in range(30):
            agent = Agent(site, thinking={"type": "adaptive"}).call()
            agent.tools["extra"] = tool("extra")
            agent.ask(Reply.text("Done."))


def test_failures_lead_the_report_and_the_side_that_died_is_not_called_cheaper(site):
    thinking_pilot(site)
    report, lines = measures(site.state)
    assert report["summary"] == "30 of 30 conversations failed in holdout, and 0 of 30 in keepwarm."
    assert lines["failed conversations"]["verdict"] == "better"
    assert lines["cost per conversation"]["difference"]["low"] > 0
    assert lines["cost per conversation"]["verdict"] == "not comparable"
    shown = keepwarm("compare", site.state).output
    assert shown.startswith(report["summary"] + "\n")
    assert "worse" not in shown and "status 400" in shown and "stale_thinking" in shown


def test_a_first_request_that_was_retried_is_a_failed_request_and_no_conversation(site):
    for holdout in (0, 100):
        site.restart(holdout=holdout)
        for _ in range(30):
            agent = Agent(site)
            if holdout:
                agent.ask(Reply.error(529, "Overloaded"))
            agent.answer()
    report, lines = measures(site.state)
    assert report["summary"] == "50% of the requests failed in holdout, and 0% in keepwarm."
    assert (report["first"]["conversations"], lines["failed conversations"]["first"]["value"]) == (30, 0)
    assert lines["cost per conversation"]["first"]["value"] == pytest.approx(
        lines["cost per request"]["first"]["value"] * 2
    )


@pytest.mark.parametrize(("slower_ms", "verdict"), [(0.3, "no clear difference"), (300, "worse")])
def test_a_certain_difference_gets_a_verdict_only_if_it_matters(slower_ms, verdict, site):
    Agent(site).answer()
    (step,) = Follower(site.database).new_steps()
    first, second = Sample(), Sample()
    for number in range(40):
        first.add(step._replace(conversation=number, first_output_ms=1))
        second.add(step._replace(conversation=number, first_output_ms=1 + slower_ms))
    comparison = compare(("holdout", first), ("keepwarm", second))
    (line,) = [line for line in comparison.lines if line.measure == "first output p50"]
    assert line.difference.low > 0 and line.verdict == verdict
    assert ("first output p50 got worse" in comparison.summary) == (verdict == "worse")


def test_the_report_fits_a_terminal(tmp_path):
    pilot_day(tmp_path / "a.db", conversations=2, steps=6, words=600)
    short, long = (keepwarm("compare", tmp_path / "a.db", *more, env={"COLUMNS": "80"}) for more in ([], ["--details"]))
    assert len(short.output.splitlines()) <= 30
    assert max(map(len, long.output.splitlines())) <= 80 and "…" not in long.output
    assert "search v1 to v2" in long.output
