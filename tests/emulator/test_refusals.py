import json

import pytest

from keepwarm.emulator import Emulator, Reply
from tests.emulator.talk import (
    BINDING,
    BY_REFERENCE,
    CLEAR_AT,
    EFFORT,
    HI,
    HOUR,
    INLINE,
    MARK,
    MCP,
    THREADS,
    TOOLS,
    Talk,
    add,
    assistant,
    define,
    loads,
    remove,
    result,
    system,
    text,
    tool,
    use,
    user,
)

SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
PAUSED = assistant(SEARCH, {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []})
LOW = system(output_config={"effort": "low"})
COMPUTER = {"type": "computer_20250124", "name": "computer"}
TOOLSET = {"type": "mcp_toolset", "mcp_server_name": "s"}


@pytest.mark.parametrize(
    ("messages", "fields", "message"),
    [
        ([HI], {"max_tokens": None}, "max_tokens: Field required"),
        ([HI], {"max_tokens": 10**6}, "maximum allowed number of output tokens"),
        ([HI], {"max_tokens": 0, "stream": True}, "0 cannot be used with stream"),
        ([HI], {"tool_choice": {"type": "any"}}, "not supported for this model"),
        ([HI], {"model": "claude-opus-5", "tool_choice": {"type": "tool", "name": "later"}}, "'later' not found"),
        ([HI], {"thinking": {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "error"}}}, "Extra"),
        ([HI], {"system": [text("a", MARK)] * 4}, "A maximum of 4 blocks with cache_control may be provided. Found 5."),
        ([HI], {"system": [text("a", MARK), text("b", HOUR)]}, "system.1.cache_control.ttl: a ttl='1h'"),
        ([HI], {"system": [text("a", MARK | {"scope": "global"})]}, "system.0.cache_control.ephemeral.scope: Extra"),
        ([user(text("hi", HOUR))], {}, "top-level ttl differs"),
        ([HI], {"tools": [tool("a"), tool("a")]}, "must be unique"),
        ([HI], {"tools": [tool("a b")]}, "tools.0.custom.name: String should match"),
        ([HI], {"tools": [{"name": "a", "input_schema": {}}]}, "tools.0.custom.input_schema.type: Field required"),
        ([HI], {"tools": TOOLS[1:]}, "All tools cannot be deferred"),
        ([HI], {"tools": [tool("a"), TOOLS[1] | {"cache_control": MARK}]}, "both defer_loading=true and cache_control"),
        ([HI], {"model": "claude-opus-5", "tools": [tool(f"t{n}", strict=True) for n in range(21)]}, "strict tools"),
        ([HI], {"tools": [TOOLSET], "betas": [MCP]}, "not in mcp_servers"),
        ([HI, assistant("Well")], {}, "prefill"),
        ([user("word " * 300_000)], {"model": "claude-haiku-4-5"}, "prompt is too long"),
        ([user("")], {}, "must be non-empty"),
        ([HI, assistant(use(1)), HI], {}, "without `tool_result` blocks immediately after: toolu_1"),
        ([HI, assistant(use(1)), user("first", result(1))], {}, "without `tool_result` blocks"),
        ([user(result(1))], {}, "unexpected `tool_use_id`"),
        ([HI, *loads("gone")], {}, "Tool reference 'gone' not found in available tools"),
        (
            [HI, assistant(use(1)), user(result(1, [text("x"), {"type": "tool_reference", "tool_name": "a"}]))],
            {},
            "mixed",
        ),
        ([system("x"), HI], {}, "messages.0: use the top-level 'system'"),
        ([HI, assistant("a"), system("x")], {}, "messages.2: role 'system' must follow"),
        ([HI, system("x"), system("y"), HI], {}, "messages.2: role 'system' must precede"),
        ([HI, system()], {}, "at least one block"),
        ([HI, system(use(1))], {}, "supports text, tool_addition, and tool_removal blocks only"),
        ([HI, system("x")], {"model": "claude-sonnet-4-6"}, "role 'system' is not supported on this model"),
        ([HI, system(add("later"))], {"model": "claude-sonnet-5"}, "tool_removal is not supported on this model"),
        ([HI, system(add("later"))], {"betas": []}, "requires a tool-change beta"),
        ([HI, system(define(tool("b")))], {"betas": [BY_REFERENCE]}, "'tool_definition' requires"),
        ([HI, system(remove("x"))], {}, "messages.1.content.0: tool_addition/tool_removal references unknown tool 'x'"),
        ([HI, system(define(COMPUTER))], {}, "cannot be defined inline"),
        ([HI, system(define({"type": "bash_20250124", "name": "a"}))], {}, "held by another kind"),
        ([HI, system(define(tool("b", description="x" * 2**22)))], {}, "exceed"),
        ([HI, system(define(tool("b", cache_control=MARK)) | {"cache_control": MARK})], {}, "not on both"),
        ([HI, PAUSED, system(remove("a"))], {}, "paused assistant turn"),
        ([HI, assistant(SEARCH, use(1)), user(result(1)), system("x")], {}, "unanswered"),
        ([HI, LOW], {}, "messages.1.output_config: Extra inputs"),
        ([HI, LOW], {"betas": [EFFORT], "model": "claude-opus-4-8"}, "supports per-turn effort"),
        ([HI, LOW], {"betas": [EFFORT], "thinking": {"type": "disabled"}}, "thinking is disabled"),
        ([HI, system("x", clear_at="never")], {}, "messages.1.clear_at: Extra inputs"),
        ([HI, system(text("x", MARK), clear_at="next_user_message")], {"betas": [CLEAR_AT]}, "not permitted on a turn"),
        ([HI, system(add("a"), clear_at="next_user_message")], {"betas": [CLEAR_AT, INLINE]}, "text blocks only"),
    ],
)
def test_refused_without_a_trace(messages, fields, message):
    talk = Talk()
    talk.script(Reply.text("kept"))
    entry = talk.send(*messages, **fields)
    assert (entry.status, talk.response.json()["error"]["type"]) == (400, "invalid_request_error")
    assert message in entry.error
    after = talk.send()
    assert (after.reply["content"][0]["text"], after.usage.read) == ("kept", 0)


@pytest.mark.parametrize(
    ("messages", "fields"),
    [
        ([HI, PAUSED], {}),
        ([HI, PAUSED, system("x")], {}),
        ([HI, assistant(SEARCH, use(1)), user(result(1)), system(remove("a"))], {}),
        ([HI, assistant("Well")], {"model": "claude-haiku-4-5"}),
        ([HI, assistant("a"), LOW, HI], {"betas": [EFFORT]}),
        ([HI, system(add("computer"))], {"tools": [tool("a"), COMPUTER | {"defer_loading": True}]}),
        ([user({"type": "hologram", "content": 3, "name": []})], {"new_field": {}, "model": "claude-next"}),
    ],
)
def test_accepted(messages, fields):
    assert Talk().send(*messages, **fields).error is None


def test_platforms_refuse_what_they_lack():
    vertex = Talk("vertex")
    assert vertex.send(HI, system(add("later")), betas=[BY_REFERENCE]).status == 200
    assert vertex.send(HI, system(define(tool("b"))), betas=[INLINE, BY_REFERENCE]).status == 400
    assert "diagnostics" in vertex.send(diagnostics={}).error
    vertex.send(thread={"type": "create"}, betas=[THREADS])
    assert vertex.response.json()["error"]["details"] == {"error_code": "thread_unsupported_request"}
    assert f"Unexpected value(s) `{INLINE}`" in Talk(rejected_betas=(INLINE,)).send().error


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b"\xff", b'{"a": "\\ud800"}', b"[" * 100_000])
def test_unreadable_bodies(body):
    assert Emulator().handle("POST", "/v1/messages", {"x-api-key": "k"}, body).status == 400


RICH = {
    "model": "claude-opus-5-5",
    "max_tokens": 9,
    "stream": True,
    "system": [text("s", MARK)],
    "tools": [*TOOLS, TOOLSET | {"default_config": {"defer_loading": True}, "configs": {"x": {"enabled": True}}}],
    "mcp_servers": [{"name": "s"}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "error"}},
    "output_config": {"effort": "low", "format": {"type": "json_schema"}},
    "context_management": {
        "edits": [
            {
                "type": "clear_tool_uses_20250919",
                "keep": {"type": "tool_uses", "value": 0},
                "trigger": {"type": "tool_uses", "value": 0},
            }
        ]
    },
    "diagnostics": {"previous_message_id": "m"},
    "fallbacks": [{"model": "claude-opus-5", "max_tokens": 5}],
    "messages": [
        assistant({"type": "compaction", "content": "so far", "signature": "s", "tool_changes": [add("later")]}),
        user({"type": "document", "source": {"type": "text", "data": "d"}, "citations": {"enabled": True}}),
        system(
            define(tool("b")),
            remove("a"),
            {"type": "tool_removal", "tool": {"type": "mcp_tool_reference", "server_name": "s", "name": "x"}},
        ),
        assistant(
            {"type": "mcp_tool_listing", "mcp_server_name": "s", "tools": [tool("x")]},
            SEARCH,
            {
                "type": "tool_search_tool_result",
                "tool_use_id": "srvtoolu_1",
                "content": {"tool_references": [{"type": "tool_reference", "tool_name": "later"}]},
            },
        ),
        *loads("later"),
        LOW,
    ],
}
RICH_HEADERS = {
    "x-api-key": "k",
    "anthropic-beta": f"{INLINE},{MCP},{BINDING},{EFFORT},server-side-fallback-2026-07-01",
}
ODD = [None, 0, 1.5, True, "", "x", "text", "tool", "directive", "tool_result", [], [1], [{}], {}, {"type": "x"}, ...]


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key)
        yield from places(item, (*path, key))


def test_no_wrong_or_missing_value_crashes_it():
    emulator = Emulator(log_limit=0)
    assert emulator.handle("POST", "/v1/messages", RICH_HEADERS, json.dumps(RICH).encode()).status == 200
    for *parents, key in places(RICH):
        for odd in ODD:
            body = holder = json.loads(json.dumps(RICH))
            for parent in parents:
                holder = holder[parent]
            if odd is ...:
                del holder[key]
            else:
                holder[key] = odd
            assert emulator.handle("POST", "/v1/messages", RICH_HEADERS, json.dumps(body).encode()).status in (200, 400)
