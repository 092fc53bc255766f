"""An agent that thinks, and is handed a tool, in the holdout."""

import pytest

from keepwarm.emulator import Reply
from tests.support.site import Agent, tool


def handed_a_tool(site, **request):
    agent = Agent(site, **{"thinking": {"type": "adaptive"}} | request).call()
    agent.tools["extra"] = tool("extra")
    return agent


def thoughts(messages):
    blocks = [block for message in messages if message["role"] == "assistant" for block in message["content"]]
    return [block for block in blocks if block["type"] == "thinking"]


def test_strip_lets_it_go_on_with_one_refusal_and_no_other_change(site):
    site.restart(holdout=100, stale_thinking="strip")
    agent = handed_a_tool(site).call().call()
    site.restart(holdout=0, stale_thinking="strip")
    agent.call()
    assert [entry.status for entry in site.emulator.requests] == [200, 400, 200, 200, 200]
    sent, history = site.emulator.requests[-1].body, agent.messages[:-2]
    assert thoughts(sent["messages"]) == thoughts(history)[1:] != []
    history[1] = history[1] | {"content": history[1]["content"][1:]}
    assert sent == agent.request | {"tools": [*agent.tools.values()], "system": agent.system, "messages": history}
    rows = site.ledger.conversation(agent.conversation)
    assert [(row.arm, row.status) for row in rows] == [("holdout", 200)] * 4
    assert rows[1].usage.read == 0 < rows[2].usage.read


@pytest.mark.parametrize("settings", [{"holdout": 100}, {"observe": True, "stale_thinking": "strip"}])
def test_otherwise_the_refusal_reaches_the_client(site, settings):
    site.restart(**settings)
    assert handed_a_tool(site).ask(Reply.text("Done.")) is None
    assert [entry.status for entry in site.emulator.requests] == [200, 400]
