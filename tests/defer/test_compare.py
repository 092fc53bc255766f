"""What deferral costs, beside what it saves."""

import json

import pytest

from keepwarm.engine import Exchange, Wire, tap
from keepwarm.features.defer.search_blocks import SearchHider
from keepwarm.store.ledger import Row
from tests.defer.support import PATTERNS, Shopper, call, catalogue, find_and_call, item, search
from tests.support.site import keepwarm
from tests.support.world import text


def test_compare_shows_the_searches_beside_the_saving(worlds):
    deferring = worlds(defer=PATTERNS)
    held_out = worlds(defer=PATTERNS, holdout=100, state=deferring.settings.state)
    for number in range(30):
        for world, reply in ((deferring, (search("nothing"), *find_and_call(1))), (held_out, (call("t0"),))):
            shopper = Shopper(world, tools=catalogue(30), system="Help.", key=str(number))
            shopper.turn(*reply)
    report = json.loads(keepwarm("compare", "--json", deferring.settings.state).output)
    lines = {m["measure"]: (m["first"]["value"], m["second"]["value"], m["verdict"]) for m in report["measures"]}
    assert lines["searches per task"] == (0, 2, "worse")
    assert lines["empty searches per task"] == (0, 1, "worse")
    assert lines["search time before first output"] == (0, None, "too little data")
    assert lines["cost per conversation"][2] == "better"
    assert "2.00" in keepwarm("compare", deferring.settings.state).output


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("count", "markers"), [(80, "tools system last"), (80, ""), (3, "top")])
def test_the_reported_saving_is_the_difference_of_two_bills(worlds, stream, count, markers):
    """With three tools, the searches cost more than deferral saves."""
    direct, kept = worlds(via="direct"), worlds(defer=PATTERNS)
    for world in (direct, kept):
        shopper = Shopper(world, catalogue(count), stream=stream, markers=markers)
        for step in range(6):
            searches = world is kept and step % 2 == 0
            shopper.turn(*[search(f"item{step // 2}")] * searches, call(item(step // 2)))
    saved, reported = direct.cost() - kept.cost(), sum(row.saved_usd for row in kept.ledger.rows())
    assert reported == pytest.approx(saved, abs=0.05 * direct.cost())
    assert (reported < 0) == (saved < 0) == (count == 3)


@pytest.mark.parametrize(("opening", "events"), [((), 6), ((text("Looking."),), 0)])
def test_search_time_runs_from_the_search_to_the_first_output(worlds, monkeypatch, opening, events):
    shopper = Shopper(worlds(defer=PATTERNS), stream=True, thinking=False)
    sent = shopper.send(*opening, search("item1"), call("t0")).seen
    chunks = shopper.world.emulator.handle("POST", "/v1/messages", sent.headers, sent.raw).chunks
    now = [0]
    monkeypatch.setattr(tap.Tap, "_elapsed_ms", lambda _: now[0])
    watching = tap.Tap(records=False)
    watching.hider = SearchHider()
    for now[0], chunk in enumerate(chunks):
        watching.hider.chunk(chunk, is_last=False)
        watching.see_chunk(chunk)
    exchange = Exchange(None, Wire(b"", ()), row=Row(conversation="c", started=0))
    assert watching.answered(exchange, 200, 0).row.search_ms == events
