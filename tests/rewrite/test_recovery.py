from itertools import pairwise

import pytest

from keepwarm.emulator import Emulator, Reply
from tests.support.thoughts import refusing
from tests.support.world import INLINE, Agent, text, tool


def kinds(world):
    return [change.kind for change in [*world.ledger.rows()][-1].change_list]


def thinking_on_the_wire(result):
    return result.seen.raw.count(b'"signature"')


def rewritten_then_reworded(agent):
    agent.turn()
    agent.tools.append(tool("x"))
    agent.turn()
    agent.system = agent.system.replace("Rule 0", "Law 0")


def test_thinking_that_keepwarm_invalidated_is_stripped_once_and_for_good(world, agent):
    rewritten_then_reworded(agent)
    recovered = agent.turn()
    assert [attempt.status for attempt in recovered.attempts] == [400, 200]
    assert recovered.headers["keepwarm-recovery"] == "thinking-stripped" and "thinking_stripped" in kinds(world)
    world.restart()
    after = agent.turn()
    assert len(after.attempts) == 1 and after.hits(recovered) and thinking_on_the_wire(after) == 1


def test_a_400_that_the_client_would_have_had_anyway_passes_on(agent):
    agent.turn()
    agent.system = agent.system.replace("Rule 0", "Law 0")
    refused = agent.send()
    assert (refused.status, len(refused.attempts)) == (400, 1)
    assert "bound to a different conversation" in refused.reply["error"]["message"]


def test_a_client_that_asked_for_the_error_gets_it(agent):
    agent.betas = ["thinking-binding-controls-2026-08-01"]
    agent.fields["thinking"] = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "error"}}
    rewritten_then_reworded(agent)
    refused = agent.send()
    assert (refused.status, len(refused.attempts)) == (400, 1)


def test_thinking_is_never_dropped_in_advance(world):
    agent = Agent(world, model="claude-opus-5")
    rewritten_then_reworded(agent)
    assert thinking_on_the_wire(agent.turn()) == 2


def test_a_cold_cache_is_no_reason_to_rebase_under_thinking(world):
    agent = Agent(world, [tool("t0"), tool("big", words=5000)])
    agent.turn()
    agent.tools.pop()
    second = agent.turn()
    world.advance(10_000)
    assert agent.turn().wire["messages"][:4] == [*second.wire["messages"][:2], *agent.messages[2:3], *second.inserted]


def test_a_rejected_beta_is_retried_without_and_avoided_for_a_while(worlds):
    world = worlds(emulator=Emulator(rejected_betas=(INLINE,)))
    first = Agent(world).turn()
    assert (len(first.attempts), first.action, first.is_as_sent) == (2, "rebased", True)
    assert "route_rejected" in kinds(world)
    assert len(Agent(world).turn().attempts) == 1
    assert len(Agent(world, model="claude-opus-5").turn().attempts) == 2
    world.advance(4000)
    assert len(Agent(world).turn().attempts) == 2


@pytest.mark.parametrize(
    "message",
    [
        "tool_addition/tool_removal is not supported on this model",
        "role 'system' is not supported on this model",
    ],
)
def test_a_rejected_insertion_is_retried_as_a_rebase(world, message):
    agent = Agent(world, thinking=False)
    agent.turn()
    agent.tools.append(tool("x"))
    world.emulator.script(Reply.error(400, message))
    second = agent.turn()
    assert (len(second.attempts), second.action, second.is_as_sent) == (2, "rebased", True)
    agent.tools.append(tool("y"))
    assert len(agent.turn().attempts) == 1


def refused_addition(world, message, **options):
    agent = Agent(world, thinking=False, **options)
    agent.turn()
    agent.tools.append(tool("x"))
    with refusing(world.emulator, message, lambda raw: b"tool_addition" in raw):
        result = agent.turn()
    assert (result.action, result.is_as_sent) == ("rebased", True)


def carries(world, **options):
    agent = Agent(world, **options)
    agent.turn()
    agent.tools.append(tool("x"))
    return agent.send().action == "carried"


@pytest.mark.parametrize(
    "message",
    [
        "Bad request",
        "messages.3.content.0: Extra inputs are not permitted",
        "Schemas contains too many optional parameters",
        "messages.3.content.0.tool_addition.tool: Schema is too complex",
    ],
)
def test_an_error_that_does_not_name_the_route_affects_that_request_alone(world, message):
    for _ in range(4):
        refused_addition(world, message)
        assert carries(world)


def test_an_error_that_recurs_across_conversations_turns_the_route_off_for_that_account(world):
    for _ in range(3):
        refused_addition(world, "Bad request")
    assert not carries(world) and carries(world, key="other")


def test_a_named_route_is_off_only_for_the_account_that_saw_it_refused(world):
    refused_addition(world, "tool_addition/tool_removal is not supported on this model")
    assert not carries(world) and carries(world, key="other")


def test_a_refused_count_turns_nothing_off(worlds):
    world = worlds(emulator=Emulator(rejected_betas=(INLINE,)))
    body = {key: value for key, value in Agent(world).request().items() if key != "max_tokens"}
    assert world.post(body, path="/v1/messages/count_tokens").status == 200
    assert INLINE in Agent(world).turn().attempts[0].betas


def test_strict_tools_that_were_replaced_do_not_take_a_request_past_the_limit(world):
    def strict(version):
        entries = [tool(f"t{n}", version, strict=True) for n in range(7)]
        return [entry | {"input_schema": entry["input_schema"] | {"additionalProperties": False}} for entry in entries]

    agent = Agent(world, strict(1), model="claude-opus-5", thinking=False)
    agent.turn()
    agent.tools = strict(2)
    result = agent.turn()
    assert (result.action, len(result.attempts)) == ("rebased", 1) and "strict" in result.reason


@pytest.mark.parametrize("stores", [6, 2], ids=["serverless", "unshared replicas"])
@pytest.mark.parametrize("via", ["engine", "middleware"])
def test_an_unchanged_agent_loses_nothing_without_its_state(worlds, via, stores):
    emulator = Emulator()
    workers = [worlds(via=via, emulator=emulator) for _ in range(stores)]
    agent, results = Agent(workers[0]), []
    for number in range(6):
        agent.world = workers[number % stores]
        results.append(agent.turn())
    assert [thinking_on_the_wire(result) for result in results] == [*range(6)]
    assert all(later.hits(earlier) for earlier, later in pairwise(results))


def test_on_a_new_store_an_agent_without_thinking_loses_nothing_either(worlds):
    emulator, agent, results = Emulator(), Agent(None, thinking=False), []
    for _ in range(4):
        agent.world = worlds(emulator=emulator)
        results.append(agent.turn())
    assert all(later.hits(earlier) and len(later.attempts) == 1 for earlier, later in pairwise(results))


def test_a_lost_store_under_a_changed_agent_strips_the_thinking_and_says_so(worlds, agent):
    agent.turn()
    agent.tools.append(tool("x"))
    agent.turn()
    agent.world = worlds(emulator=agent.world.emulator)
    recovered = agent.turn()
    assert recovered.headers["keepwarm-recovery"] == "thinking-stripped"
    assert agent.turn().hits(recovered)


def test_a_prompt_that_is_too_long_rebases_without_blaming_the_route(world):
    agent = Agent(world, thinking=False)
    agent.turn()
    agent.tools.pop()
    world.emulator.script(Reply.error(400, "prompt is too long: 1000100 tokens > 1000000 maximum"))
    assert agent.turn().action == "rebased"
    assert INLINE in Agent(world).turn().seen.betas


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "max_tokens: too large"),
        (400, "messages.0.content: Field required"),
        (429, "Slow down"),
        (529, "Overloaded"),
    ],
)
def test_the_clients_own_errors_pass_on_untried(world, agent, status, message):
    agent.turn()
    agent.tools.append(tool("x"))
    world.emulator.script(Reply.error(status, message))
    refused = agent.send()
    assert (refused.status, refused.reply["error"]["message"], len(refused.attempts)) == (status, message, 1)
    assert agent.turn().action == "carried"


def test_a_route_that_keeps_missing_is_reported_and_avoided_by_new_conversations(worlds, caplog):
    world = worlds(emulator=Emulator(tool_changes_keep_cache=False))
    agent = Agent(world)
    agent.turn()
    for name in "wxyz":
        agent.tools.append(tool(name))
        assert agent.turn().action == "carried"
    assert [(row.verified, row.saved_usd > 0) for row in [*world.ledger.rows()][1:]] == [("miss", False)] * 4
    assert caplog.text.count("keeps missing") == 1
    fresh = Agent(world, thinking=False)
    assert not fresh.turn().seen.betas
    fresh.tools.append(tool("x"))
    assert "keeps missing" in fresh.turn().reason


def test_hits_after_replies_that_used_server_tools_are_not_judged_misses(world, agent, caplog):
    for number in range(5):
        searches = []
        for call in (f"srvtoolu_{number}{n}" for n in range(3)):
            searches.append({"type": "server_tool_use", "id": call, "name": "web_search", "input": {}})
            searches.append({"type": "web_search_tool_result", "tool_use_id": call, "content": []})
        agent.turn(*searches, text("Found."))
        agent.tools.append(tool(f"x{number}"))
        assert agent.turn().action == "carried"
    assert "miss" not in [row.verified for row in world.ledger.rows()] and "keeps missing" not in caplog.text


def test_savings_are_close_to_what_the_direct_run_paid_more(worlds):
    def run(world):
        agent = Agent(world, thinking=False)
        for name in "wxyz":
            agent.turn()
            agent.tools.append(tool(name))
        return world

    kept, direct, observed = run(worlds()), run(worlds(via="direct")), run(worlds(observe=True))
    assert [row.verified for row in kept.ledger.rows()] == [None, "hit", "hit", "hit"]
    for world in (kept, observed):
        assert sum(row.saved_usd for row in world.ledger.rows()) == pytest.approx(direct.cost() - kept.cost(), rel=0.1)
    assert observed.emulator.requests[0].raw == direct.emulator.requests[0].raw
    assert observed.cost() == pytest.approx(direct.cost(), rel=0.01)


def test_observing_changes_nothing_and_its_conversations_can_go_on_afterwards(worlds):
    world = worlds(observe=True)
    agent = Agent(world)
    first = agent.turn()
    assert (first.action, first.wire, len(first.seen.betas)) == ("passed", first.sent, 0)
    world.settings.observe = False
    world.restart()
    prepared = agent.turn()  # The placeholder costs one miss.
    assert (thinking_on_the_wire(prepared), len(prepared.attempts)) == (1, 1)
    assert agent.turn().hits(prepared)


def test_a_held_out_conversation_stays_out_for_life(worlds):
    world = worlds(holdout=50)
    agents = [Agent(world, system=f"Agent {n}", thinking=False) for n in range(30)]
    arms = [{agent.turn(*reply).action == "passed" for reply in ([text("Hi")], [], [])} for agent in agents]
    assert all(len(arm) == 1 for arm in arms) and {True} in arms and {False} in arms


def test_a_fault_in_keepwarm_forwards_the_request_as_it_came(tmp_path, monkeypatch, caplog):
    from tests.support.world import World

    monkeypatch.setattr("keepwarm.engine.plan.survey", lambda *arguments: 1 / 0)
    with World(tmp_path) as world:
        result = Agent(world).turn()
    assert (result.action, result.is_as_sent) == ("passed", True) and "ZeroDivisionError" in caplog.text
