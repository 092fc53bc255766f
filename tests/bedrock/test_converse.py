"""Converse through boto3, in process and through the gateway."""

import pytest

from keepwarm.emulator import Reply
from tests.bedrock.support import MODEL, WAYS, Agent, without_points


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_an_unmarked_agent_is_cached_and_metered(site, way, streams):
    site.emulator.script(Reply.tool_use("find", thinking="Hm."), Reply.text("Found. " * 400, thinking="So."))
    agent = Agent(site.client(way, labels="app=shop"), streams=streams)
    headers = [agent.say() for _ in range(4)]
    log = site.emulator.requests
    assert [entry.usage.read for entry in log[1:]] == [entry.usage.cached for entry in log[:-1]]
    assert log[0].usage.written > 3000
    assert len({each["keepwarm-conversation"] for each in headers}) == 1
    assert without_points(log[-1].body["messages"]) == agent.request["messages"][:-1]
    billed = [(MODEL, 200, entry.usage.read, entry.usage.output, '{"app":"shop"}') for entry in log]
    assert site.rows("model, status, read_tokens, output_tokens, labels") == billed
    assert all(cost > 0 for (cost,) in site.rows("cost_usd"))
    assert site.rows("saved_usd")[-1][0] > 0
