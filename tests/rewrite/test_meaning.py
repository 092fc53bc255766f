"""A carried change must mean what the client's own request does."""

import json
from datetime import UTC, datetime

import pytest

from keepwarm.rewrite.clocks import Times, ticks
from tests.support.scenarios import BOUNDARY
from tests.support.world import Agent, prose, text, tool

NAMED = {"metadata": {"user_id": "ada"}}
CLEARING = "mid-conversation-system-clear-at-2026-08-21"


def changed(agent, old, new, *reply):
    """The request after the one that this reply answers. As clients do, it drops thinking that is refused."""
    agent.turn(*reply)
    agent.system = agent.system.replace(old, new)
    if (result := agent.send()).status == 400:
        agent.drop_thinking()
        result = agent.send()
    assert result.status == 200
    return result


def agent_with(world, ending, **options):
    return Agent(world, system=f"{prose(0, 900)}\n{ending}", **NAMED, **options)


@pytest.mark.parametrize(
    ("ending", "old", "new", "action"),
    [
        ("Refunds are allowed.\nBe kind.", "Be kind.", "Be kind.\nBe brief.", "rebased"),
        (f"{BOUNDARY}\nRefunds are allowed.\nOpen: 1", "Open: 1", "Open: 2", "rebased"),
        ("Refunds are allowed. Now: 10:15", "10:15", "10:16", "rebased"),
        ("Refunds are allowed.\nNow: 10:15", "10:15", "10:16", "carried"),
    ],
    ids=["a line", "a declared part", "a clock beside a rule", "a clock alone"],
)
def test_the_clients_own_system_message_keeps_the_last_word(world, ending, old, new, action):
    agent = agent_with(world, ending)
    agent.messages.append({"role": "system", "content": "No refunds."})
    result = changed(agent, old, new)
    wire = json.dumps([result.wire["system"], result.wire["messages"]])
    assert result.action == action and wire.rindex("No refunds.") > wire.rindex("Refunds are allowed.")


def test_a_system_message_whose_turn_is_over_stops_nothing(world):
    agent = agent_with(world, "Be kind.")
    agent.betas = [CLEARING]
    agent.messages.append({"role": "system", "content": "No refunds.", "clear_at": "next_user_message"})
    assert changed(agent, "Be kind.", "Be kind.\nBe brief.").action == "carried"


@pytest.mark.parametrize(
    "system",
    [
        f"limit is 50\n{BOUNDARY}\n2 orders are open",
        f"limit is 50\r\n{BOUNDARY}\r\n2 orders are open",
        [text("limit is 50"), text(BOUNDARY), text("2 orders are open")],
        [text(f"limit is 50\n{BOUNDARY}"), text("2 orders are open")],
        [text(f"Hello.\n{BOUNDARY}\nlimit is 50\n"), text("2 orders are open")],
    ],
)
def test_the_lines_around_the_boundary_stay_apart(world, system):
    read = Agent(world, system=system).turn().seen.system_text
    assert read.splitlines()[-2:] == ["limit is 50", "2 orders are open"]


@pytest.mark.parametrize("settings", [{"defer": ("t1",)}, {"workarounds": True}])
def test_a_preface_ends_its_line(worlds, settings):
    read = Agent(worlds(**settings), system="2 orders are open", model="claude-sonnet-5").turn().seen.system_text
    assert len(read.splitlines()) > 1 and read.splitlines()[-1] == "2 orders are open"


def test_each_statement_begins_a_line_and_names_its_source(world):
    agent = agent_with(world, f"Now: 10:15\n{BOUNDARY}\nOpen: 1")
    result = changed(agent, f"10:15\n{BOUNDARY}\nOpen: 1", f"10:16\n{BOUNDARY}\nOpen: 2")
    said = [block["text"] for block in result.inserted[0]["content"]]
    assert "Now: 10:16" in "".join(said).splitlines()
    assert [words.startswith("The application sent this") for words in said] == [True, True]


@pytest.mark.parametrize(("old", "new"), [("7pm", "8pm"), ("19:55", "20:05"), ("Friday 7pm", "Friday 8pm")])
@pytest.mark.parametrize("date", ["", "2027-03-05 "])
def test_a_bare_time_needs_a_label(old, new, date):
    before = datetime(2027, 3, 5, 19, 55, tzinfo=UTC).timestamp()
    times = Times(before, before + 600)
    is_exact = bool(date) and ":" in old
    assert bool(ticks(f"Booked for {date}{old}", f"Booked for {date}{new}", times)) == is_exact
    assert ticks(f"Now: {date}{old}", f"Now: {date}{new}", times)


@pytest.mark.parametrize(("old", "new"), [("Friday", "Saturday"), ("5 March", "6 March"), ("2027-03-05", "2027-03-06")])
def test_a_day_needs_a_word_for_the_present_since_it_is_midnight_somewhere(old, new):
    before = datetime(2027, 3, 5, 19, 55, tzinfo=UTC).timestamp()
    times = Times(before, before + 600)
    for words in ("Booked for ", "Delivery date: ", "Be brief now. Check-out is "):
        assert ticks(words + old, words + new, times) is None
    for words in ("", "Be brief.\nDate: ", "<date>", "Remember that today is ", "It's ", "The date is "):
        assert ticks(words + old, words + new, times)


@pytest.mark.parametrize("carried_earlier", [False, True])
@pytest.mark.parametrize(("pauses", "action"), [(False, "rebased"), (True, "carried")])
def test_a_rule_is_in_the_head_of_a_request_that_the_server_will_summarise(world, carried_earlier, pauses, action):
    agent = agent_with(world, "Be kind.")
    edit = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 50_000}}
    agent.betas = ["compact-2026-01-12"]
    agent.fields["context_management"] = {"edits": [edit | {"pause_after_compaction": pauses}]}
    if carried_earlier:
        agent.turn()
        agent.system += "\nNever refund."
    agent.result_words = 40_000
    result = changed(agent, "Be kind.", "Be kind." if carried_earlier else "Be kind.\nNever refund.")
    assert ("Never refund." in result.seen.system_text) == (action == "rebased") == (not result.inserted)


@pytest.mark.parametrize(
    ("old", "new", "reply", "action"),
    [
        ("Be kind.", "Be kind.\nBe brief.", [text("Done.")], "rebased"),
        ("Be kind.", "Be kind.\nBe brief.", [], "carried"),
        ("10:15", "10:16", [text("Done.")], "carried"),
        ("Open: 1", "Open: 2", [text("Done.")], "carried"),
    ],
    ids=["after a question", "after tool results", "a clock", "a declared part"],
)
def test_no_undeclared_text_follows_a_question_where_that_stops_the_thinking(world, old, new, reply, action):
    agent = agent_with(world, f"Be kind.\nNow: 10:15\n{BOUNDARY}\nOpen: 1", model="claude-sonnet-5-6")
    assert changed(agent, old, new, *reply).action == action


def test_a_type_that_cannot_be_deferred_is_not(world):
    agent, wait = Agent(world, thinking=False), {"type": "wait_20261101", "name": "wait"}
    agent.turn()
    agent.tools.append(wait)
    result = agent.turn()
    assert "defer_loading" not in next(each for each in result.wire["tools"] if each["name"] == "wait")
    assert len(result.attempts) == 1


def thoughts(result):
    return json.dumps(result.wire["messages"]).count('"type": "thinking"')


@pytest.mark.parametrize("model", ["claude-opus-5-6", "claude-mythos-5-2"])
@pytest.mark.parametrize("in_a_tool_loop", [False, True])
def test_effort_that_is_changed_and_changed_back_loses_no_thought(worlds, model, in_a_tool_loop):
    agent = Agent(worlds(reversible=False), model=model)
    agent.turn(text("One."))
    usual = agent.turn(text("Two.")).seen.effort
    agent.fields["output_config"] = {"effort": "max"}
    assert agent.turn(*[] if in_a_tool_loop else [text("Three.")]).seen.effort == "max"
    del agent.fields["output_config"]
    back = agent.turn(text("Four."))
    assert (thoughts(back), len(back.attempts)) == (3, 1)
    assert back.seen.effort == usual or (in_a_tool_loop and "effort waits" in back.reason)
    after = agent.turn()
    assert (thoughts(after), after.seen.effort) == (4, usual)


def test_by_default_the_effort_never_waits_even_where_a_change_was_carried(world):
    agent = Agent(world)
    usual = agent.turn(text("One.")).seen.effort
    agent.tools.append(tool("late"))
    agent.turn(text("Two."))
    agent.fields["output_config"] = {"effort": "max"}
    assert agent.turn().seen.effort == "max"
    del agent.fields["output_config"]
    back = agent.turn()
    assert (thoughts(back), back.seen.effort) == (3, usual)


@pytest.mark.parametrize("history", ["exact", "patient"])
@pytest.mark.parametrize("thinking", [False, True])
def test_parallel_results_go_in_their_first_order(worlds, history, thinking):
    world = worlds(history=history)
    agent = Agent(world, [tool("t0")], thinking=thinking)
    calls = [{"type": "tool_use", "name": "t0", "input": {"y": number}} for number in range(3)]
    agent.turn(*calls)
    agent.messages[-1]["content"].reverse()
    first_order = [*agent.messages[-1]["content"]]
    before = agent.turn(text("Done."))
    for reply in ([text("Sure.")], calls, []):
        agent.messages[2]["content"].append(agent.messages[2]["content"].pop(0))
        world.restart()
        after = agent.turn(*reply)
        assert after.hits(before) and len(after.attempts) == 1 and after.wire["messages"][2]["content"] == first_order
        before = after
