"""Advice is judged by taking it: the emulator bills the same application before and after."""

import json
import subprocess
import sys
import tomllib
from functools import partial

import pytest

from bench.agreement import Case, promises
from bench.workload import Workload
from keepwarm.analysis.advise import advise
from keepwarm.analysis.advise.sample import Budget
from keepwarm.analysis.advise.trials import Proposal, Trials
from keepwarm.analysis.explain.sources import opened
from keepwarm.emulator import Emulator
from keepwarm.settings import Settings, load_settings
from tests.analysis.advise import workloads
from tests.analysis.advise.workloads import played, run, take_the_advice
from tests.analysis.explain.samples import Session, lines
from tests.support.workloads import screenshots
from tests.support.world import World, prose


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("workload", "source", "expected"),
    [
        (workloads.gains_tools, "observed", {"observe"}),
        (workloads.retrieves, "ledger", {"volatile"}),
        (partial(workloads.gains_tools, model="claude-sonnet-4-6"), "ledger", {"workarounds"}),
        (partial(workloads.retrieves, markers=""), "observed", {"observe", "volatile"}),
        (workloads.slides, "ledger", {"history"}),
        (workloads.blanks, "recorded", {"history"}),
        (workloads.blanks, "ledger", {"history"}),
        (workloads.pauses, "log", {"keep_alive"}),
        (workloads.many_tools, "ledger", {"defer"}),
        (workloads.rewords, "log", {"instructions"}),
    ],
)
def test_the_settings_save_what_was_promised(tmp_path, workload, source, expected):
    advice, settings, before, after = take_the_advice(workload, tmp_path, source)
    assert settings.keys() == expected
    assert advice["saves_usd"] > 0.1 * before
    assert advice["saves_usd"] == pytest.approx(before - after, rel=0.2)
    for item in (item for item in advice["advice"] if item["kind"] == "setting"):
        assert item["changes_what_the_model_sees"] == bool(item["settings"].keys() - {"observe", "keep_alive"})


@pytest.mark.parametrize("source", workloads.SOURCES)
def test_healthy_traffic_gets_no_advice(tmp_path, source):
    via, settings, name = workloads.SOURCES[source]
    with played(workloads.healthy, tmp_path / "run", via, **settings):
        path = tmp_path / "run" / name
    advice = json.loads(run("advise", path, "--json"))
    assert (advice["advice"], advice["saves_usd"], advice["requests"]) == ([], 0, 15)
    assert tomllib.loads(run("advise", path, "--toml")) == {}
    assert "Nothing to change" in run("advise", path)


def test_blanked_screenshots_are_priced_without_their_text(tmp_path):
    case = Case(Workload("screenshots", screenshots(2, every=3)), tmp_path, size=1)
    advice = case.advice("ledger")
    [(_, promised, saved)] = promises(case, "ledger", advice)
    assert promised == pytest.approx(saved, rel=0.2)
    assert advice.settings == {"history": "patient"}


@pytest.mark.parametrize("workload", [workloads.summarises, workloads.renames_its_calls])
def test_an_edit_that_cannot_be_held_back_is_left_to_the_application(tmp_path, workload):
    with played(workload, tmp_path / "run"):
        [item] = json.loads(run("advise", tmp_path / "run/state.db", "--json"))["advice"]
    assert item["kind"] == "application" and item["title"].startswith("Send earlier messages back")


def test_a_change_that_filler_does_not_repeat_is_still_advised_against(tmp_path):
    with played(workloads.switches_tool_choice, tmp_path / "run"):
        [item] = json.loads(run("advise", tmp_path / "run/state.db", "--json"))["advice"]
    assert "tool_choice" in item["title"]


@pytest.mark.parametrize("position", [0, 20])
def test_a_sample_neither_leaves_out_nor_multiplies_one_applications_loss(tmp_path, position):
    def workload(world):
        for number in range(24):
            is_the_job = position <= number < position + 3
            agent = workloads.chat(world, f"user {number}")
            for turn in range(5):
                agent.system = workloads.RULES + f"\nCredits: {number}.{turn}" * is_the_job
                workloads.talk(agent, 2000 if is_the_job else 150)

    with played(workload, tmp_path / "run"), opened([tmp_path / "run/state.db"], Settings(), {}) as (report, sources):
        whole, part = (advise(sources, report, Settings(), Budget(count, 10**9)) for count in (1000, 60))
    assert whole.saves_usd > 0 and part.saves_usd == pytest.approx(whole.saves_usd, rel=0.3)


def test_the_toml_keeps_the_platform_that_the_advice_was_for(tmp_path):
    with played(workloads.slides, tmp_path / "run"):
        printed = run("advise", tmp_path / "run/state.db", "--platform", "anthropic", "--toml")
    assert tomllib.loads(printed) == {"history": "patient", "platform": "anthropic"}


def test_advice_that_was_taken_is_not_given_again(tmp_path):
    with played(workloads.slides, tmp_path / "run", history="patient"):
        assert json.loads(run("advise", tmp_path / "run/state.db", "--json"))["advice"] == []


@pytest.mark.parametrize(("observes", "advised"), [((True, False), False), ((False, True), True)])
def test_stop_observing_is_said_only_while_it_observes(tmp_path, observes, advised):
    with World(tmp_path, "engine") as world:
        for observe in observes:
            world.settings.observe = observe
            workloads.gains_tools(world)
            world.advance(7200)
        assert ("stop observing" in run("advise", world.settings.state)) == advised


def test_a_window_behind_a_rolling_summary_is_no_cut_to_hold_back(tmp_path):
    def summarises(world):
        agent = workloads.chat(world, "ann")
        for turn in range(12):
            agent.turn(content=prose(turn, 400))
            if len(agent.messages) > 9:
                agent.messages[:3] = [{"role": "user", "content": f"So far: {prose(turn, 30)}"}]

    with played(summarises, tmp_path / "run"):
        advice = json.loads(run("advise", tmp_path / "run/state.db", "--json"))
    assert [item["kind"] for item in advice["advice"]] == ["application"]


def test_the_line_to_move_is_named_and_priced(tmp_path):
    def moved(world):
        for number in range(8):
            system = f"{workloads.RULES}\n__SYSTEM_PROMPT_DYNAMIC_BOUNDARY__\nCustomer: user {number}"
            workloads.talk(workloads.chat(world, f"user {number}", system=system))

    with played(workloads.name_on_top, tmp_path / "a") as before, played(moved, tmp_path / "b") as after:
        advice = json.loads(run("advise", tmp_path / "a/state.db", "--json"))
    [item] = advice["advice"]
    assert item["title"].startswith('Move "Customer: user')
    assert (item["kind"], advice["saves_usd"]) == ("application", 0)
    assert item["saves_usd"] == pytest.approx(before.cost() - after.cost(), rel=0.1)
    assert run("explain", tmp_path / "a/state.db").startswith(f"First: {item['title']}")


def test_a_setting_that_needs_a_named_user_says_so(tmp_path):
    advice, settings, _, _ = take_the_advice(partial(workloads.retrieves, named=False), tmp_path, "ledger")
    first = advice["advice"][0]
    assert "keepwarm-user" in first["title"]
    assert (first["kind"], [*first["settings"]], settings) == ("application", ["volatile"], {})


def test_a_declared_part_that_lacks_only_a_named_user_says_so(tmp_path):
    (tmp_path / "keepwarm.toml").write_text("volatile = ['(?s)# Memories.*']")
    with played(partial(workloads.retrieves, named=False), tmp_path / "run", volatile=("(?s)# Memories.*",)):
        first = json.loads(run("advise", tmp_path / "run/state.db", "--json"))["advice"][0]
    assert (first["title"], first["settings"]) == ("Name the user in the keepwarm-user header.", {})


def test_an_unknown_upstream_comes_before_any_setting(tmp_path):
    with played(workloads.gains_tools, tmp_path / "run", platform=None):
        [item] = json.loads(run("advise", tmp_path / "run/state.db", "--json"))["advice"]
    assert "--platform" in item["title"]


def test_stale_thinking_is_advised_after_a_refusal(tmp_path):
    def edits_under_its_thinking(world):
        agent = workloads.chat(world, "ann", thinking=True)
        agent.turn()
        agent.messages[0]["content"] = "Edited."
        assert agent.send().status == 400

    with played(edits_under_its_thinking, tmp_path / "run"):
        assert tomllib.loads(run("advise", tmp_path / "run/state.db", "--toml")) == {"stale_thinking": "strip"}


def test_the_toml_keeps_the_present_file(tmp_path):
    present = "# Ours\nobserve = true\nport = 9\n[models.mine]\nlike = 'claude-opus-5'\n"
    (tmp_path / "keepwarm.toml").write_text(present)
    with played(workloads.gains_tools, tmp_path / "run", observe=True):
        (tmp_path / "new.toml").write_text(text := run("advise", "--state", tmp_path / "run/state.db", "--toml"))
    settings = load_settings(tmp_path / "new.toml")
    assert (settings.observe, settings.port, [*settings.models]) == (False, 9, ["mine"])
    assert "# Ours" in text


def test_a_sample_stands_for_the_whole(tmp_path):
    def many(world):
        for _ in range(3):
            workloads.retrieves(world)
            world.advance(4000)

    with played(many, tmp_path / "run"), opened([tmp_path / "run/state.db"], Settings(), {}) as (report, sources):
        whole, part = (advise(sources, report, Settings(), Budget(count, 10**9)) for count in (42, 21))
    assert (whole.rehearsed_requests, part.rehearsed_requests) == (42, 21)
    assert part.saves_usd == pytest.approx(whole.saves_usd, abs=0.15 * report.cost_usd)


def test_transcripts_are_advised_from_their_pauses(tmp_path):
    session = Session().call(0, 50_000)
    for turn in range(6):
        session.now += 400
        session.call(0, 100_000 + 50_000 * turn)
    (tmp_path / "session.jsonl").write_text(lines(session.rows))
    advice = json.loads(run("advise", tmp_path / "session.jsonl", "--json"))
    assert [item["settings"] for item in advice["advice"]] == [{}, {"keep_alive": True}]
    assert 0.5 * advice["cost_usd"] < advice["saves_usd"] < 0.75 * advice["cost_usd"]  # A quarter is new text.


AGENT = """
import json, os, urllib.request
for name in range(6):
    system = f"Customer: {name}\\n" + "Follow the handbook with care. " * 600
    body = {"model": "claude-opus-5", "max_tokens": 9, "system": system, "messages": [{"role": "user", "content": "?"}]}
    url, headers = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", {"x-api-key": "dummy"}
    urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)).read()
"""


def test_the_summary_of_a_run_leads_with_the_advice(tmp_path):
    with Emulator().serve() as url:
        flags = ["--upstream", url, "--platform", "anthropic", "--state", "state.db"]
        command = [sys.executable, "-m", "keepwarm", "run", *flags, "--", sys.executable, "-c", AGENT]
        summary = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    assert summary[-2].startswith('keepwarm: Move "Customer: ')
    assert summary[-1].startswith("keepwarm: 6 requests")


def test_a_sample_keeps_the_neighbours_that_keep_a_shared_prompt_warm(tmp_path):
    def two_kinds_in_turn(world):
        for number in range(18):
            agent = workloads.chat(world, f"user {number}", system=workloads.RULES * 4)
            workloads.talk(agent, 1500)
            agent.messages[0]["content"] += " Edited." * (number % 2)
            workloads.talk(agent)
            world.advance(200)

    with played(two_kinds_in_turn, tmp_path / "run"), opened(["run/state.db"], Settings(), {}) as (report, [source]):
        trials = Trials(source, Settings(), Budget(30, 10**9), lambda: None)
        saving = trials.as_it_is().input_usd - trials.under(Proposal({"keep_alive": True})).input_usd
    # Nothing ever expired, so keep-alive has only the two gaps between the runs of the sample to bridge.
    assert trials.is_sample and saving < 0.05 * report.cost_usd
