"""A ledger and a log of the same traffic tell one story, and its advice holds when it is followed."""

import json
import tomllib
from functools import partial

import pytest

from bench.agreement import Case
from bench.following import log_to
from bench.hard_cases import refreshed_token
from bench.metering import MeteredSite
from bench.workload import Workload
from keepwarm.analysis.advise import advise_ledger
from keepwarm.analysis.advise.advisor import advise
from keepwarm.analysis.advise.sample import Budget
from keepwarm.analysis.explain.sources import opened
from keepwarm.api.system import BOUNDARY
from keepwarm.settings import Settings
from tests.analysis.advise import workloads
from tests.analysis.advise.workloads import played, run
from tests.support.workloads import retrieval
from tests.support.world import MARK, OPUS, prose, text, tool


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bill(tmp_path):
    """Plays a workload into a folder of that name."""

    def play(name, workload, via="engine", **settings):
        with played(workload, tmp_path / name, via, **settings) as world:
            return world.cost()

    return play


def as_json(command, path):
    return json.loads(run(command, path, "--json"))


def test_the_safe_default_is_priced_with_the_three_ways_to_get_it_back(bill):
    before = bill("before", workloads.name_at_the_end)
    [item] = as_json("advise", "before/state.db")["advice"]
    assert "only for the first requests" not in item["title"]
    assert all(way in item["detail"] for way in ("a new block", BOUNDARY, "reversible = false"))
    assert tomllib.loads(run("advise", "before/state.db", "--toml")) == {}  # Giving up a promise is never automatic.
    ways = [
        bill("setting", workloads.name_at_the_end, **item["settings"]),
        bill("block", partial(workloads.name_at_the_end, layout="{rules}\n<block>{name}")),
        bill("line", partial(workloads.name_at_the_end, layout=f"{{rules}}\n{BOUNDARY}\n{{name}}")),
    ]
    assert [before - after for after in ways] == pytest.approx([item["saves_usd"]] * 3, rel=0.2)
    assert as_json("advise", "setting/state.db")["advice"] == []


@pytest.mark.parametrize(("record", "basis"), [(True, "rehearsal"), (False, "estimate")])
def test_the_safe_default_is_priced_for_user_text_too(bill, record, basis):
    before = bill("before", workloads.rubric, record=record)
    [item] = as_json("advise", "before/state.db")["advice"]
    assert (item["settings"], item["basis"]) == ({"reversible": False}, basis)
    assert item["saves_usd"] == pytest.approx(before - bill("after", workloads.rubric, reversible=False), rel=0.2)


@pytest.mark.parametrize("source", ["state.db", "log.jsonl"])
def test_the_price_of_the_safe_default_is_said_to_end_once_keepwarm_splits_by_itself(bill, source):
    def grades(world):
        rubric = "\n".join(prose(line, 40) for line in range(60))
        for number in range(14):
            essay = {"role": "user", "content": f"{rubric}\n{prose(('essay', number), 60)}"}
            world.post({"model": OPUS, "max_tokens": 9, "system": "You grade essays.", "messages": [essay]}, headers={})
            world.advance(5)

    bill("run", grades)
    [item] = [item for item in as_json("advise", f"run/{source}")["advice"] if item["code"] == "own_block"]
    assert "only for the first requests" in item["title"]


def test_handoffs_are_told_to_name_the_user_and_use_the_boundary_line(bill):
    before = bill("before", workloads.hands_off)
    after = bill("after", partial(workloads.hands_off, line=f"{BOUNDARY}\n", named=True))
    first = as_json("advise", "before/state.db")["advice"][0]
    assert "keepwarm-user" in first["title"] and BOUNDARY in first["title"]
    assert first["saves_usd"] == pytest.approx(before - after, rel=0.2)


def test_an_unnamed_replacement_that_rebased_is_told_to_name_the_user(bill):
    unnamed, named = (partial(workloads.hands_off, line=f"{BOUNDARY}\n", named=named) for named in (False, True))
    saved = bill("before", unnamed) - bill("after", named)
    first = as_json("advise", "before/state.db")["advice"][0]
    assert first["title"] == "Name the user in the keepwarm-user header."
    assert first["saves_usd"] == pytest.approx(saved, rel=0.2)


@pytest.mark.parametrize("source", ["state.db", "log.jsonl"])
def test_a_summary_call_that_drops_the_head_is_priced(bill, source):
    before = bill("before", workloads.writes_summaries, observe=True)
    after = bill("after", partial(workloads.writes_summaries, keeps_the_head=True), observe=True)
    misses = as_json("explain", f"before/{source}")["misses"]
    assert [miss["topic"] for miss in misses] == ["side_call"] * 2
    [item] = [item for item in as_json("advise", f"before/{source}")["advice"] if item["kind"] == "application"]
    assert item["title"].startswith("Keep the conversation's tools and system prompt")
    assert item["saves_usd"] == pytest.approx(before - after, rel=0.1)


@pytest.mark.parametrize(
    ("workload", "words"), [(workloads.session_line_first, "message 0"), (workloads.blanks, "message 2")]
)
def test_a_ledger_and_a_log_agree_and_name_the_message(bill, workload, words):
    bill("run", workload, observe=True)
    ledger, log = (as_json("explain", f"run/{source}") for source in ("state.db", "log.jsonl"))
    [ours], [theirs] = ledger["causes"], log["causes"]
    assert (ours["cause"], ours["cost_usd"]) == (theirs["cause"], pytest.approx(theirs["cost_usd"], rel=0.01))
    assert ledger["would_save_usd"] == pytest.approx(log["would_save_usd"], rel=0.01)
    assert any(words in miss["detail"] for miss in ledger["misses"])


def test_every_place_gives_the_same_figure_or_says_that_it_is_a_sample(tmp_path):
    with played(workloads.pauses, tmp_path / "run") as world:
        of_the_run = advise_ledger(world.ledger, Settings(), rows=[row.id for row in world.ledger.rows()]).first
        of_the_dashboard = advise_ledger(world.ledger, Settings()).first
    firsts = as_json("advise", "run/state.db")["advice"][0], as_json("explain", "run/state.db")["first_advice"]
    assert {first["title"] for first in firsts} == {of_the_run.title, of_the_dashboard.title}
    figures = [first["saves_usd"] for first in firsts] + [of_the_dashboard.saves_usd]
    assert figures == pytest.approx([of_the_run.saves_usd] * 3) and "sample" not in of_the_run.headline
    with opened(["run/state.db"], Settings(), {}) as (report, sources):
        assert "a sample" in advise(sources, report, Settings(), Budget(8, 10**9)).first.headline


@pytest.mark.parametrize("observe", [False, True])
def test_it_says_how_much_of_the_saving_two_markers_would_give(bill, observe):
    def chats(world, markers=""):
        for name in ("ann", "bo"):
            agent = workloads.chat(world, name, markers=markers)
            for turn in range(6):
                agent.tools += [tool(name)] * (turn == 4)
                workloads.talk(agent)

    by_markers = bill("direct", chats, "direct") - bill("marked", partial(chats, markers="system top"), "direct")
    bill("run", chats, observe=observe)
    assert as_json("advise", "run/state.db")["two_markers_usd"] == pytest.approx(by_markers, rel=0.1)
    assert all("two plain markers" in run(command, "run/state.db") for command in ("advise", "explain"))


@pytest.mark.parametrize("source", ["state.db", "log.jsonl"])
def test_a_client_that_defers_for_itself_is_not_told_to_defer(bill, source):
    def defers(world):
        agent = workloads.chat(world, "ann", tools=[tool(f"t{n}", words=120) for n in range(50)])
        agent.tools.append(tool("rare", defer_loading=True))
        for _ in range(4):
            agent.turn()

    bill("run", defers)
    assert as_json("advise", f"run/{source}")["advice"] == []


def test_an_unnamed_conversation_whose_token_is_refreshed_is_told_to_name_the_user():
    with MeteredSite(OPUS, 1) as named, MeteredSite(OPUS, 1) as unnamed:
        usual = named.headers
        named.headers = lambda betas: usual(betas) | {"keepwarm-user": "ann"}
        for site in (named, unnamed):
            refreshed_token(site)
        state, saved = unnamed.worlds[0].settings.state, unnamed.bill().cost - named.bill().cost
        [miss], [item] = as_json("explain", state)["misses"], as_json("advise", state)["advice"]
    assert (miss["cause"], miss["reason"]) == ("rebased", "unproven") and "keepwarm-user" in miss["fix"]
    assert "keepwarm-user" in item["title"]
    assert [miss["cost_usd"], item["saves_usd"]] == pytest.approx([saved] * 2, rel=0.2)


def test_a_subscription_is_not_told_to_stop_observing(bill):
    def logged_in(world):
        agent = workloads.chat(world, "ann", markers="")
        agent.betas = ["oauth-2025-04-20"]
        for _ in range(4):
            workloads.talk(agent)

    bill("run", logged_in)
    assert not any(item["settings"] for item in as_json("advise", "run/state.db")["advice"])


def test_a_lost_signature_is_not_told_to_strip(bill):
    def loses_a_signature(world):
        agent = workloads.chat(world, "ann", thinking=True)
        agent.turn()
        agent.messages[1]["content"][0]["signature"] = ""
        assert agent.send().status == 400
        del agent.messages[1]["content"][0]  # as advised
        assert agent.send().status == 200

    bill("run", loses_a_signature)
    [item] = as_json("advise", "run/state.db")["advice"]
    assert not item["settings"] and "Leave out any block whose signature is lost" in item["title"]


def test_a_large_loss_never_sits_beside_nothing_to_change(bill):
    def comes_back_daily(world):
        agent = workloads.chat(world, "ann", markers="system top")
        for day in range(3):
            agent.turn(text("Yes."), say=prose(day, 50))
            agent.turn(text("No."), say=prose(-day, 50))
            world.advance(86_400)

    bill("run", comes_back_daily)
    printed = run("advise", "run/state.db")
    assert "Nothing to change" not in printed and "idle for" in printed


def test_keep_alive_is_priced_truly_beside_traffic_that_never_pauses(bill, caplog):
    def pauses_beside_a_job(world):
        agent = workloads.chat(world, "ann")
        agent.messages[0]["content"] += prose("document", 12_000)
        for turn in range(4):
            agent.turn(content=prose(turn, 50))
            for step in range(40 * (turn < 3)):
                workloads.wait(world, 10)
                world.post({"model": OPUS, "max_tokens": 9, "messages": [{"role": "user", "content": f"{step}?"}]})

    saved = bill("before", pauses_beside_a_job) - bill("after", pauses_beside_a_job, keep_alive=True)
    [item] = as_json("advise", "before/state.db")["advice"]
    assert (item["code"], item["saves_usd"]) == ("keep_alive", pytest.approx(saved, rel=0.2))
    assert "falling behind" not in caplog.text


def test_a_client_that_drops_its_thinking_at_a_change_is_promised_no_cache(bill):
    def switches_mode(world):
        agent = workloads.chat(world, "ann", thinking=True, system=f"{workloads.RULES}\nMode: 0")
        for turn in range(1, 13):
            workloads.talk(agent, 1500)
            if turn % 3 == 0:
                agent.system = f"{workloads.RULES}\nMode: {turn}"
                for reply in agent.messages[1::2]:
                    reply["content"] = [block for block in reply["content"] if block["type"] != "thinking"]

    saved = bill("before", switches_mode) - bill("after", switches_mode, volatile=("^Mode:.*",))
    advice = as_json("advise", "before/state.db")
    assert advice["saves_usd"] <= saved + 0.02 * advice["cost_usd"]


def test_a_step_that_costs_money_by_itself_says_so():
    with MeteredSite(OPUS, 1, observe=True) as site, open("log.jsonl", "w") as log:
        log_to(log, site.worlds[0])
        refreshed_token(site)
    assert [item["code"] for item in as_json("advise", "log.jsonl")["advice"]] == ["name_the_user", "act"]
    assert "By itself it would have cost" in run("advise", "log.jsonl")


def test_the_boundary_line_is_tried_on_a_log_with_a_thread_that_sends_no_system_prompt(bill):
    bill("run", workloads.hands_off, "direct")
    with open("run/log.jsonl") as log:
        first = json.loads(next(log))
    begun = first["request"]["body"] | {"thread": {"type": "create"}}
    continued = {"model": OPUS, "thread": {"type": "continue"}, "messages": [{"role": "user", "content": "And?"}]}
    with open("run/log.jsonl", "a") as log:
        for body in (begun, continued):
            print(json.dumps(first | {"request": {"body": body}}), file=log)
    assert "boundary_line" in [item["code"] for item in as_json("advise", "run/log.jsonl")["advice"]]


def test_a_setting_is_not_credited_with_the_misses_of_the_holdout(tmp_path):
    def half_held_out(world):
        for percent in (100, 0):
            world.settings.holdout = percent
            workloads.retrieves(world)
            world.advance(7200)

    bills = []
    for name, settings in (("before", {}), ("after", {"volatile": ("(?s)# Memories.*",)})):
        with played(half_held_out, tmp_path / name, **settings) as world:
            bills.append(world.cost())
            assert {row.arm for row in world.ledger.rows()} == {"holdout", "keepwarm"}
    assert as_json("advise", "before/state.db")["saves_usd"] == pytest.approx(bills[0] - bills[1], rel=0.2)


@pytest.mark.parametrize("source", ["state.db", "log.jsonl"])
def test_chats_that_open_with_the_same_examples_are_not_one_edited_conversation(bill, source):
    def asks_after_examples(world):
        examples = [{"role": role, "content": prose(n, 600)} for n, role in enumerate(["user", "assistant"] * 2)]
        for number in range(4):
            notes = [
                {"role": "user", "content": prose(("notes", number), 900)},
                {"role": "assistant", "content": "Ok."},
            ]
            messages = [*examples, *notes * number, {"role": "user", "content": f"Question {number}?"}]
            world.post({"model": OPUS, "max_tokens": 9, "cache_control": MARK, "messages": messages}, headers={})

    bill("run", asks_after_examples, observe=True)
    report = as_json("explain", f"run/{source}")
    assert "history_changed" not in [total["cause"] for total in report["causes"]]


def test_a_change_that_keepwarm_would_carry_is_not_left_to_the_application(tmp_path):
    case = Case(Workload("retrieval", retrieval()), tmp_path, size=1)
    assert [item.code for item in case.advice("observed").advice] == ["act"]


@pytest.mark.parametrize("source", ["state.db", "log.jsonl"])
def test_a_history_that_gives_way_to_a_summary_and_its_last_turns_is_a_compaction(bill, source):
    def condenses(world):
        agent = workloads.chat(world, "ann")
        for _ in range(6):
            workloads.talk(agent, 600)
        agent.messages[:-4] = [{"role": "user", "content": prose("what happened", 900)}]
        workloads.talk(agent)

    bill("run", condenses, observe=True)
    assert [miss["cause"] for miss in as_json("explain", f"run/{source}")["misses"]] == ["compaction"]


def test_an_estimate_that_rests_on_a_sample_says_so(tmp_path):
    with played(workloads.summarises, tmp_path / "run"), opened(["run/state.db"], Settings(), {}) as (report, sources):
        whole, part = (
            advise(sources, report, Settings(), Budget(count, 10**9)) for count in (100, report.requests - 1)
        )
    assert "sample" not in whole.first.headline and "an estimate from a sample" in part.first.headline
