"""What `explain` estimates for each way of bridging pauses, against the bills of really doing so."""

import json

import pytest
from click.testing import CliRunner

from keepwarm.analysis.explain.ledger import explain_ledger
from keepwarm.cli import main
from tests.support.world import OPUS, Agent, World, prose

PAUSES = (20, 700, 280, 400, 5000, 30, 1000)


def play(world, markers="top", refreshes=0):
    for name in "ab":
        agent = Agent(world, system=prose(name, 4000), tools=0, markers=markers)
        for pause in (*PAUSES, 100_000):
            result = agent.turn({"type": "text", "text": f"Reply {agent.turns}."}, say=prose(pause, 300))
            sent = min(refreshes, (pause - 1) // 270)
            for _ in range(sent):
                world.advance(270)
                world.post(result.sent | {"max_tokens": 0})
            world.advance(pause - 270 * sent)
    return world.cost()


@pytest.mark.parametrize("markers", ["top", "top 1h"])
def test_the_estimates_from_a_ledger_match_real_bills(tmp_path, markers):
    with World(tmp_path, ttl="5m", markers="keep") as world:
        actual = play(world, markers)
        costs = explain_ledger(world.ledger, world.settings.profiles).pauses

    def direct(**rule):
        return play(World(tmp_path, via="direct"), **rule)

    assert (costs.pauses, costs.over_an_hour, costs.refreshes) == (8, 2, 3)
    estimates = costs.actual_usd, costs.five_minutes_usd, costs.one_hour_usd, costs.keep_alive_usd
    assert estimates == pytest.approx((actual, direct(), direct(markers="top 1h"), direct(refreshes=3)), rel=0.01)
    assert 0 < costs.lost_usd < actual


def test_a_transcript_says_what_its_pause_cost(tmp_path):
    def line(number, minute, read, written):
        usage = {"input_tokens": 0, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        message = {"id": f"m{number}", "model": OPUS, "role": "assistant", "content": [], "usage": usage}
        ids = {"uuid": f"u{number}", "parentUuid": f"u{number - 1}" if number else None, "sessionId": "s"}
        return json.dumps({"type": "assistant", "timestamp": f"2026-10-01T10:{minute}:00Z", "message": message, **ids})

    path = tmp_path / "s.jsonl"
    path.write_text("\n".join([line(0, 10, 0, 100_000), line(1, 18, 0, 100_000)]))
    costs = json.loads(CliRunner().invoke(main, ["explain", str(path), "--json"]).stdout)["pauses"]
    by_hand = {"lost_usd": 0.48, "five_minutes_usd": 1.0, "one_hour_usd": 0.82, "keep_alive_usd": 0.56}
    assert {name: costs[name] for name in by_hand} == pytest.approx(by_hand)
    shown = CliRunner().invoke(main, ["explain", str(path)]).stdout
    assert "1 pause of 5 minutes or more (0 over an hour) cost $0.48" in shown and "$0.82" in shown
