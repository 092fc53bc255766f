"""Each way of calling the SDK."""

import asyncio
import copy
import gzip
import json
import logging
from functools import partial

import anthropic
import httpx2
import pydantic
import pytest

import keepwarm
from keepwarm.emulator import Reply
from tests.clients.support import gateway
from tests.emulator.talk import INLINE, LONG, MARK, tool
from tests.middleware.agent import ADDED, MODEL, TOOLS, Agent, assert_kept_warm, connect, rows, upstream

WAYS = ["create", "stream", "raw", "streaming_response", "parse"]


def call(messages, way, /, **request):
    if way == "stream":
        with messages.stream(**request) as stream:
            return stream.get_final_message()
    if way == "streaming_response":
        with messages.with_streaming_response.create(**request) as response:
            return response.parse()
    if way == "raw":
        return messages.with_raw_response.create(**request).parse()
    return getattr(messages, way)(**request)


async def call_async(messages, way, /, **request):
    if way == "stream":
        async with messages.stream(**request) as stream:
            return await stream.get_final_message()
    if way == "streaming_response":
        async with messages.with_streaming_response.create(**request) as response:
            return await response.parse()
    if way == "raw":
        return await (await messages.with_raw_response.create(**request)).parse()
    return await getattr(messages, way)(**request)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("beta", [False, True])
@pytest.mark.parametrize("kind", [anthropic.Anthropic, anthropic.AsyncAnthropic])
def test_tool_changes_keep_the_cache_and_are_accounted(kind, beta, way, emulator, ours, state):
    client = connect(emulator, ours, kind=kind)
    messages = client.beta.messages if beta else client.messages
    if kind is anthropic.Anthropic:
        Agent().run(partial(call, messages, way))
    else:
        asyncio.run(Agent().run_async(partial(call_async, messages, way)))
    assert_kept_warm(emulator.requests)
    assert [(row.action, row.status, row.usage) for row in rows(state)] == [
        (action, 200, entry.usage) for action, entry in zip(["new"] + ["carried"] * 3, emulator.requests, strict=True)
    ]


def test_without_it_the_same_agent_is_refused(emulator):
    with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
        Agent().run(connect(emulator).messages.create)


def test_a_raw_stream_has_our_headers_and_the_upstreams_bytes_though_compressed(emulator, ours, state):
    sent = []

    def compressing(request):
        response = emulator.handle("POST", "/v1/messages", request.headers, request.content)
        sent.append(response.body)
        headers = {**response.headers, "content-encoding": "gzip"}
        return httpx2.Response(200, headers=headers, stream=httpx2.ByteStream(gzip.compress(response.body)))

    messages = connect(emulator, ours, transport=httpx2.MockTransport(compressing)).messages
    with messages.with_streaming_response.create(**Agent().ask(ADDED), stream=True) as response:
        assert b"".join(response.iter_bytes()) == sent[0]
    assert response.elapsed.total_seconds() > 0
    assert response.request_id
    [row] = rows(state)
    assert (response.headers["keepwarm-action"], response.headers["keepwarm-conversation"]) == ("new", row.conversation)
    assert row.usage == emulator.requests[0].usage


def test_parse_still_gives_the_typed_output(emulator, ours):
    class Answer(pydantic.BaseModel):
        count: int

    emulator.script(Reply.text('{"count": 3}'))
    reply = connect(emulator, ours).messages.parse(**Agent().ask(ADDED), output_format=Answer)
    assert reply.parsed_output == Answer(count=3)


def test_counts_and_batch_items_are_rewritten_and_leave_no_trace(emulator, ours, state):
    messages = connect(emulator, ours).messages
    ask = Agent().run(messages.create, TOOLS[:1]).ask(ADDED)
    counted = messages.count_tokens(**{key: value for key, value in ask.items() if key != "max_tokens"})
    batch = messages.batches.create(requests=[{"custom_id": "one", "params": ask}])
    [item] = messages.batches.results(batch.id)
    assert item.result.message.usage.cache_read_input_tokens == emulator.requests[0].usage.cached
    assert len(rows(state)) == 1
    messages.create(**ask)
    assert counted.input_tokens == emulator.requests[-1].usage.prompt


def test_other_endpoints_pass(emulator, ours, state):
    assert connect(emulator, ours).models.retrieve(MODEL).id == MODEL
    assert rows(state) == []


@anthropic.beta_tool
def a() -> str:
    """Runs a."""
    return "ok"


@anthropic.beta_tool
def b() -> str:
    """Runs b."""
    return "ok"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("thread", [{}, {"thread": False}])
def test_the_tool_runner(thread, stream, emulator, ours, state):
    emulator.script(Reply.tool_use("a", thinking="Hm."), Reply.tool_use("b", thinking="Hm."), Reply.text("Done."))
    ask = Agent().ask([a]) | thread | {"betas": [INLINE], "stream": stream}
    runner = connect(emulator, ours).beta.messages.tool_runner(**ask)
    for number, _ in enumerate(runner):
        if number == 0:
            runner.add_tools(b)
    assert [(e.status, list(e.offered)) for e in emulator.requests] == [(200, ["a"]), *[(200, ["a", "b"])] * 2]
    assert len({row.conversation for row in rows(state)}) == 1
    assert ["thread" in entry.body for entry in emulator.requests] == [not thread] * 3
    assert (emulator.requests[1].usage.read > 0) == bool(thread)  # a thread cannot be given the placeholder


def test_a_runner_that_takes_over_a_rewritten_conversation_falls_back_from_threads(emulator, ours):
    client = connect(emulator, ours)
    agent = Agent().run(client.messages.create, TOOLS[:2])
    emulator.script(Reply.text("Done."))
    assert client.beta.messages.tool_runner(**agent.ask([a])).until_done().content[0].text == "Done."
    assert "thread" not in emulator.requests[-1].body
    assert emulator.requests[-1].usage.read == emulator.requests[-2].usage.cached


def test_generators_and_extras_arrive_and_the_callers_objects_stay_as_they_were(emulator, ours):
    client = connect(emulator, ours, default_headers={"Anthropic-Beta": "mine-2026-01-01"})
    agent = Agent(extra_body={"novel": {"big": 2**70, "é": [1.5]}}, extra_headers={"X-Trace": "1"})
    agent.fields["system"] = [{"type": "text", "text": LONG, "cache_control": dict(MARK)}]
    for tools in TOOLS:
        ask = agent.ask(tools)
        before = copy.deepcopy(ask)
        reply = client.messages.create(**ask | {"tools": iter(tools), "messages": (m for m in agent.messages)})
        assert ask == before
        agent.hear(reply.content)
    assert_kept_warm(emulator.requests)
    last = emulator.requests[-1]
    assert (last.body["novel"], last.headers["x-trace"]) == ({"big": 2**70, "é": [1.5]}, "1")
    assert last.betas == {"mine-2026-01-01", INLINE}
    assert client.default_headers["Anthropic-Beta"] == "mine-2026-01-01"


@pytest.mark.parametrize("value", [float("nan"), [{"a": [float("inf")]}], b"output", {b"key": 1}, object()])
def test_a_value_that_json_lacks_is_the_sdks_own_error(value, emulator, ours):
    with pytest.raises((ValueError, TypeError), match=r"not JSON (compliant|serializable)|keys must be"):
        connect(emulator, ours).messages.create(**Agent().ask(ADDED), extra_body={"x": value})
    assert emulator.requests == []


def test_derived_clients_continue_the_conversation_and_another_key_does_not(emulator, ours, state):
    client, agent = connect(emulator, ours), Agent()
    for number, tools in enumerate(TOOLS, start=1):
        agent.run(client.with_options(timeout=number).messages.create, [tools])
    assert_kept_warm(emulator.requests)
    agent.run(client.with_options(api_key="other").messages.create, TOOLS[:1])
    assert b"New." not in emulator.requests[-1].raw
    assert rows(state)[-1].conversation != rows(state)[0].conversation


def test_the_side_request_header_stays_in_the_process(emulator, ours):
    client = connect(emulator, ours, default_headers={"Keepwarm-Side-Request": "1"})
    client.messages.create(**Agent().ask(ADDED))
    assert "keepwarm-side-request" not in emulator.requests[0].headers


def test_a_body_given_as_bytes_passes_unless_a_policy_must_check_it(emulator, ours, state):
    body = json.dumps(Agent().ask([tool("rm")])).encode()
    connect(emulator, ours).post("/v1/messages", content=body, cast_to=object)
    guarded = connect(emulator, keepwarm.Middleware(state=state, policy={"rules": [{"action": "deny", "name": "rm"}]}))
    with pytest.raises(anthropic.BadRequestError, match="policy cannot check"):
        guarded.post("/v1/messages", content=body, cast_to=object)
    assert [entry.raw for entry in emulator.requests] == [body]


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_for_the_bare_http_response_is_accounted(emulator, ours, state, stream):
    body = Agent(stream=stream).ask(TOOLS[0])
    response = connect(emulator, ours).post("/v1/messages", body=body, cast_to=httpx2.Response, stream=stream)
    assert b"tool_use" in response.read() and response.headers["keepwarm-action"] == "new"
    assert [row.usage for row in rows(state)] == [emulator.requests[0].usage]


def test_an_unknown_upstream_is_named_once_and_gets_nothing_inserted(emulator, ours, caplog):
    Agent().run(connect(emulator, ours, base_url="http://127.0.0.1:9").messages.create, TOOLS[:1] * 2)
    assert [entry.body["tools"] for entry in emulator.requests] == TOOLS[:1] * 2
    assert ["unknown upstream" in r.message for r in caplog.records if r.levelno >= logging.WARNING] == [True]


def test_a_conversation_moves_between_the_gateway_and_the_middleware(state, tmp_path):
    emulator, agent = upstream(), Agent()
    with gateway(emulator, tmp_path) as url:
        agent.run(anthropic.Anthropic(base_url=url).messages.create, TOOLS[:2])
    direct = f"http://{emulator.requests[0].headers['host']}"
    client = connect(emulator, keepwarm.Middleware(state=state, platform="anthropic"), base_url=direct)
    agent.run(client.messages.create, TOOLS[2:])
    assert_kept_warm(emulator.requests)
