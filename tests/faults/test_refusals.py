"""A 400 that is not keepwarm's changes nothing, and no retry or drop costs thinking in silence."""

import json

import pytest

from keepwarm.api.system import BOUNDARY
from keepwarm.emulator import Emulator, Reply
from tests.support.fixtures import agent, world, worlds  # noqa: F401
from tests.support.thoughts import dropping, refusing, thoughts_read
from tests.support.world import OPUS, Agent, prose, text, tool

# ruff: noqa: F811

ELSEWHERE = [
    "Connection error while communicating with MCP server. The server may be unavailable or unresponsive.",
    "mcp_servers.0: MCP server 'docs' returned an error while listing tools",
    "The tools of one of the mcp_servers could not be listed",
    "messages.4.content.0.image.source: Unable to download the file. Please verify the URL and try again.",
    "Your credit balance is too low to access the Anthropic API.",
    "You have reached your specified workspace API usage limits.",
    "Output blocked by content filtering policy",
]
CUSTOMER = f"{prose(1, 3000)}\n{BOUNDARY}\nThe customer is Ada."
ALTERING = {
    "the boundary line": ({}, {"system": CUSTOMER}),
    "defer": ({"defer": ("t*",)}, {"tools": [tool("always"), *(tool(f"t{n}") for n in range(8))]}),
    "workarounds": ({"workarounds": True, "models": {OPUS: {"tagged_system_text": True}}}, {}),
}


def with_a_carried_tool(agent):
    agent.turn()
    agent.tools.append(tool("x"))
    agent.turn()
    return agent.turn()


@pytest.mark.parametrize("message", ELSEWHERE)
@pytest.mark.parametrize("is_changing", [False, True])
def test_an_error_from_elsewhere_is_passed_on_and_changes_nothing(world, agent, message, is_changing):
    before = with_a_carried_tool(agent)
    agent.tools += [tool("y")] * is_changing
    world.emulator.script(Reply.error(400, message))
    refused = agent.send()
    assert (refused.status, refused.reply["error"]["message"], len(refused.attempts)) == (400, message, 1)
    after = agent.turn()
    assert (thoughts_read(after), len(after.attempts), after.hits(before)) == (3, 1, True)


@pytest.mark.parametrize("failures", [1, 2, 3])
@pytest.mark.parametrize("settings", [{}, {"defer": ("t[12]",)}, {"history": "patient"}], ids=str)
@pytest.mark.parametrize("drops", [False, True])
def test_an_error_that_names_nothing_never_costs_thinking(worlds, settings, failures, drops):
    world = worlds(**settings)
    agent = Agent(world, markers="", system=CUSTOMER)
    agent = dropping(agent) if drops else agent
    with_a_carried_tool(agent)
    agent.tools.append(tool("y"))
    world.emulator.script(*[Reply.error(400, "Something went wrong")] * failures)
    for _ in range(failures + 1):
        if (result := agent.send()).status == 200:
            break
        assert result.reply["error"]["message"] == "Something went wrong"
    assert (result.status, result.action, thoughts_read(result)) == (200, "carried", 3)


def test_an_error_that_only_a_rebase_cures_gets_one_in_the_end(world, agent):
    with_a_carried_tool(agent)
    with refusing(world.emulator, "role 'system' is not supported on this model", lambda raw: b"tool_addition" in raw):
        result = agent.turn()
    assert (result.action, result.headers["keepwarm-recovery"]) == ("rebased", "thinking-stripped")


@pytest.mark.parametrize(
    "message",
    [
        "system.0: prompt caching is disabled for this project",
        "messages.0.content.0.cache_control: Extra inputs are not permitted",
        "messages.2.content.0: this feature is not enabled for the project",
        "FAILED_PRECONDITION",
        "The request does not match the schema",
    ],
)
@pytest.mark.parametrize("begins", [0, 1, 3])
@pytest.mark.parametrize("system", [None, CUSTOMER], ids=["plain", "boundary"])
def test_a_refusal_of_keepwarms_markers_never_reaches_the_client(world, message, begins, system):
    agent = Agent(world, markers="", system=system)
    agent.result_words = 1000
    for number in range(6):
        if number == begins:
            world.enter_context(refusing(world.emulator, message, lambda raw: b"cache_control" in raw))
        agent.tools += [tool("x")] * (number == 2)
        result = agent.turn()
        assert thoughts_read(result) == number
        assert result.action != "rebased" or number == 0
    assert 400 in [entry.status for entry in world.emulator.requests]


def test_an_upstream_that_says_caching_is_off_is_asked_once(worlds):
    world = worlds(emulator=Emulator(caching_disabled=True))
    agent = Agent(world, markers="")
    for _ in range(6):
        agent.turn()
    assert [entry.status for entry in world.emulator.requests].count(400) == 1
    assert Agent(world, markers="top").send().status == 400  # Its own markers are its own affair.


@pytest.mark.parametrize("via", ["engine", "gateway", "middleware"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("observe", [False, True])
def test_thinking_that_the_api_drops_is_in_the_header_and_the_ledger(worlds, via, stream, observe):
    world = worlds(via=via, observe=observe)
    agent = dropping(Agent(world))
    agent.turn()
    assert "keepwarm-recovery" not in agent.turn().headers
    agent.system = agent.system.replace("Rule 0", "Law 0")
    headers = {"authorization": "Bearer key", "anthropic-version": "2023-06-01", "anthropic-beta": agent.betas[0]}
    status, said, body = world.send("/v1/messages", headers, json.dumps(agent.request() | {"stream": stream}).encode())
    assert (status, said["keepwarm-recovery"]) == (200, "thinking-stripped")
    assert body.count(b"thinking_dropped") == 2 and (b"message_stop" in body) == stream
    note = [*world.ledger.rows()][-1].change_list[-1]
    assert (note.kind, note.detail) == (
        "thinking_stripped",
        "the API dropped 2 thinking blocks (prefix_binding_mismatch)",
    )


@pytest.mark.parametrize("way", ALTERING)
@pytest.mark.parametrize("drops", [False, True])
def test_an_agent_that_asked_to_be_altered_keeps_its_thinking_on_a_new_store(worlds, way, drops):
    (settings, options), emulator = ALTERING[way], Emulator()
    agent = Agent(None, **options)
    agent = dropping(agent) if drops else agent
    for number in range(4):
        agent.world = worlds(emulator=emulator, **settings)
        result = agent.turn(text("Done."))
        assert (thoughts_read(result), len(result.attempts)) == (number, 2 if number else 1)
        assert "keepwarm-recovery" not in result.headers


def test_drop_block_still_drops_what_neither_form_keeps(worlds):
    direct = worlds(via="direct")
    agent = dropping(Agent(direct, system=CUSTOMER))
    agent.turn()
    agent.turn()
    agent.messages[2]["content"][0]["content"] = "An edited result."
    agent.world = worlds(emulator=direct.emulator)
    result = agent.turn()
    assert (thoughts_read(result), result.headers["keepwarm-recovery"]) == (1, "thinking-stripped")
    assert result.wire["thinking"] == result.sent["thinking"]
    assert len(agent.turn().attempts) == 1
