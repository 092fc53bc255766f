import json
from contextlib import closing

import pytest

from keepwarm.emulator import Reply
from keepwarm.toolbox import Toolbox
from tests.store.conftest import cluster, state  # noqa: F401
from tests.support.site import Agent, Site, keepwarm, tool


@pytest.fixture
def site(state):  # noqa: F811
    with closing(Site(state, labels="app=shop")) as site:
        yield site


def tools(site, *arguments):
    return json.loads(keepwarm("tools", *arguments, "--json", "--state", site.state).stdout)


def test_a_failed_call_has_the_version_that_the_model_saw_and_is_listed_once(site):
    agent = Agent(site).call().call(fails=True)
    agent.tools["search"] = tool("search", 2)  # It arrives with the result of a call that was made under version 1.
    agent.ask(Reply.error(529, "Overloaded"))
    agent.call("read", fails=True).call(fails=True).answer()
    Agent(site).call().answer()
    failed = tools(site, "calls", "--failed")
    expected = [("search", 1, 1), ("read", 1, 3), ("search", 2, 4)]
    assert [(each["name"], each["version"], each["request"]) for each in failed] == expected
    for call in failed:
        place = "--conversation", call["conversation"], "--request", call["request"]
        assert tools(site, "list", call["name"], *place)[0]["digest"] == call["digest"]
    assert len(tools(site, "calls")) == 5 and len(tools(site, "calls", "--conversation", agent.conversation)) == 4
    assert tools(site, "calls", "search", "--failed", "--limit", 1, "--app", "shop") == failed[-1:]
    assert tools(site, "calls", "--app", "other") == tools(site, "calls", "--since", "2099-01-01") == []
    assert "No tool named serch" in keepwarm("tools", "calls", "serch", "--state", site.state).output


def test_a_toolboxs_conversation_is_found_by_its_own_id_even_after_a_summary(site):
    def refund() -> str:
        """Refund the order."""
        raise ValueError

    with Toolbox(state=site.state) as box:
        box.add(refund)
        chat = box.conversation("ticket-81")
        for opening in ("Refund it.", "In summary, it failed."):
            agent = Agent(site)
            agent.messages[0]["content"] = opening
            for _ in range(2):
                agent.tools = {each["name"]: each for each in chat.tools(agent.messages)}
                results = chat.run(agent.ask(Reply.tool_use("refund")))
                agent.messages.append({"role": "user", "content": results})
            agent.answer()
    Agent(site).call(fails=True).answer()
    failed = tools(site, "calls", "--failed", "--conversation", "ticket-81")
    assert [(each["name"], each["version"], each["request"]) for each in failed] == [
        ("refund", 1, 0),
        ("refund", 1, 1),
    ] * 2
    assert [each["name"] for each in tools(site, "list", "--conversation", "ticket-81")] == ["refund"]
    assert (
        "no conversation ticket-8 "
        in keepwarm("tools", "calls", "--conversation", "ticket-8", "--state", site.state).output
    )
