import pytest

from keepwarm.core.reconciler.clocks import without_clocks
from keepwarm.core.reconciler.restating import ADDED, UPDATED, WITHDRAWN
from tests.support.scenarios import BOUNDARY
from tests.support.world import MARK, Agent, prose, text

RULES = "\n\n".join(f"Rule {n}: {prose(n, 150)}." for n in range(8))
GIT = (
    "gitStatus: This is the git status at the start of the conversation.\nCurrent branch: main\n\n"
    "Main branch (you will usually use this for PRs): main\n\nStatus:\n{}\n\nRecent commits:\n{}f75954e first"
)


def change(world, before, after, **options):
    agent = Agent(world, system=f"{RULES}\n\n{before}", thinking=False, **options)
    first = agent.turn()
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
@pytest.mark.parametrize("line", ["Current time: {}", "The time is {}. Be brief.", "<time>{}</time>", "time={}"])
def test_the_usual_spellings_of_a_clock(line, before, after):
    assert without_clocks(line.format(before)) == without_clocks(line.format(after))


@pytest.mark.parametrize(
    ("before", "after"),
    [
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
    assert result.said == f"{UPDATED}\n\n# Context\nToday is 2027-01-01."


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        ("# Never\n- swear\n- lie", "# Never\n- swear\n- lie\n- delete files", "# Never\n- delete files"),
        ("Never do these:\n\n- swear", "Never do these:\n\n- swear\n- lie", "Never do these:\n- lie"),
        ("- Forbidden\n  - swear\n- Allowed", "- Forbidden\n  - swear\n  - lie\n- Allowed", "- Forbidden\n  - lie"),
        ("<memory>\n- a\n</memory>", "<memory>\n- a\n- b\n</memory>", "<memory>\n- b\n</memory>"),
        ("# Admins\n\n## May\n\nRead.", "# Admins\n\n## May\n\nRead.\n\nWrite.", "# Admins\n\n## May\n\nWrite."),
        ("Refund freely.", "Refund freely.\nExcept on sale items.", "Refund freely.\nExcept on sale items."),
        ("Be kind.", "Be kind. Be brief.", "Be kind. Be brief."),
        ("Be kind.", "Be kind.\n\n# Memory\n- likes tea", "# Memory\n- likes tea"),
        ("1. Ask.\n2. Pay.", "1. Ask.\n2. Check.\n3. Pay.", "1. Ask.\n2. Check.\n3. Pay."),
    ],
)
def test_added_text_is_restated_with_what_gives_it_its_meaning(world, before, after, said):
    assert change(world, before, after).said == f"{ADDED}\n\n{said}"


def test_a_growing_memory_costs_only_its_new_lines(world):
    memory = "# Memory\n" + "\n".join(f"The user mentioned {prose(n, 10)}." for n in range(300))
    result = change(world, memory, f"{memory}\nThe user moved to Oslo.")
    assert len(result.said) < 300 and "# Memory" in result.said and "Oslo" in result.said


def test_a_prompt_on_one_line_is_not_restated_whole(world):
    line = RULES.replace("\n\n", " ") + " It is {}. " + RULES.replace("\n\n", " ").upper()
    result = change(world, line.format("10:15"), line.format("10:16"))
    assert "It is 10:16." in result.said and len(result.said) < 1500


@pytest.mark.parametrize("after", ["Be kind.", "Be kind.\nNever refund over $50.", "Never refund.\nBe kind."])
def test_by_default_a_rule_that_was_removed_reworded_or_moved_is_really_gone(world, after):
    result = change(world, "Be kind.\nNever refund.", after)
    assert result.action == "rebased" and not result.inserted and result.wire["system"] == result.sent["system"]
    assert "system line" in result.reason and "supersede" in result.reason


def test_a_carried_rule_that_is_taken_back_is_really_gone(world):
    agent = Agent(world, system=RULES)
    agent.turn()
    agent.system += "\n\nRefunds are free."
    agent.turn()
    agent.system = RULES
    assert b"Refunds are free" not in agent.turn().seen.raw


def test_claude_codes_git_status(world):
    after = GIT.format("M app.py", "714d428 second\n")
    assert change(world, GIT.format("(clean)", ""), after).said == f"{UPDATED}\n\n{after}"


def test_a_rule_behind_the_git_status_is_not_volatile(world):
    status = GIT.format("(clean)", "")
    assert change(world, f"{status}\n\nNever push.", f"{status}\n\nAlways push.").action == "rebased"


def test_any_change_after_the_boundary_is_carried(world):
    result = change(world, f"{BOUNDARY}\n# Git\nM a.py\nM b.py\n# User\nAda", f"{BOUNDARY}\n# Git\nM b.py\n# User\nAda")
    assert result.said == f"{UPDATED}\n\n# Git\nM b.py" and BOUNDARY.encode() not in result.seen.raw


def test_a_change_before_the_boundary_is_not(world):
    assert change(world, f"Be kind.\n{BOUNDARY}\nA", f"Be curt.\n{BOUNDARY}\nB").action == "rebased"


def test_volatile_patterns_cover_only_what_they_match(worlds):
    def run(after):
        return change(worlds(volatile=(r"req-\w+",)), "Request req-a1, be kind.", after)

    assert run("Request req-b2, be kind.").said == f"{UPDATED}\n\nRequest req-b2, be kind."
    assert run("Request req-b2, be curt.").action == "rebased"


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        (
            "# Money\nRefund.\nAsk first.",
            "# Money\nNever refund.\nAsk first.",
            f"{UPDATED}\n\n# Money\nNever refund.\nAsk first.",
        ),
        ("# Money\nRefund.\n# Tone\nKind.", "# Tone\nKind.", f"{WITHDRAWN}\n\n# Money\nRefund."),
        ("Refund freely.", "Never refund.", f"{WITHDRAWN}\n\nRefund freely.\n\n{UPDATED}\n\nNever refund."),
    ],
)
def test_supersede(worlds, before, after, said):
    assert change(worlds(instructions="supersede"), before, after).said == said


def test_supersede_rebases_when_most_of_the_prompt_is_new(worlds):
    assert change(worlds(instructions="supersede"), "Be kind.", RULES.upper() * 2).action == "rebased"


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
    assert change(worlds(), "Be kind.", "Be kind.\n\nBe brief.", model=model).action == added
    assert change(worlds(), "It is 10:15.", "It is 10:16.", model=model).action == clock


def test_the_same_text_in_other_blocks_is_no_change(world):
    agent = Agent(world, system=f"{RULES}\n\nBe kind.")
    first = agent.turn()
    agent.system = [text(RULES, cache_control=MARK), text("Be kind.")]
    second = agent.turn()
    assert second.hits(first) and not second.inserted


def test_text_waits_or_rebases_while_a_server_call_is_open(worlds):
    def run(after):
        agent = Agent(worlds(), system=f"{RULES}\n\nIt is 10:15.", thinking=False)
        agent.turn(
            {"type": "server_tool_use", "name": "web_search", "input": {}},
            {"type": "tool_use", "name": "t0", "input": {}},
        )
        agent.system = f"{RULES}\n\n{after}"
        result = agent.send()
        assert result.status == 200 and len(result.attempts) == 1
        return result

    assert "waits" in run("It is 10:16.").reason
    assert run("It is 10:15.\n\nNever refund.").action == "rebased"


def effort_agent(world, **options):
    agent = Agent(world, output_config={"effort": "high"}, **options)
    first = agent.turn(text("Done."))
    agent.fields["output_config"] = {"effort": "low"}
    return agent, first


def test_effort_is_carried_after_new_input(world):
    agent, first = effort_agent(world)
    second = agent.turn()
    assert second.hits(first) and (second.action, second.seen.effort) == ("carried", "low")
    assert agent.turn().seen.effort == "low"


def test_effort_never_comes_late(world):
    agent, _ = effort_agent(world)
    agent.turn()
    agent.fields["output_config"] = {"effort": "medium"}
    behind_tool_results = agent.turn()
    assert (behind_tool_results.action, behind_tool_results.seen.effort) == ("rebased", "medium")


def test_effort_goes_as_sent_where_the_model_takes_no_directive(world):
    second = effort_agent(world, model="claude-opus-4-8")[0].turn()
    assert second.wire["output_config"] == {"effort": "low"} and "effort" in second.reason
