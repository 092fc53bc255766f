"""The five promises over generated conversations, and proof that the checks can fail."""

import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keepwarm.api import history
from keepwarm.planner import changes, forms, lineage, markers
from keepwarm.planner.carry_tools import ToolChanges
from tests.support import promises
from tests.support.scenarios import FLOW_STEPS, MARKERS, PROFILES, STEPS, Scenario
from tests.support.world import World

FRONT_ENDS = pytest.mark.parametrize("via", ["gateway", "middleware"])


def scenarios(steps=STEPS):
    step = st.tuples(st.sampled_from(steps), st.integers(0, 20))
    choices = st.sampled_from(PROFILES), st.sampled_from(MARKERS), st.booleans(), st.booleans()
    return st.builds(Scenario, *choices, st.lists(step, min_size=4, max_size=12))


def check(promise, scenario, via="engine"):
    platform = (scenario[0] if isinstance(scenario, list) else scenario).profile[0]
    with tempfile.TemporaryDirectory() as folder, World(Path(folder), via, platform) as world:
        promise(world, scenario)


@FRONT_ENDS
@pytest.mark.parametrize("promise", [promises.faithful, promises.append_only, promises.never_worse, promises.accounted])
@settings(max_examples=30)
@given(scenario=scenarios())
def test_promise(promise, via, scenario):
    check(promise, scenario, via)


@FRONT_ENDS
@settings(max_examples=20)
@given(scenario=scenarios(FLOW_STEPS))
def test_no_change_costs_at_most_the_placeholder_or_one_write(via, scenario):
    check(promises.costs_no_more, scenario, via)


@FRONT_ENDS
@settings(max_examples=15)
@given(first=scenarios(), others=st.lists(scenarios([*STEPS, *["short chat"] * 10]), min_size=2, max_size=2))
def test_private(via, first, others):
    same_setting = [Scenario(first.profile, first.markers, first.thinking, first.boundary, s.steps) for s in others]
    check(promises.private, [first, *same_setting], via)


@pytest.mark.parametrize("promise", [promises.faithful, promises.append_only])
@settings(max_examples=30)
@given(scenario=scenarios())
def test_promise_holds_where_the_opening_is_not_split_again(promise, scenario):
    with mock.patch.multiple(history, KEY_BYTES=32, _UNSETTLED=1, _GROWS_BY=1):
        check(promise, scenario)


def _scenario(*steps, thinking=True):
    return Scenario(PROFILES[0], "top", thinking, False, [(step, 1) for step in steps])


def _never_removes(inputs, state, declaration, wanted, can_speak, carry=forms.carry_tools):
    said = carry(inputs, state, declaration, wanted, can_speak=can_speak)
    return ToolChanges([block for block in said.blocks if block["type"] != "tool_removal"], said.names, said.appended)


def _trusts_the_first_message(search, position):
    first = search.index.with_clue(search.owner.weak(search.request.prefix(1)))
    return lineage.Match(min(first, key=lambda candidate: candidate.id), position, True, True, False, 0)


def _five_markers(inputs, state, theirs, extends):
    return markers.Marking(theirs + [markers.Marker(0, n, 0, "own", b'{"type":"ephemeral"}') for n in range(4)])


BREAKS = {
    "removals are not said": (promises.faithful, _scenario("remove"), forms, "carry_tools", _never_removes),
    "insertions are forgotten": (
        promises.append_only,
        _scenario("add", "nothing", thinking=False),
        forms,
        "surviving",
        lambda request, parent: (),
    ),
    "a fifth marker is added": (promises.never_worse, _scenario("nothing"), markers, "place", _five_markers),
    "markers are dropped": (
        promises.costs_no_more,
        _scenario("nothing", "nothing"),
        markers,
        "place",
        lambda *_, **__: markers.Marking([]),
    ),
    "a first message is proof": (
        promises.private,
        [_scenario("nothing", thinking=False)] * 3,
        lineage._Search,
        "by_strong_clue",
        lambda search, mark, position: _trusts_the_first_message(search, position),
    ),
    "changes are not recorded": (promises.accounted, _scenario("add"), changes, "since", lambda *_: []),
}


@pytest.mark.parametrize("name", BREAKS)
def test_a_broken_reconciler_breaks_its_promise(name, monkeypatch):
    promise, scenario, owner, attribute, broken = BREAKS[name]
    check(promise, scenario)
    monkeypatch.setattr(owner, attribute, broken)
    with pytest.raises(AssertionError):
        check(promise, scenario)
