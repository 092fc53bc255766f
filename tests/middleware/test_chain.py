"""Beside the SDK's retries and other middleware."""

import asyncio
from functools import partial

import anthropic
import httpx2
import pytest

from keepwarm.emulator import Reply
from tests.emulator.talk import INLINE
from tests.middleware.agent import ADDED, TOOLS, Agent, assert_kept_warm, connect, rows, upstream
from tests.middleware.test_calls import call, call_async

AT_ONCE = {"retry-after-ms": "1"}


@pytest.mark.parametrize("way", ["create", "stream"])
def test_the_sdks_retry_sends_the_same_bytes(way, emulator, ours, state):
    send = partial(call, connect(emulator, ours).messages, way)
    agent = Agent().run(send, TOOLS[:1])
    emulator.script(Reply.error(529, "Busy.", headers=AT_ONCE), Reply.error(429, "Slow.", headers=AT_ONCE))
    agent.run(send, TOOLS[1:])
    assert len({entry.raw for entry in emulator.requests[1:4]}) == 1
    assert_kept_warm([entry for entry in emulator.requests if entry.status == 200])
    assert [row.status for row in rows(state)] == [200, 529, 429, 200, 200, 200]


def test_errors_keep_their_types(emulator, ours, state):
    def unreachable(request):
        raise httpx2.ConnectError("down")

    emulator.script(Reply.error(400, "max_tokens: too many"))
    with pytest.raises(anthropic.BadRequestError, match="too many"):
        connect(emulator, ours).messages.create(**Agent().ask(ADDED), stream=True)
    with pytest.raises(anthropic.APIConnectionError):
        client = connect(emulator, ours, transport=httpx2.MockTransport(unreachable), max_retries=0)
        client.messages.create(**Agent().ask(ADDED))
    assert [row.status for row in rows(state)] == [400, 502]


@pytest.mark.parametrize("way", ["create", "stream"])
@pytest.mark.parametrize("kind", [anthropic.Anthropic, anthropic.AsyncAnthropic])
def test_a_rejected_addition_is_retried_without_it(kind, way, ours):
    emulator = upstream(rejected_betas=(INLINE,))
    messages = connect(emulator, ours, kind=kind, max_retries=0).messages
    if kind is anthropic.Anthropic:
        Agent().run(partial(call, messages, way), [ADDED])
    else:
        asyncio.run(Agent().run_async(partial(call_async, messages, way), [ADDED]))
    assert [(entry.status, entry.betas) for entry in emulator.requests] == [(400, {INLINE}), (200, set())]


def test_middleware_before_ours_sees_the_callers_request_and_after_it_the_wire(emulator, ours):
    seen = []

    def spy(request, call_next):
        response = call_next(request.copy())
        seen.append([tool["name"] for tool in request.json["tools"]])
        return response

    Agent().run(connect(emulator, spy, ours, spy).messages.create)
    assert_kept_warm(emulator.requests)
    assert seen[2:4] == [["a", "keepwarm_placeholder"], ["a", "b"]]


def test_ours_called_by_another_middleware(emulator, ours):
    Agent().run(connect(emulator, lambda request, call_next: ours.handle(request, call_next)).messages.create)
    assert_kept_warm(emulator.requests)


def test_a_later_middleware_may_answer_by_itself(emulator, ours):
    assert connect(emulator, ours, lambda *_: "cached").messages.create(**Agent().ask(ADDED)) == "cached"


@pytest.mark.parametrize("way", ["create", "stream"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("model", ["claude-opus-4-8", "claude-sonnet-5"])
def test_a_fallback_model_is_offered_the_current_tools(model, order, way, emulator, ours):
    emulator.responder = lambda _: Reply.tool_use("a")
    fallback = anthropic.BetaRefusalFallbackMiddleware([{"model": model}])
    send = partial(call, connect(emulator, *[fallback, ours][::order]).beta.messages, way)
    with anthropic.BetaFallbackState():
        agent = Agent().run(send, TOOLS[:2])
        emulator.script(Reply(stop_reason="refusal"))
        agent.run(send, TOOLS[2:])
    log = emulator.requests
    assert [(entry.status, entry.body["model"] == model) for entry in log] == [(200, False)] * 3 + [(200, True)] * 2
    assert [[*entry.offered.values()] for entry in log[3:]] == TOOLS[2:]
    if model == "claude-opus-4-8":
        assert_kept_warm(log[:3], TOOLS[:3])
        assert_kept_warm(log[3:], TOOLS[2:])


@pytest.mark.parametrize("way", ["create", "stream"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_resumed_turn_repeats_the_rewrite(order, way, emulator, ours):
    resume = anthropic.BetaAutoResumeMiddleware(max_resumes=1)
    send = partial(call, connect(emulator, *[resume, ours][::order]).beta.messages, way)
    agent = Agent().run(send, TOOLS[:1])
    emulator.script(Reply(Reply.text("Half", thinking="Hm.").content, "max_tokens"), Reply.tool_use("a"))
    agent.run(send, TOOLS[1:])
    resumed = emulator.requests.pop(2)
    assert (resumed.status, "token" in resumed.body["resumption"]) == (200, True)
    assert_kept_warm(emulator.requests)
