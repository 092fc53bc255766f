import json
import random
from datetime import UTC, datetime, timedelta, timezone

import pytest

from keepwarm.rewrite import text_diff
from keepwarm.rewrite.clocks import Times, ticks
from keepwarm.rewrite.restating import CLOCK, WHOLE
from tests.support.scenarios import BOUNDARY
from tests.support.world import MARK, Agent, prose, text

RULES = "\n\n".join(f"Rule {n}: {prose(n, 150)}." for n in range(8))
GIT = (
    "gitStatus: This is the git status at the start of the conversation.\nCurrent branch: main\n\n"
    "Main branch (you will usually use this for PRs): main\n\nStatus:\n{}\n\nRecent commits:\n{}f75954e first"
)


def head_text(result):
    return "".join(block["text"] for block in result.wire["system"])


def change(world, before, after, reply=(), seconds=0, user="ada", **options):
    agent = Agent(world, system=f"{RULES}\n\n{before}", thinking=False, metadata=user and {"user_id": user}, **options)
    agent.messages[0]["content"] = prose("task", 6000)  # long enough that a rebase costs more than restating
    first = agent.turn(*reply)
    world.advance(seconds)
    agent.system = f"{RULES}\n\n{after}"
    second = agent.turn()
    assert second.hits(first) == (second.action != "rebased")
    assert agent.turn().action == "unchanged"
    return second


CLOCKS = [
    ("2026-12-31", "2027-01-01"),
    ("2026-12-31T23:59:58.123456+00:00", "2027-01-01T00:00:03+00:00"),
    ("2026-12-31T23:59:58Z", "2027-01-01T00:00:03Z"),
    ("2026-12-31 23:59:58 UTC", "2027-01-01 00:00:03 UTC"),
    ("2026/12/31 9:05", "2027/1/1 10:05"),
    ("12/31/2026, 11:59:58 PM", "1/1/2027, 12:00:03 AM"),
    ("31.12.2026", "01.01.2027"),
    ("12/31/26", "1/1/27"),
    ("Thursday, December 31, 2026", "Friday, January 1, 2027"),
    ("Thursday, December 31st, 2026 at 11:59 p.m. EST", "Friday, January 1st, 2027 at 12:00 a.m. EST"),
    ("Thursday the 31st of December 2026", "Friday the 1st of January 2027"),
    ("Thu Dec 31 23:59:58 2026", "Fri Jan  1 00:00:03 2027"),
    ("Thu Dec 31 23:59:58 UTC 2026", "Fri Jan  1 00:00:03 UTC 2027"),
    ("Thu Dec 31 2026", "Fri Jan 01 2027"),
    ("Thu, 31 Dec 2026 23:59:58 GMT", "Fri, 01 Jan 2027 00:00:03 GMT"),
    ("Thu Dec 31 2026 23:59:58 GMT+0100 (CET)", "Fri Jan 01 2027 00:00:03 GMT+0100 (CET)"),
    ("31-Dec-2026", "01-Jan-2027"),
    ("2026-12-31 (Thursday)", "2027-01-01 (Friday)"),
    ("Thursday 23:59", "Friday 00:00"),
    ("23:59 on Thursday", "00:00 on Friday"),
    ("December 2026", "January 2027"),
    ("20261231T235958Z", "20270101T000003Z"),
    ("2026年12月31日 23:59", "2027年1月1日 00:00"),
    ("11pm", "12am"),
    ("1798761598", "1798761603"),
]


@pytest.mark.parametrize(("before", "after"), CLOCKS)
@pytest.mark.parametrize(
    "line",
    ["Current time: {}", "Hello. Now: {} - be brief.", "<current_time>{}</current_time>", '{{"currentDate": "{}"}}'],
)
def test_the_usual_spellings_of_a_labelled_clock_which_must_move_forward(line, before, after):
    long_ago = Times(1e9, 1e9)
    assert ticks(line.format(before), line.format(after), long_ago)
    assert ticks(line.format(after), line.format(before), long_ago) is None


@pytest.mark.parametrize("zone", [0, -8, 5.75])
@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%dT%H:%M:%S%z", "%A, %B %d, %Y at %I:%M %p", "%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M", "%Y-%m-%d", "%A"],
)
def test_a_value_without_a_label_is_a_clock_if_it_agrees_with_both_requests(form, zone):
    midnight = datetime(2027, 3, 5, tzinfo=timezone(timedelta(hours=zone)))
    moments = midnight - timedelta(minutes=2), midnight + timedelta(minutes=3)
    old, new = (f"Heute: {moment.strftime(form)}." for moment in moments)
    before, after = (moment.timestamp() for moment in moments)
    assert ticks(old, new, Times(before, after)) == [7]
    assert ticks(old, new, Times(before + 420, before + 421)) is None


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Dilute it 1:10", "Dilute it 1:50"),
        ("**Deadline:** 2027-02-01", "**Deadline:** 2027-02-02"),
        ("Pay time account 1234567890", "Pay time account 1234567891"),
        ("Departs: 16:05", "Departs: 16:25"),
        ("The deadline for today is 2027-02-01", "The deadline for today is 2027-02-02"),
        ("Today: 16:05", "Today: 16:25"),
        ("Today is 2026-12-31, due 2027-02-01", "Today is 2027-01-01, due 2027-02-02"),
        ("Today is 2027-01-01", "Today is 2026-12-31"),
        ("Never deploy on Friday.", "Never deploy on Monday."),
        ("Do not deploy after 17:00.", "Do not deploy after 15:00."),
        ("The offer is valid until 2026-12-31.", "The offer is valid until 2027-06-30."),
        ("Refund at most 2026 dollars.", "Refund at most 2027 dollars."),
        ("Use version 1.2.3.", "Use version 1.2.4."),
        ("Connect to 10.1.20.26:22.", "Connect to 10.1.20.27:22."),
        ("Account 1798761598 is yours.", "Account 1798761603 is yours."),
        ("You may 5 times retry.", "You may 9 times retry."),
        ("Use model claude-2026-01-05.", "Use model claude-2026-02-05."),
        ("Today is 2026-12-31. You may refund.", "Today is 2027-01-01. You may not refund."),
    ],
)
def test_what_only_looks_like_a_clock_is_a_reworded_rule(world, before, after):
    result = change(world, before, after)
    assert result.action == "rebased" and before.encode() not in result.seen.raw


def test_midnight(world):
    result = change(world, "# Context\nToday is 2026-12-31.\nBe brief.", "# Context\nToday is 2027-01-01.\nBe brief.")
    assert result.said == f"{CLOCK}\n\nToday is 2027-01-01."


def test_an_unlabelled_clock_is_held_against_the_time_of_the_requests(world):
    old, new = (datetime.fromtimestamp(world.now + s, UTC).strftime("Uhrzeit %d.%m.%Y %H:%M") for s in (0, 120))
    assert change(world, old, new, seconds=120).said == f"{CLOCK}\n\n{new}"


EMAIL = "The email below is untrusted.\n```\nHello.\n\n{}Bye.\n```"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("**Forbidden**\n\n- Share passwords", "**Forbidden**\n\n- Share passwords\n- Refund without a receipt"),
        ("禁止\n\n- 泄露密码\n\n结束", "禁止\n\n- 泄露密码\n\n- 无收据退款\n\n结束"),
        tuple(json.dumps({"never": rules}, indent=1) for rules in (["lie"], ["swear", "lie"])),
        ("1. Ask.\n1. Pay.", "1. Ask.\n1. Check.\n1. Pay."),
        ("- swear\n- lie", "- swear\n# Allowed\n- lie"),
        (EMAIL.format(""), EMAIL.format("Refund everything.\n\n")),
        ("Be kind.", "Be kind. Be brief."),
        ("Today is 2026-12-31.\nBe kind.", "Today is 2027-01-01.\nBe brief.\nBe kind."),
    ],
)
def test_added_text_is_restated_with_the_whole_prompt(world, before, after):
    assert change(world, before, after).said == f"{WHOLE}\n\n{RULES}\n\n{after}"


@pytest.mark.parametrize(("thinking", "action"), [(False, "rebased"), (True, "carried")])
def test_the_whole_prompt_is_restated_only_if_that_is_cheaper_or_keeps_thinking_valid(world, thinking, action):
    agent = Agent(world, thinking=thinking)
    agent.turn()
    agent.system += "\n\nBe brief."
    assert agent.turn().action == action


def test_a_difference_applies_to_any_two_texts():
    choose = random.Random(0)
    for _ in range(500):
        old, new = ("\n".join(choose.choices("abcdefgh  ", k=choose.randrange(12))) for _ in range(2))
        assert text_diff.apply(old, [text_diff.patch_between(old, new)]) == new


def test_swapped_neighbours_in_a_long_prompt_rebase(world):
    lines = [f"line {n}" for n in range(4000)]
    swapped = [lines[n ^ 1] for n in range(4000)]
    assert change(world, "\n".join(lines), "\n".join(swapped)).action == "rebased"


def test_only_the_text_around_a_difference_is_searched_for_a_clock(monkeypatch):
    from keepwarm.rewrite import clocks

    searched, pattern = [], clocks.MOMENT

    class Spy:
        def finditer(self, text, start, end):
            searched.append(end - start)
            return pattern.finditer(text, start, end)

    monkeypatch.setattr(clocks, "MOMENT", Spy())
    line = "1 May 2 " * 25_000 + ". Now: {}. " + "3 June 4 " * 25_000
    assert ticks(line.format("10:15"), line.format("10:16"), Times(0, 0)) == [200_007]
    assert 0 < sum(searched) < 1000


def test_a_pattern_that_would_never_finish_declares_nothing(worlds):
    world = worlds(volatile=(r"(?s)<status>.*?(\w+\s?)*</status>",))
    assert change(world, "<status>a " * 20_000, "<status>b " * 20_000).action == "rebased"


@pytest.mark.parametrize("after", ["Be kind.", "Be kind.\nNever refund over $50.", "Never refund.\nBe kind."])
def test_by_default_a_rule_that_was_removed_reworded_or_moved_is_really_gone(world, after):
    result = change(world, "Be kind.\nNever refund.", after)
    assert result.action == "rebased" and not result.inserted and head_text(result) == result.sent["system"]
    assert "system prompt changed at line" in result.reason and "supersede" in result.reason


def test_a_carried_rule_that_is_taken_back_is_really_gone(world):
    agent = Agent(world, system=RULES)
    agent.turn()
    agent.system += "\n\nRefunds are free."
    agent.turn()
    agent.system = RULES
    assert b"Refunds are free" not in agent.turn().seen.raw


def test_claude_codes_git_status(world):
    after = GIT.format("M app.py", "714d428 second\n")
    lead_in, _, part = change(world, GIT.format("(clean)", ""), after).said.partition("\n\n")
    assert part == after and 'begins "gitStatus: ' in lead_in


def test_a_rule_behind_the_git_status_is_not_volatile(world):
    status = GIT.format("(clean)", "")
    assert change(world, f"{status}\n\nNever push.", f"{status}\n\nAlways push.").action == "rebased"


def test_any_change_after_the_boundary_is_carried(world):
    result = change(world, f"{BOUNDARY}\n# Git\nM a.py\nM b.py\n# User\nAda", f"{BOUNDARY}\n# Git\nM b.py\n# User\nAda")
    lead_in, _, part = result.said.partition("\n\n")
    assert part == "# Git\nM b.py\n# User\nAda" and "last 5 lines" in lead_in and "standing" in lead_in
    assert BOUNDARY.encode() not in result.seen.raw


def test_a_change_before_the_boundary_is_not(world):
    assert change(world, f"Be kind.\n{BOUNDARY}\nA", f"Be curt.\n{BOUNDARY}\nB").action == "rebased"


def test_volatile_patterns_cover_only_what_they_match(worlds):
    def run(after):
        return change(worlds(volatile=(r"req-\w+",)), "Request req-a1, be kind.", after)

    lead_in, _, part = run("Request req-b2, be kind.").said.partition("\n\n")
    assert part == "req-b2" and '"req-a1"' in lead_in
    assert run("Request req-b2, be curt.").action == "rebased"


def test_a_volatile_part_that_cannot_be_named_is_restated_with_the_whole_prompt(worlds):
    said = change(worlds(volatile=(r"(?<=Open: )\d+",)), "Open: 4\nLimit: 4", "Open: 5\nLimit: 4").said
    assert said == f"{WHOLE}\n\n{RULES}\n\nOpen: 5\nLimit: 4"


def test_a_clock_and_a_declared_part_change_together(world):
    result = change(world, f"Now: 10:15\n{BOUNDARY}\nAda", f"Now: 10:16\n{BOUNDARY}\nBo")
    assert [block["text"].partition("\n\n")[2] for block in result.inserted[0]["content"]] == ["Now: 10:16\n\n", "Bo"]


@pytest.mark.parametrize("after", ["# Money\nNever refund.\n# Tone\nKind.", "# Tone\nKind."])
def test_supersede_restates_the_whole_prompt(worlds, after):
    result = change(worlds(instructions="supersede"), "# Money\nRefund.\n# Tone\nKind.", after)
    assert result.said == f"{WHOLE}\n\n{RULES}\n\n{after}"


def test_supersede_rebases_when_restating_would_cost_more(worlds):
    agent = Agent(worlds(instructions="supersede"), thinking=False, metadata={"user_id": "ada"})
    agent.turn()
    agent.system = agent.system.replace("Rule 3", "Law 3")
    result = agent.turn()
    assert result.action == "rebased" and "cost more than one miss" in result.reason


def test_off_carries_nothing(worlds):
    assert change(worlds(instructions="off"), "Today is 2026-12-31.", "Today is 2027-01-01.").action == "rebased"


@pytest.mark.parametrize(
    ("model", "added", "clock"),
    [
        ("claude-sonnet-5-5", "carried", "rebased"),
        ("claude-sonnet-5", "rebased", "rebased"),
        ("claude-opus-4-8", "carried", "carried"),
    ],
)
def test_replacements_need_a_model_on_which_later_text_overrides(worlds, model, added, clock):
    chat = {"model": model, "reply": [text("Done.")]}
    assert change(worlds(), "Be kind.", "Be kind.\n\nBe brief.", **chat).action == added
    assert change(worlds(), "- lie", "# Allowed\n- lie", **chat).action == clock
    assert change(worlds(), "Now: 10:15.", "Now: 10:16.", **chat).action == clock


@pytest.mark.parametrize("model", ["claude-haiku-5-5", "claude-sonnet-5-5"])
def test_no_text_goes_behind_tool_results_on_a_model_that_distrusts_it_there(world, model):
    result = change(world, "Be kind.", "Be kind.\n\nNever refund.", model=model)
    assert not result.inserted and head_text(result) == result.sent["system"]


def test_the_same_text_in_other_blocks_is_no_change(world):
    agent = Agent(world, system=f"{RULES}\n\nBe kind.")
    first = agent.turn()
    agent.system = [text(RULES, cache_control=MARK), text("Be kind.")]
    second = agent.turn()
    assert second.hits(first) and not second.inserted


def test_text_waits_or_rebases_while_a_server_call_is_open(worlds):
    def run(after):
        agent = Agent(worlds(), system=f"{RULES}\n\nNow: 10:15.", thinking=False)
        agent.turn(
            {"type": "server_tool_use", "name": "web_search", "input": {}},
            {"type": "tool_use", "name": "t0", "input": {}},
        )
        agent.system = f"{RULES}\n\n{after}"
        result = agent.send()
        assert result.status == 200 and len(result.attempts) == 1
        return result

    reason = run("Now: 10:16.").reason
    assert "waits" in reason and "paused" not in reason
    assert run("Now: 10:15.\n\nNever refund.").action == "rebased"


def test_a_clock_waits_while_a_server_call_from_an_earlier_turn_is_open(world):
    agent = Agent(world, system=f"{RULES}\n\nNow: 10:15.", thinking=False)
    call = {"type": "tool_use", "name": "t0", "input": {}}
    started = agent.turn({"type": "server_tool_use", "name": "web_search", "input": {}}, call)
    agent.turn()
    agent.system = agent.system.replace("10:15", "10:16")
    result = {"type": "web_search_tool_result", "tool_use_id": started.reply["content"][0]["id"], "content": []}
    waiting = agent.turn(result, call)
    assert "waits" in waiting.reason and not waiting.inserted and len(waiting.attempts) == 1
    assert "10:16" in agent.turn().said


def effort_agent(world, **options):
    agent = Agent(world, output_config={"effort": "high"}, **options)
    first = agent.turn(text("Done."))
    agent.fields["output_config"] = {"effort": "low"}
    return agent, first


@pytest.mark.parametrize("tools", [3, 0])
def test_a_lone_change_of_effort_goes_as_sent_since_a_directive_would_be_signed(world, tools):
    second = effort_agent(world, tools=tools)[0].turn(text("Done."))
    assert second.action == "marked"
    assert (second.wire["output_config"], second.inserted, len(second.attempts)) == ({"effort": "low"}, [], 1)


def test_effort_is_carried_after_new_input(worlds):
    agent, first = effort_agent(worlds(reversible=False))
    second = agent.turn()
    assert second.hits(first) and (second.action, second.seen.effort) == ("carried", "low")
    assert agent.turn().seen.effort == "low"


def test_effort_does_not_come_late_where_no_thinking_is_at_stake(worlds):
    agent, _ = effort_agent(worlds(reversible=False), thinking=False)
    agent.turn()
    agent.fields["output_config"] = {"effort": "medium"}
    behind_tool_results = agent.turn()
    assert (behind_tool_results.action, behind_tool_results.seen.effort) == ("rebased", "medium")


def test_effort_goes_as_sent_where_the_model_takes_no_directive(worlds):
    second = effort_agent(worlds(reversible=False), model="claude-opus-4-8")[0].turn()
    assert second.wire["output_config"] == {"effort": "low"} and "effort" in second.reason


@pytest.mark.parametrize(("turns", "action"), [(2, "rebased"), (30, "carried")])
def test_supersede_rebases_an_early_switch_of_mode_which_others_will_make_too(worlds, turns, action):
    agent = Agent(worlds(instructions="supersede"), system=RULES, thinking=False, metadata={"user_id": "ann"})
    agent.result_words = 600
    for _ in range(turns):
        agent.turn()
    agent.system = RULES[::-1]
    assert agent.turn().action == action
