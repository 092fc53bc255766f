"""The benchmark's offline optimum, against cases that are worked out by hand."""

from types import SimpleNamespace

import pytest

from bench import catalogue, frozen
from bench.applications.parts import filler, user
from bench.metering import MeteredSite, with_two_markers
from bench.optimum import cheapest, optimum
from tests.support.workloads import marked
from tests.support.world import MARK, OPUS, text

PRICES = SimpleNamespace(input=1, cache_write_5m=1.25, cache_write_1h=2, cache_read=0.1)
RULES = filler("rules", 8000) + "\n"


@pytest.mark.parametrize(
    ("times", "least"),
    [
        ([0], 1),
        ([0, 299], 1.25 + 0.1),
        ([0, 300], 1 + 1),  # An hour's write and one read would cost 2.1.
        ([0, 200, 400], 1.25 + 0.1 + 0.1),  # A read renews the entry.
        ([0, 1000, 2000], 2 + 0.1 + 0.1),
        ([0, 10, 1000], 2 + 0.1 + 0.1),  # Five minutes and a plain send would cost 2.35.
        ([0, 4000, 8000], 1 + 1 + 1),
        ([0, 10, 5000, 6000, 7000, 20_000], (1.25 + 0.1) + (2 + 0.1 + 0.1) + 1),
    ],
)
def test_a_stretch_takes_the_cheapest_plan_for_its_uses(times, least):
    assert cheapest(times, PRICES) == pytest.approx(least)


def played(requests, rewrite=None):
    """The direct bill and the optimum. A request is a system prompt, a user's content, and the pause after it."""
    with MeteredSite(OPUS, 0, rewrite) as site:
        for system, content, pause in requests:
            site.hear("Yes.", system, [user(content)])
            site.wait(pause)
        return sum(site.prompt_bills()), optimum(site)


def test_it_splits_at_a_line_break_as_a_marker_placed_by_hand_would():
    by_hand, _ = played([(None, [*marked(RULES), text(f"Question {n}")], 10) for n in range(3)])
    direct, least = played([(None, f"{RULES}Question {n}", 10) for n in range(3)])
    assert least == pytest.approx(by_hand, rel=0.001)
    assert least < 0.5 * direct


def test_each_stretch_has_its_own_lifetime():
    """The rules come back after long pauses, and each document only once, at once."""
    lasting = [text(RULES, cache_control=MARK | {"ttl": "1h"})]
    asked = [(filler(n, 4000) + "\n", question, pause) for n in range(3) for question, pause in (("A", 5), ("B", 900))]
    by_hand, _ = played([(lasting, [*marked(document), text(question)], pause) for document, question, pause in asked])
    _, least = played([(RULES, document + question, pause) for document, question, pause in asked])
    assert least == pytest.approx(by_hand, rel=0.001)


@pytest.mark.parametrize(
    "requests",
    [
        pytest.param([("A short prompt.", "Hello", 1)] * 3, id="below the minimum"),
        pytest.param([(f"Customer {n}\n{RULES}", "Hello", 1) for n in range(3)], id="another first line"),
        pytest.param([(None, RULES.replace("\n", " ") + str(n), 1) for n in range(3)], id="no line break"),
    ],
)
def test_what_cannot_be_shared_is_sent_plain(requests):
    direct, least = played(requests)
    assert least == pytest.approx(direct)


def test_two_plain_markers_replace_those_of_the_client():
    body = {"system": "Rules", "tools": [{"name": "t", "cache_control": MARK}], "messages": [user(marked("Hello"))]}
    assert with_two_markers(body) == {
        "system": marked("Rules"),
        "tools": [{"name": "t"}],
        "messages": [user([text("Hello")])],
        "cache_control": MARK,
    }


def test_every_workload_is_in_the_frozen_table():
    groups = catalogue.tuning() | catalogue.held_out() | catalogue.generated() | catalogue.pauses()
    assert {workload.name for workloads in groups.values() for workload in workloads} == frozen.read().keys()
