import logging

from tests.faults.drills import interleave, kill_at_random
from tests.gateway.support import Served
from tests.support.world import Agent, tool


def test_kill_9_between_requests_and_at_random(upstream, tmp_path):
    with Served(upstream, tmp_path / "state.db") as gateway:
        agent = Agent(gateway)
        agent.turn()
        agent.tools.append(tool("new"))
        carried = agent.turn()
        gateway.kill()
        gateway.start()
        after = agent.turn()
        assert after.hits(carried)
        assert (after.action, after.inserted) == ("unchanged", carried.inserted)

        events = kill_at_random(gateway, upstream, kills=3)
    assert events.total() > events["whole"] > 0
    assert not any("Traceback" in line for line in gateway.log)


def test_conversations_go_round_three_replicas(make_gateway, state, caplog):
    caplog.set_level(logging.INFO, "keepwarm")
    replicas = [make_gateway(state=state) for _ in range(3)]
    assert interleave(replicas, replicas[0].engine.ledger.database, 24, 2, lambda: caplog.text) == 96
