"""Each switch of the emulator's that breaks an assumption: the doctor finds it, and its settings mend the harm.

Each check below is one thing that keepwarm promises. It must hold on a sound upstream, fail under the switch with
default settings, and hold again under the switch with the settings that the doctor printed.
"""

import json
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from keepwarm.analysis.doctor.findings import ASSUMPTIONS
from keepwarm.analysis.doctor.upstream import TrialSender
from keepwarm.api.system import BOUNDARY
from keepwarm.emulator import Emulator, Rules
from keepwarm.settings import load_profiles
from tests.analysis.doctor.support import KNOWN, report, with_result
from tests.emulator.talk import BY_REFERENCE, CLEAR_AT, EFFORT, INLINE
from tests.support import fleets, promises
from tests.support.fixtures import worlds  # noqa: F401
from tests.support.thoughts import thoughts_read
from tests.support.world import OPUS, Agent, World, prose, text, tool

# ruff: noqa: F811

RULES = "\n".join(f"Rule {n}: {prose(n, 60)}." for n in range(30))
CALL = {"type": "tool_use", "name": "t0", "input": {}}


def add_a_tool(agent):
    agent.tools.append(tool("new"))


def add_a_line(agent):
    agent.system += "\nBe polite."


def lower_the_effort(agent):
    agent.fields["output_config"] = {"effort": "low"}


def changed(new, change, *, thinking, **fields):
    """The results before and after a change, with a long history between them."""
    agent = Agent(new(reversible=change is not lower_the_effort), system=RULES, thinking=thinking, **fields)
    agent.turn(text("Hello."), say=prose(0, 6000))
    before = agent.turn(text("Go on."))
    change(agent)
    return before, agent.send()


def changing(*changes):
    def what_is_carried_keeps_the_cache_and_the_thinking(new):
        for change in changes:
            for thinking in (False, True):
                before, after = changed(new, change, thinking=thinking, output_config={"effort": "high"})
                assert len(before.attempts) == len(after.attempts) == 1
                assert not after.inserted or (after.hits(before) and thoughts_read(after) == 2 * thinking)

    return what_is_carried_keeps_the_cache_and_the_thinking


def the_model_is_offered_the_clients_tools(new):
    _, after = changed(new, add_a_tool, thinking=False)
    assert "new" in after.seen.offered


def no_request_is_sent_twice(new):
    agent = Agent(new(), system=f"{RULES}\n{BOUNDARY}\nThe user is Ann.", markers="", output_config={"effort": "high"})
    assert [len(agent.turn().attempts) for _ in range(3)] == [1] * 3


def an_unmarked_agent_pays_no_more_than_direct(new):
    both = new(), new(via="direct")
    for world in both:
        agent = Agent(world, markers="")
        for _ in range(4):
            agent.turn()
    assert both[0].cost() <= 1.02 * both[1].cost()


def unchanged_agents_can_go_direct(new):
    world = new()
    direct = new(via="direct", emulator=world.emulator)
    for order in ("abc", "cba", "bac"):
        agent = Agent(world, [*map(tool, ["t0", *order])], f"{RULES}\nThe user is {order}.")
        agent.turn()
        agent.world = direct
        assert agent.send().status == 200


def unscripted(agent):
    agent.world.emulator.responder = None
    return agent.world.post(agent.request(), headers=agent.headers).reply["content"]


def after(reply):
    def the_model_follows_the_prompt_in_force(new):
        prompt = f"{RULES}\n{BOUNDARY}\nSign every reply with the word %s."
        agent = Agent(new(), system=prompt % "old", thinking=False, metadata={"user_id": "ann"})
        agent.messages[0]["content"] = prose(0, 6000)
        agent.turn(reply)
        agent.system = prompt % "new"
        assert unscripted(agent)[-1]["text"].endswith(" new")

    return the_model_follows_the_prompt_in_force


def the_model_still_thinks(new):
    agent = Agent(new(), system=RULES, thinking=False)
    agent.fields["thinking"] = {"type": "adaptive"}
    agent.turn(text("Hello."), say=prose(0, 6000))
    agent.turn(text("Go on."))
    add_a_line(agent)
    assert unscripted(agent)[0]["type"] == "thinking"


def the_model_reads_the_clients_text(new):
    world = new()
    for number in range(14):
        agent = Agent(world, 0, f"{RULES}\nThe user is {number}.", markers="", thinking=False)
        assert agent.send(text("Hello.")).seen.system_text == agent.system


def the_cache_is_kept_across_parallel_calls(new):
    agent = Agent(new(), markers="last")
    agent.turn()
    before = agent.turn(*[CALL] * 15)
    assert agent.send().hits(before)


def an_hour_is_asked_for_only_if_it_lasts(new):
    agent, earlier = Agent(new(), thinking=False), None
    for _ in range(14):
        result = agent.turn(text("Hello."))
        assert earlier is None or b'"1h"' not in earlier.seen.raw or result.usage.read
        agent.world.advance(900)
        earlier = result


def a_request_waits_only_if_it_then_reads(new):
    world, meeting = new(via="gateway"), threading.Barrier(2, timeout=0.5)
    body = json.dumps(Agent(world, markers="system").request() | {"stream": True}).encode()

    def meet(_):
        with suppress(threading.BrokenBarrierError):
            meeting.wait()

    world.emulator.responder = meet
    with ThreadPoolExecutor(2) as pool:
        [*pool.map(lambda _: world.send("/v1/messages", {"x-api-key": "k"}, body), range(2))]
    one_waited = meeting.broken
    assert not one_waited or any(entry.usage.read for entry in world.emulator.requests)


TOOL_ROUTES = {"inline_tools", "tools_by_reference"}
TEXT_ROUTES = {"system_text", "turn_scoped_text"}
# The switch, its value, the assumptions that then fail, and a promise that it breaks.
SWITCHES = [
    ("caching_disabled", True, {"markers"}, no_request_is_sent_twice),
    ("keeps_entries", False, {"markers"}, an_unmarked_agent_pays_no_more_than_direct),
    ("rejected_betas", (INLINE,), {"inline_tools"}, no_request_is_sent_twice),
    ("rejected_betas", (INLINE, BY_REFERENCE), TOOL_ROUTES, no_request_is_sent_twice),
    ("rejected_betas", (CLEAR_AT,), {"turn_scoped_text"}, no_request_is_sent_twice),
    ("rejected_betas", (EFFORT,), {"effort"}, no_request_is_sent_twice),
    ("not_inline", ("custom",), {"inline_tools"}, changing(add_a_tool)),
    ("ignores_system_messages", True, TOOL_ROUTES | TEXT_ROUTES, the_model_is_offered_the_clients_tools),
    ("tool_changes_keep_cache", False, TOOL_ROUTES, changing(add_a_tool)),
    ("system_messages_keep_cache", False, TEXT_ROUTES | {"effort"}, changing(add_a_line, lower_the_effort)),
    ("collapses_tool_runs", False, {"tool_runs"}, the_cache_is_kept_across_parallel_calls),
    ("preamble_binds_thinking", True, {"thinking_and_placeholder"}, unchanged_agents_can_go_direct),
    ("tool_order_binds_thinking", True, {"thinking_and_tool_order"}, unchanged_agents_can_go_direct),
    ("tool_changes_keep_thinking", False, {"thinking_and_tool_changes"}, changing(add_a_tool)),
    (
        "system_messages_keep_thinking",
        False,
        {"thinking_and_text", "thinking_and_effort"},
        changing(add_a_line, lower_the_effort),
    ),
    ("text_after_a_question_stops_thinking", True, {"thinking_after_text"}, the_model_still_thinks),
    ("later_system_overrides", False, {"later_text_overrides"}, after(text("Hello."))),
    ("heeds_text_after_tool_results", False, {"text_after_results"}, after(CALL)),
    ("text_block_separator", "\n", {"split_text"}, the_model_reads_the_clients_text),
    ("honours_1h", False, {"one_hour"}, an_hour_is_asked_for_only_if_it_lasts),
    ("keeps_1h", False, {"one_hour"}, an_hour_is_asked_for_only_if_it_lasts),
    ("first_token_seconds", 0.7, {"fan_out"}, a_request_waits_only_if_it_then_reads),
]
# keepwarm is written to be right on either side of these.
HARMLESS = {
    "deferred_preamble": False,
    "tool_change_preamble": False,
    "conditional_prefix_check": False,
    "accepts_foreign_signatures": True,
    "search_reoffers_removed": True,
    "lists_iterations": True,
    "latency_seconds": 0.001,
    "keys_are_organizations": True,
    "aws_secrets": {},
}


def examined(monkeypatch, emulator, *arguments):
    monkeypatch.setattr(TrialSender, "wait", lambda _, seconds: emulator.advance(seconds))
    return report(emulator, *KNOWN, "--wait", *arguments)


def maker(worlds, rules, settings):
    return lambda **options: worlds(**{"emulator": Emulator(**rules)} | settings | options)


def test_every_switch_is_accounted_for():
    assert {name for name, *_ in SWITCHES} | HARMLESS.keys() == set(Rules.__struct_fields__)
    page = (Path(__file__).parents[3] / "docs" / "emulator.md").read_text(encoding="utf-8")
    assert [name for name in Rules.__struct_fields__ if f"`{name}=" not in page] == []


@pytest.mark.parametrize("rules", [{}, HARMLESS], ids=["defaults", "harmless switches"])
def test_on_a_sound_upstream_every_assumption_holds(monkeypatch, rules):
    data = examined(monkeypatch, Emulator(**rules))
    assert with_result(data, "holds") == ASSUMPTIONS.keys() - {"invented_results", "tagged_text"}
    assert data["overrides"] == ""


@pytest.mark.parametrize(("switch", "value", "failing", "promise"), SWITCHES, ids=[each[0] for each in SWITCHES])
def test_the_doctor_finds_it_and_its_settings_mend_it(monkeypatch, worlds, switch, value, failing, promise):
    rules = {switch: value}
    data = examined(monkeypatch, Emulator(**rules))
    assert with_result(data, "fails") == failing
    settings = tomllib.loads(data["overrides"])

    promise(maker(worlds, {}, {}))
    with pytest.raises(AssertionError):
        promise(maker(worlds, rules, {}))
    promise(maker(worlds, rules, settings))

    printed = [each["setting"] for each in data["assumptions"] if each["result"] == "fails"]
    assert {line for each in printed for line in each.split("\n")} == set(data["overrides"].split("\n"))
    if switch != "first_token_seconds":  # A fleet sends one request at a time, and streams none.
        check_a_fleet(monkeypatch, rules, settings, seed=len(switch))


def check_a_fleet(monkeypatch, rules, settings, seed):
    """The fleets' check of promise 2 knows what each model can carry, so it would call every new rebase needless."""

    def world(folder, via, platform, **own):
        return World(folder, via, platform, Emulator(**rules), **own | settings)

    monkeypatch.setattr(fleets, "World", world)
    markers = "" if rules.get("caching_disabled") else "top"
    fleet = replace(fleets.generate(seed, "anything"), platform="anthropic", model=OPUS, thinking=True, markers=markers)
    fleet = replace(fleet, events=tuple(event for event in fleet.events if event[1] != "switch model"))
    with fleets.played(fleet) as run:
        for promise in (promises.faithful, promises.never_worse, promises.private, promises.accounted):
            promise(run)


def test_a_model_that_checks_thinking_unknown_to_its_profile_is_found(monkeypatch, worlds):
    model, profiles = "claude-opus-5", load_profiles({"claude-opus-5": {"prefix_check": "enforced"}})
    data = examined(monkeypatch, Emulator(profiles=profiles), "--model", model)
    assert with_result(data, "fails") == {"thinking_check"}

    def statuses(settings):
        new = partial(worlds, emulator=Emulator(profiles=profiles))
        world, direct = new(**settings), new(via="direct")
        for number in range(14):
            agent = Agent(world, system=f"{RULES}\nThe user is {number}.", model=model)
            agent.turn()
            agent.world = direct
            yield agent.send().status

    assert 400 in statuses({})
    assert set(statuses(tomllib.loads(data["overrides"]))) == {200}


def test_reordering_counts_as_altering_where_the_order_is_signed(worlds):
    models = {OPUS: {"signs_tool_order": True}}
    agent = Agent(worlds(emulator=Emulator(tool_order_binds_thinking=True), models=models))
    agent.turn()
    agent.tools.reverse()
    assert thoughts_read(agent.turn()) == 1
    assert [row.altered for row in agent.world.ledger.rows()] == [False, True]


@pytest.mark.parametrize(
    ("rules", "model", "unclear"),
    [
        ({"conditional_prefix_check": False}, "claude-opus-5-5", "thinking_and_tool_order"),
        ({}, "claude-opus-5", "thinking_and_placeholder"),
        ({"keeps_entries": False}, OPUS, "fan_out"),
        ({"caching_disabled": True}, OPUS, "one_hour"),
    ],
)
def test_where_a_control_fails_nothing_is_claimed(monkeypatch, rules, model, unclear):
    assert unclear in with_result(examined(monkeypatch, Emulator(**rules), "--model", model), "unclear")


def test_an_hour_is_not_claimed_if_five_minutes_lasted_as_long(monkeypatch):
    monkeypatch.setattr(TrialSender, "wait", lambda *_: None)
    assert with_result(report(Emulator(), *KNOWN, "--wait"), "unclear") == {"one_hour"}
