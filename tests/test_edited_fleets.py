"""The five promises over clients that edit their histories, with and without patient history."""

import pytest

from keepwarm.engine import Call
from keepwarm.features.patient import patience
from tests.support import promises
from tests.support.fleets import EDITED, generate
from tests.test_promises import NAMED, check, written

CHECKS = [*promises.PROMISES, promises.saving_is_true]


@pytest.mark.parametrize("seed", range(14))
def test_a_generated_fleet_keeps_the_promises(seed):
    check(generate(seed, EDITED), {1: "gateway", 2: "middleware"}.get(seed % 7, "engine"), CHECKS)


def test_a_window_of_two_turns_with_a_reminder_keeps_the_promises():
    check(written("ask", "ask", "ask", users=NAMED, edits=(("window", 2), ("reminder",))), chosen=CHECKS)


SUMMARIES = written(*["nothing"] * 4, users=NAMED, edits=(("summarised", 1, 1),), patient=True)
FLUSH = written(*["ask"] * 4, "flush", users=NAMED, edits=(("window", 4),), patient=True)


@pytest.mark.parametrize(
    ("fleet", "owner", "name", "broken", "complaint"),
    [
        (SUMMARIES, patience, "is_trim", lambda *_: True, "no removal or shortening"),
        (FLUSH, Call, "flushes", False, "did not arrive whole"),
    ],
)
def test_holding_back_too_much_breaks_a_promise(fleet, owner, name, broken, complaint, monkeypatch):
    check(fleet, chosen=[promises.faithful])
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=complaint):
        check(fleet, chosen=[promises.faithful])
