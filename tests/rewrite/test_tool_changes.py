import json

import pytest

from tests.support.world import INLINE, MARK, PLACEHOLDER, Agent, text, tool, unmarked, without_markers

SEARCH = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
LISTING = "mcp-client-2026-09-15"


def said(result):
    return [(block["type"], block["tool"]["type"]) for block in result.inserted[-1]["content"]]


def names(result):
    return [entry.get("name") for entry in result.wire["tools"]]


def load(agent, name):
    return agent.turn(content=[{"type": "tool_reference", "tool_name": name}])


def pause(agent):
    return agent.turn({"type": "server_tool_use", "name": "web_search", "input": {}}, stop_reason="pause_turn")


def resume(agent):
    call = agent.messages[-1]["content"][-1]["id"]
    return agent.turn({"type": "web_search_tool_result", "tool_use_id": call, "content": []}, text("Found."))


def test_the_first_request_gains_only_the_placeholder_and_the_beta(agent):
    first = agent.turn()
    assert (first.action, set(first.seen.betas)) == ("new", {INLINE})
    assert without_markers(first.wire | {"tools": first.wire["tools"][:-1]}) == without_markers(first.sent)
    assert list(first.wire) == list(first.sent)
    assert names(first)[-1] == PLACEHOLDER


@pytest.mark.parametrize(
    "fields", [{"tools": 0}, {"model": "claude-opus-5", "tool_choice": {"type": "tool", "name": "t0"}}]
)
def test_no_placeholder_without_tools_or_with_a_forced_one(worlds, fields):
    first = Agent(worlds(markers="off"), markers="system top", **fields).send(text("ok"))
    assert first.seen.raw == json.dumps(first.sent).encode()
    assert not first.seen.betas


def test_add_redefine_remove_and_return(agent):
    before = agent.turn()
    steps = [
        ([*agent.tools, tool("x")], [("tool_addition", "tool_definition")]),
        ([*agent.tools, tool("x", 2)], [("tool_addition", "tool_definition")]),
        (agent.tools, [("tool_removal", "tool_reference")]),
        ([*agent.tools, tool("x", 2)], [("tool_addition", "tool_reference")]),
        (agent.tools, [("tool_removal", "tool_reference")]),
        ([*agent.tools, tool("x")], [("tool_addition", "tool_definition")]),
    ]
    for agent.tools, expected in steps:
        now = agent.turn()
        assert (now.action, said(now), [*now.seen.offered.values()]) == ("carried", expected, agent.tools)
        assert now.hits(before)
        before = now
    after = agent.turn()
    assert after.hits(before) and after.inserted == before.inserted


def test_every_tool_can_go_and_come_back(agent):
    tools, first = agent.tools, agent.turn()
    agent.tools = []
    second = agent.turn(text("No tools."))
    agent.tools = tools
    third = agent.turn()
    assert second.hits(first) and third.hits(second)
    assert (second.seen.offered, len(third.seen.offered)) == ({}, 3)


@pytest.mark.parametrize("platform", ["bedrock", "vertex"])
def test_by_reference_platforms(worlds, platform):
    agent = Agent(worlds(platform=platform), markers="tools last", thinking=False)
    first = agent.turn()
    agent.tools = [*agent.tools[1:], tool("x")]
    second = agent.turn()
    assert second.hits(first) and INLINE not in second.seen.betas
    assert said(second) == [("tool_removal", "tool_reference"), ("tool_addition", "tool_reference")]
    assert second.wire["tools"][-1] == tool("x", defer_loading=True)
    agent.tools[-1] = tool("x", 2)
    third = agent.turn()
    assert (third.action, third.inserted, third.seen.offered["x"]) == ("rebased", [], tool("x", 2))


@pytest.mark.parametrize(
    ("platform", "model", "why"),
    [
        ("anthropic", "claude-sonnet-5", "cannot take it"),
        ("anthropic", "claude-haiku-4-5", "cannot take it"),
        ("anthropic", "claude-nova-9", "model is unknown"),
        (None, "claude-opus-5-6", "--platform"),
    ],
)
def test_profiles_that_rebase_send_the_clients_own_bytes(worlds, platform, model, why):
    agent = Agent(worlds(platform=platform, markers="off"), model=model, markers="system top", thinking=False)
    first = agent.turn()
    agent.tools.reverse()
    assert agent.turn().hits(first)
    agent.tools.append(tool("x"))
    third = agent.turn()
    assert (third.action, third.seen.raw) == ("rebased", json.dumps(third.sent).encode())
    assert why in third.reason


def test_a_server_tool_is_added_by_reference_and_a_new_version_rebases(world):
    agent = Agent(world, thinking=False)
    agent.turn()
    agent.tools.append(WEB_SEARCH)
    added = agent.turn()
    assert (said(added), added.wire["tools"][-1]["defer_loading"]) == ([("tool_addition", "tool_reference")], True)
    assert "web_search" in added.seen.offered
    agent.tools[-1] = WEB_SEARCH | {"type": "web_search_20260209"}
    assert agent.turn().action == "rebased"


def test_a_removed_built_in_tool_keeps_its_beta(world):
    agent = Agent(world, [tool("t0"), {"type": "computer_20251124", "name": "computer"}])
    agent.betas = ["computer-use-2025-11-24"]
    first = agent.turn()
    agent.tools, agent.betas = agent.tools[:1], []
    second = agent.turn()
    assert second.hits(first) and "computer-use-2025-11-24" in second.seen.betas
    assert list(second.seen.offered) == ["t0"]


def test_a_name_that_changes_kind_rebases(world):
    agent = Agent(world, [tool("t0"), WEB_SEARCH], thinking=False)
    agent.turn()
    agent.tools[1] = tool("web_search")
    assert agent.turn().action == "rebased"


def attach(agent, name):
    agent.world.emulator.listings[name] = [tool(f"{name}_lookup")]
    agent.tools.append({"type": "mcp_toolset", "mcp_server_name": name})
    server = {"type": "url", "name": name, "url": f"https://{name}.example/secret-path", "authorization_token": "tok-1"}
    agent.fields["mcp_servers"] = [*agent.fields.get("mcp_servers", []), server]


def test_mcp_toolsets_come_and_go_with_their_listings_pinned(agent):
    agent.betas = [LISTING]
    attach(agent, "one")
    first = agent.turn()
    attach(agent, "two")
    second = agent.turn()
    assert second.hits(first) and said(second) == [("tool_addition", "tool_definition")]
    agent.tools, agent.betas = agent.tools[:3], []
    del agent.fields["mcp_servers"]
    third = agent.turn()
    assert third.hits(second) and said(third) == [("tool_removal", "mcp_toolset_reference")] * 2
    assert list(third.seen.offered) == ["t0", "t1", "t2"] and LISTING in third.seen.betas
    assert b"tok-1" not in third.seen.raw and b"secret-path" not in third.seen.raw


def test_under_the_older_mcp_beta_a_toolset_is_added_by_reference_and_its_removal_rebases(world):
    agent = Agent(world, thinking=False)
    agent.betas = ["mcp-client-2025-11-20"]
    first = agent.turn()
    attach(agent, "one")
    second = agent.turn()
    assert second.hits(first) and said(second) == [("tool_addition", "mcp_toolset_reference")]
    agent.tools.pop()
    del agent.fields["mcp_servers"]
    assert agent.turn().action == "rebased"


def test_unreferenced_deferred_tools_pass_as_sent(agent):
    before = agent.turn()
    for extra in ([tool("d", defer_loading=True)], [tool("d", 2, defer_loading=True)], []):
        agent.tools = [*extra, *agent.tools[-3:]]
        now = agent.turn()
        assert now.hits(before) and not now.inserted
        assert now.wire["tools"][:-1] == agent.tools
        before = now


def test_the_placeholder_stands_in_when_the_clients_last_deferred_tool_goes(world):
    agent = Agent(world, [tool("t0"), tool("d", defer_loading=True)])
    first = agent.turn()
    agent.tools[1] = tool("d")
    second = agent.turn()
    assert (names(first), names(second)) == (["t0", "d"], ["t0", PLACEHOLDER])
    assert second.hits(first) and "d" in second.seen.offered


def test_a_loaded_tool_stays_as_first_seen_through_its_edit_and_removal(world):
    agent = Agent(world, [tool("t0"), tool("d", defer_loading=True)])
    load(agent, "d")
    before = agent.turn()
    agent.tools[1] = tool("d", 2, defer_loading=True)
    edited = load(agent, "d")
    assert edited.hits(before) and edited.seen.offered["d"] == tool("d", 2)
    assert agent.turn().seen.offered["d"] == tool("d", 2)
    agent.tools.pop()
    removed = agent.turn()
    assert removed.hits(edited) and list(removed.seen.offered) == ["t0"]
    assert removed.wire["tools"][1] == tool("d", defer_loading=True)


def test_what_the_servers_search_loaded_is_pinned_as_the_parent_declared_it(world):
    agent = Agent(world, [tool("t0"), SEARCH, tool("weather", defer_loading=True)])
    first = agent.turn({"type": "server_tool_use", "name": SEARCH["name"], "input": {"pattern": "weather"}}, text("ok"))
    agent.tools.pop()
    second = agent.turn()
    assert second.usage.read >= first.usage.read and "weather" in names(second)
    assert "weather" not in second.seen.offered


def test_without_system_messages_a_removed_loaded_tool_becomes_a_tombstone(world):
    agent = Agent(world, [tool("t0"), tool("d", defer_loading=True)], model="claude-sonnet-5")
    load(agent, "d")
    agent.turn()
    agent.tools.pop()
    removed = agent.turn()
    assert removed.action == "rebased" and "no longer available" in removed.wire["tools"][1]["description"]
    assert agent.turn().hits(removed)


def test_a_tool_that_becomes_deferred_rebases_so_that_it_can_be_found(world):
    agent = Agent(world, [tool("t0"), SEARCH, tool("x")], thinking=False)
    agent.turn()
    agent.tools[2] = tool("x", defer_loading=True)
    second = agent.turn()
    assert (second.action, second.is_as_sent) == ("rebased", True)


def test_the_clients_own_changes_are_never_doubled(agent):
    agent.betas = [INLINE]
    first = agent.turn()
    own = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("x")}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "t1"}},
    ]
    agent.messages.append({"role": "system", "content": own})
    agent.tools.append(tool("x"))
    second = agent.turn()
    assert second.hits(first) and not second.inserted
    assert list(second.seen.offered) == ["t0", "t2", "x"]


def test_a_client_that_adds_the_beta_late_has_it_from_the_start(agent):
    agent.headers = {"user-agent": "pydantic-ai/2.85.0"}
    first = agent.turn()
    agent.betas = ["mid-conversation-tool-changes-2026-07-01"]
    second = agent.turn()
    assert second.hits(first) and "as sent" not in second.reason


def test_an_addition_waits_out_a_paused_turn(world):
    agent = Agent(world, [tool("t0"), WEB_SEARCH])
    paused = pause(agent)
    agent.tools.append(tool("x"))
    waiting = resume(agent)
    assert waiting.hits(paused) and "waits" in waiting.reason and "x" not in waiting.seen.offered
    after = agent.turn()
    assert after.hits(waiting) and "x" in after.seen.offered


@pytest.mark.parametrize("now", [[], [tool("t1", 2)]])
def test_a_removal_or_redefinition_in_a_paused_turn_rebases(world, now):
    agent = Agent(world, [tool("t0"), WEB_SEARCH, tool("t1")], thinking=False)
    pause(agent)
    agent.tools[2:] = now
    result = resume(agent)
    assert (result.action, result.seen.offered.get("t1")) == ("rebased", now[0] if now else None)


def test_a_change_goes_before_a_prefill(worlds):
    from keepwarm.emulator import Emulator
    from keepwarm.settings import load_profiles

    models = {"claude-opus-5": {"prefill": True}}
    agent = Agent(worlds(emulator=Emulator(profiles=load_profiles(models))), model="claude-opus-5", thinking=False)
    first = agent.turn()
    agent.tools.append(tool("x"))
    agent.messages.append({"role": "assistant", "content": "The answer is"})
    second = agent.send(text(" 4."))
    assert second.hits(first) and [m["role"] for m in second.wire["messages"][-2:]] == ["system", "assistant"]


def test_forcing_a_tool_that_the_head_does_not_offer_rebases(world):
    agent = Agent(world, model="claude-opus-5", thinking=False)
    agent.turn()
    agent.tools.append(tool("x"))
    agent.turn()
    agent.fields["tool_choice"] = {"type": "tool", "name": "t0"}
    assert agent.send().action == "unchanged"
    agent.fields["tool_choice"] = {"type": "tool", "name": "x"}
    forced = agent.send()
    assert (forced.status, forced.action, forced.reads_as_sent) == (200, "rebased", True)


def compact(agent, keep=0):
    kept, agent.messages = agent.messages[len(agent.messages) - keep :], agent.messages[: len(agent.messages) - keep]
    agent.fields["compaction"] = {"type": "summarize"}
    summary = agent.send(text("So far."))
    del agent.fields["compaction"]
    block = summary.reply["content"]
    agent.messages = [{"role": "assistant", "content": block}, *(kept or [{"role": "user", "content": "Go on."}])]
    return block[0]


def test_after_compaction_the_blocks_changes_are_not_mistaken_for_the_clients(agent):
    agent.betas, agent.system = ["compact-2026-09-04"], "Be kind."
    agent.turn()
    agent.tools = [*agent.tools[:2], tool("x")]
    agent.system += "\n\nAlways answer in French."
    agent.turn()
    assert len(compact(agent)["tool_changes"]) == 2
    after = agent.turn()
    assert list(after.seen.offered) == ["t0", "t1", "x"] and "French" in after.said
    agent.tools = [*agent.tools[:2], tool("t2")]
    later = agent.turn()
    assert later.hits(after) and set(later.seen.offered) == {"t0", "t1", "t2"}


def test_a_rebase_after_compaction_keeps_declaring_what_the_block_names(world):
    agent = Agent(world, thinking=False)
    agent.betas = ["compact-2026-09-04"]
    agent.turn()
    agent.tools = [*agent.tools[:2], tool("x")]
    agent.turn()
    compact(agent)
    agent.turn()
    agent.system, agent.tools = "Another prompt.", agent.tools[:2]
    rebased = agent.turn()
    assert (rebased.action, set(rebased.seen.offered)) == ("rebased", {"t0", "t1"})


def test_insertions_among_the_turns_kept_behind_a_compaction_stay(agent):
    agent.betas = ["compact-2026-09-04"]
    agent.turn()
    agent.turn()
    agent.tools.append(tool("x"))
    agent.turn()
    agent.tools.pop()
    compact(agent, keep=4)
    agent.tools.append(tool("x"))
    after = agent.turn()
    assert [m["role"] for m in after.wire["messages"]].index("system") == 3
    assert len(after.attempts) == 1 and "x" in after.seen.offered


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "claude-sonnet-5"},
        {"fallbacks": [{"model": "claude-sonnet-5"}]},
        {"model": "claude-sonnet-5-5", "fallbacks": "default"},
    ],
)
def test_a_model_or_fallback_that_cannot_take_the_insertions_rebases(world, fields):
    agent = Agent(world, thinking=False)
    agent.betas = ["server-side-fallback-2026-07-01"]
    agent.turn()
    agent.tools.append(tool("x"))
    agent.turn()
    agent.fields |= fields
    switched = agent.turn()
    assert (switched.action, switched.reads_as_sent, len(switched.attempts)) == ("rebased", True, 1)


def test_dead_weight_is_dropped_once_but_never_under_bound_thinking(worlds):
    def actions(thinking):
        agent = Agent(worlds(), [tool("t0"), *(tool(f"big{n}", words=3000) for n in range(10))], thinking=thinking)
        agent.turn()
        agent.tools = agent.tools[:1]
        return [agent.turn().action for _ in range(8)]

    assert actions(thinking=False).count("rebased") == 1
    assert "rebased" not in actions(thinking=True)


def test_nearing_the_context_window_forces_a_rebase_even_under_thinking(worlds):
    agent = Agent(worlds(models={"claude-opus-5-6": {"context_window": 20_000}}))
    agent.turn()
    results = []
    for version in range(4):
        agent.tools[1] = tool("t1", version, words=1500)
        results.append(agent.turn())
    assert any("context window" in result.reason for result in results)


def test_odd_json_survives_a_rewrite(agent):
    schema = {"type": "object", "properties": {"cache_control": {"type": "string", "default": "\U0001f600"}}}
    agent.tools[1]["input_schema"] = schema
    agent.fields["unknown_field"] = {"b": [1, 10**30], "a": None}
    agent.messages[0]["content"] = [{"type": "future_block", "n": 10**30}, text("whole \U0001f600")]
    first = agent.turn({"type": "tool_use", "name": "t1", "input": {"cache_control": MARK}})
    agent.tools.append(tool("x") | {"input_schema": schema})
    second = agent.turn()
    assert second.action == "carried" and second.hits(first)
    assert second.wire["messages"][:2] == second.sent["messages"][:2]
    assert second.wire["unknown_field"] == agent.fields["unknown_field"]
    assert second.seen.offered["x"]["input_schema"] == second.seen.offered["t1"]["input_schema"] == schema


def test_lone_surrogates_are_rewritten_around_and_reach_the_upstream_unharmed(agent):
    agent.turn()
    agent.tools.append(tool("x") | {"description": "cut \ude00"})
    agent.messages.append({"role": "user", "content": "cut \ud83d, whole \U0001f600, spelled \\ud83d"})
    result = agent.send()
    wire = json.loads(result.attempts[0].raw)
    assert wire["messages"][-1]["content"][0]["tool"]["definition"] == agent.tools[-1]
    assert unmarked(wire["messages"][-2]) == unmarked(agent.messages[-1])


@pytest.mark.parametrize("thinking", [False, True])
def test_a_conversation_that_moves_up_from_an_older_model_is_ready_for_tool_changes(world, thinking):
    agent = Agent(world, model="claude-sonnet-4-6", thinking=False)
    on_the_older = agent.turn()
    agent.fields["model"], agent.thinking = "claude-opus-5-6", thinking
    moved = agent.turn()
    agent.tools.append(tool("added"))
    assert agent.turn().hits(moved)
    agent.fields["model"], agent.tools = "claude-sonnet-4-6", agent.tools[:-1]
    assert agent.turn().hits(on_the_older)
