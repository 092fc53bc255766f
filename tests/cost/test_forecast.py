"""The counts and what follows from them, on figures that can be worked out by hand."""

import pytest
from msgspec import msgpack

from keepwarm.api.limits import LONG, SHORT
from keepwarm.cost.classes import New, Seen
from keepwarm.cost.counts import Answered, Counts, Dropped, Returned, Sent
from keepwarm.cost.forecast import Forecast, Rates
from tests.support.workloads import Site, manual, says

TAIL = New(in_head=False, occasion="later", order=0, is_last=True, belief="likely")
HISTORY = Seen(in_head=False, is_shared=False, is_frequent=True)
RATES = Rates(read=0.05, write_short=1.25, write_long=2)


def counts_of(*events):
    counts = Counts()
    for event in events:
        counts.add(event)
    return counts


def sendings(kind, count, back_after=None, start=0):
    for at in range(start, start + count):
        yield Sent(kind, at, 1000)
        if back_after is not None:
            yield Returned(kind, at, 1000, back_after)


def lifetime(kind, counts, now, account=None):
    return Forecast(account, counts, now).worth(kind, RATES, 1000).best_lifetime(RATES)


def test_with_no_evidence_a_likely_stretch_gets_five_minutes_and_an_unlikely_one_nothing():
    assert Forecast().worth(TAIL, RATES).short == pytest.approx(0.8 * 1.2)
    assert lifetime(TAIL, Counts(), 0) == SHORT
    assert lifetime(New(False, "first", 0, True, "unlikely"), Counts(), 0) == 0


def test_text_that_has_not_had_time_to_come_back_is_not_held_against_its_class():
    counts = counts_of(*sendings(TAIL, 20))
    assert lifetime(TAIL, counts, now=30) == SHORT
    assert lifetime(TAIL, counts, now=400) == 0


def test_text_that_its_conversation_dropped_counts_at_once():
    counts = counts_of(*sendings(TAIL, 20), *(Dropped(TAIL, at, 1000) for at in range(20)))
    assert lifetime(TAIL, counts, now=30) == 0


@pytest.mark.parametrize(("pause", "best"), [(20, SHORT), (900, LONG), (9000, 0)])
def test_the_pause_decides_the_lifetime(pause, best):
    assert lifetime(HISTORY, counts_of(*sendings(HISTORY, 40, pause)), now=20_000) == best


def test_the_account_stands_in_until_the_application_has_counts_of_its_own():
    account = counts_of(*sendings(HISTORY, 40, 900))
    assert lifetime(HISTORY, Counts(), 20_000, account) == LONG
    assert lifetime(HISTORY, counts_of(*sendings(HISTORY, 40, 20)), 20_000, account) == SHORT


def test_small_stretches_say_little_about_a_large_one():
    forecast = Forecast(None, counts_of(*sendings(TAIL, 20)), 400)
    assert [forecast.worth(TAIL, RATES, tokens).best_lifetime(RATES) for tokens in (1000, 100_000)] == [0, SHORT]


def test_new_habits_displace_old_ones():
    counts = counts_of(*sendings(HISTORY, 1000, 900), *sendings(HISTORY, 150, start=100_000))
    assert lifetime(HISTORY, counts, now=110_000) == 0


def test_the_counts_stay_small_however_long_they_are_kept():
    counts = Counts()
    for now in range(0, 40 * 86400, 1800):
        counts.add(Sent(TAIL, now, 1000))
        counts.compact(now)
    assert len(counts.cohorts[TAIL]) < 30
    assert msgpack.decode(msgpack.encode(counts), type=Counts) == counts


def test_an_application_leaves_thinking_behind_only_on_evidence_and_until_it_sends_some_back():
    plain = counts_of(*[Answered(0, had_thinking=False, replayed_thinking=False)] * 8)
    assert plain.leaves_thinking_behind(0) and not Counts().leaves_thinking_behind(0)
    plain.add(Answered(0, had_thinking=True, replayed_thinking=False))
    assert not plain.leaves_thinking_behind(LONG)

    thoughtful = counts_of(*[Answered(0, had_thinking=True, replayed_thinking=False)] * 30)
    assert not thoughtful.leaves_thinking_behind(SHORT - 1) and thoughtful.leaves_thinking_behind(SHORT)
    thoughtful.add(Answered(SHORT, had_thinking=True, replayed_thinking=True))
    assert not thoughtful.leaves_thinking_behind(LONG)


def test_the_worked_example_of_the_architecture_page():
    with Site() as site:
        thousands = []
        for number in range(10):
            site.ask(manual("app", 100), [says(number, 1200)])
            usage = site.last.usage
            thousands.append(tuple(round(tokens / 1000) for tokens in (usage.read, usage.written, usage.input)))
            site.wait(60)
    assert thousands == [(0, 11, 0), *[(9, 2, 0)] * 6, *[(9, 0, 2)] * 3]
