import pytest

from keepwarm.emulator import Reply
from tests.emulator.talk import (
    HI,
    INLINE,
    MARK,
    MCP,
    THREADS,
    TOOLS,
    Talk,
    add,
    assistant,
    define,
    echo,
    loads,
    remove,
    system,
    text,
    tool,
    user,
)

NEW_A = tool("a", description="New.")


@pytest.mark.parametrize(
    ("messages", "offered"),
    [
        ([], [TOOLS[0]]),
        (loads("later"), TOOLS),
        ([system(add("later"), remove("a"))], [TOOLS[1]]),
        ([system(define(NEW_A | {"cache_control": MARK}), remove("a"), add("a"))], [NEW_A]),
        ([system(define(tool("b", defer_loading=True)))], [TOOLS[0]]),
        ([system(remove("later")), *loads("later")], [TOOLS[0]]),
    ],
)
def test_offered(messages, offered):
    assert list(Talk().send(HI, *messages).offered.values()) == offered


def test_system_messages_can_be_ignored_silently():
    talk = Talk(ignores_system_messages=True)
    plain, entry = talk.send(), talk.send(HI, system("Note.", remove("a")))
    assert (entry.usage.prompt, list(entry.offered)) == (plain.usage.prompt, ["a"])
    talk, model = Talk(), "claude-sonnet-5"
    assert talk.send(HI, system("Note."), model=model).usage.prompt == talk.send(model=model).usage.prompt


def test_the_script_comes_first_then_the_responder_then_a_plain_answer():
    talk, reply = Talk(), Reply.tool_use("a", {"x": 1})
    talk.script(reply, reply)
    talk.responder = lambda request: Reply.text(request["model"])
    first, second = talk.send().reply, talk.send().reply
    assert first["stop_reason"] == "tool_use"
    assert first["content"][0]["id"] != second["content"][0]["id"]
    assert talk.send().reply["content"] == [text("claude-opus-5-6")]
    talk.responder = None
    assert [b["type"] for b in talk.send(thinking={"type": "adaptive"}).reply["content"]] == ["thinking", "text"]


def test_a_prewarm_writes_the_cache_and_leaves_the_script():
    talk = Talk()
    talk.script(Reply.text("kept"))
    warm, then = talk.send(max_tokens=0), talk.send()
    assert (warm.reply["content"], warm.reply["stop_reason"], warm.usage.output) == ([], "max_tokens", 0)
    assert (then.reply["content"], then.usage.read) == ([text("kept")], warm.usage.written)


@pytest.mark.parametrize(
    ("kind", "arguments", "found"),
    [
        ("regex", {"pattern": "^GET_.*er$"}, ["get_weather"]),
        ("regex", {"pattern": "_", "limit": 1}, ["get_weather"]),
        ("regex", {"pattern": "("}, []),
        ("bm25", {"query": "which city"}, ["send_mail"]),
        ("bm25", {"query": "zebra"}, []),
    ],
)
def test_server_side_search(kind, arguments, found):
    name, talk = f"tool_search_tool_{kind}", Talk()
    schema = {"type": "object", "properties": {"to": {"description": "A city."}}}
    tools = [
        {"type": f"{name}_20251119", "name": name},
        tool("get_weather", defer_loading=True),
        tool("send_mail", defer_loading=True, input_schema=schema),
    ]
    talk.script(
        Reply([{"type": "server_tool_use", "name": name, "input": arguments}, {"type": "thinking"}, text("Ok")])
    )
    assert list(talk.send(HI, echo(talk.send(tools=tools)), HI, tools=tools).offered) == [name, *found]


def test_an_mcp_listing_is_pinned_by_echoing_or_copying_it():
    talk, toolset = Talk(), {"type": "mcp_toolset", "mcp_server_name": "s"}
    fields = {
        "tools": [toolset],
        "betas": [MCP, INLINE],
        "mcp_servers": [{"name": "s"}],
        "thinking": {"type": "adaptive"},
    }
    talk.listings["s"] = [tool("x")]
    first = talk.send(**fields)
    listing, *rest = first.reply["content"]
    assert (listing["tools"], first.offered) == ([tool("x")], {"mcp:s": toolset})

    talk.listings["s"] = [tool("y")]
    echoed = talk.send(HI, echo(first), HI, **fields)
    assert (echoed.usage.read, echoed.reply["content"][0]["type"]) == (first.usage.cached, "thinking")
    assert talk.send(HI, assistant(*rest), HI, **fields | {"tools": [toolset | {"tools": [tool("x")]}]}).usage.read
    assert "`tools` differ" in talk.send(HI, assistant(*rest), HI, **fields).error
    removal = {"type": "tool_removal", "tool": {"type": "mcp_toolset_reference", "server_name": "s"}}
    assert talk.send(HI, system(removal), **fields).offered == {}


def test_a_refusal_falls_back_to_another_model_and_cache():
    talk = Talk()
    fields = {"fallbacks": [{"model": "claude-sonnet-4-6"}], "betas": ["server-side-fallback-2026-07-01", INLINE]}
    talk.send(**fields)
    talk.script(Reply(stop_reason="refusal"), Reply.text("Yes."))
    reply = talk.send(**fields).reply
    assert (reply["model"], [b["type"] for b in reply["content"]]) == ("claude-sonnet-4-6", ["fallback", "text"])
    passes = [(step["type"], step["cache_read_input_tokens"] > 0) for step in reply["usage"]["iterations"]]
    assert passes == [("message", True), ("fallback_message", False)]
    assert talk.send(HI, system(remove("a")), **fields).status == 400


def test_threads():
    talk = Talk()

    def go_on(entry, **more):
        thread = {"type": "continue", "previous_message_id": entry.reply["id"]}
        fields = {"tools": None, "system": None, "betas": [THREADS, INLINE], "thread": thread}
        entry = talk.send(user("more"), system(add("later")), **fields | more)
        return talk.response.json()["error"].get("details", {}).get("error_code") if entry.error else entry

    first = talk.send(thread={"type": "create"}, betas=[THREADS, INLINE])
    assert go_on(first, betas=[THREADS]) == "thread_fingerprint_mismatch"
    assert go_on(first, key="another") == "thread_not_found"
    assert go_on(first, tools=TOOLS) is None
    second = go_on(first)
    assert (second.usage.read, list(second.offered)) == (first.usage.cached, ["a", "later"])
    assert go_on(first) == "thread_already_continued"
    talk.advance(300)
    assert go_on(second) == "thread_not_found"


@pytest.mark.parametrize(
    ("messages", "change", "reason"),
    [
        ([HI, assistant("a"), HI], {}, None),
        ([HI], {"model": "claude-opus-5"}, "model_changed"),
        ([HI], {"tools": [*TOOLS, tool("b")]}, "tools_changed"),
        ([HI], {"system": "Other."}, "system_changed"),
        ([user("hello")], {}, "messages_changed"),
        ([HI], {"betas": []}, "unavailable"),
        ([HI], {"key": "another"}, "previous_message_not_found"),
    ],
)
def test_diagnostics(messages, change, reason):
    talk = Talk()
    first = talk.send(diagnostics={"previous_message_id": None}).reply
    found = talk.send(*messages, diagnostics={"previous_message_id": first["id"]}, **change).reply["diagnostics"]
    assert (found and found["cache_miss_reason"]["type"]) == reason


@pytest.mark.parametrize("limit", [0, 2])
def test_the_log_can_be_bounded(limit):
    talk = Talk(log_limit=limit)
    for number in range(5):
        talk.handle("GET", f"/{number}", {}, b"")
    assert [entry.path for entry in talk.requests] == ["/3", "/4"][:limit]


def test_a_resumption_must_repeat_the_paused_request():
    talk = Talk()
    talk.script(Reply([text("Half")], "max_tokens"))
    paused = talk.send(HI, resumption={"type": "enabled"})
    resumption = {"type": "enabled", "token": paused.reply["stop_details"]["resumption"]["token"]}
    assert talk.send(HI, echo(paused), resumption=resumption).status == 200
    assert "differs" in talk.send(HI, echo(paused), resumption=resumption, system="Other.").error
    assert "not valid" in talk.send(HI, echo(paused), resumption=resumption | {"token": "x"}).error
