"""Real replies with a search in them."""

import json

import pytest

from keepwarm.engine import Call, Driver, Transport, Whole, run_blocking
from keepwarm.features.defer.paused_turns import Joiner
from keepwarm.features.defer.search_blocks import SearchHider
from keepwarm.stage.transport import run_now
from tests.defer.support import PATTERNS, Shopper, assembled, call, find_and_call, item, kinds, search

HIDDEN = ("server_tool_use", "tool_search_tool_result")


def recording(shared_data, name):
    lines = (shared_data / "search-recordings" / f"native-tool-search-{name}.jsonl").read_text(encoding="utf-8")
    return [*map(json.loads, lines.splitlines())]


def shown(*chunks):
    joiner, hider = Joiner(), SearchHider()
    last = len(chunks) - 1
    out = [hider.chunk(joiner.chunk(chunk, n == last), is_last=n == last) for n, chunk in enumerate(chunks)]
    return b"".join(out), hider.hidden


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_stream_cut_at_any_byte_gives_the_same_message(shared_data, newline):
    stream = recording(shared_data, "streaming")[0]["response"]["body"].encode().replace(b"\n", newline)
    whole = shown(stream)
    message = assembled(stream)
    assert assembled(whole[0]) == message | {"content": [b for b in message["content"] if b["type"] not in HIDDEN]}
    assert shown(*(stream[at : at + 1] for at in range(len(stream)))) == whole
    for at in range(0, len(stream), 1 if newline == b"\n" else 7):
        assert shown(stream[:at], stream[at:]) == whole


@pytest.mark.parametrize("name", ["streaming", "round-trip"])
def test_a_reply_goes_back_as_a_client_that_saw_the_search_sent_it(shared_data, worlds, name):
    engine, wires = worlds(defer=("*",)).engine, []
    for exchange in recording(shared_data, name):
        request, reply = exchange["request"]["body"], exchange["response"]["body"]
        tools = [{k: v for k, v in t.items() if k != "defer_loading"} for t in request["tools"] if "type" not in t]
        messages = [m | {"content": [b for b in m["content"] if b["type"] not in HIDDEN]} for m in request["messages"]]

        def send(wire, reply=reply):
            wires.append(json.loads(wire.body))
            return Whole.recorded(200, (reply if isinstance(reply, str) else json.dumps(reply)).encode())

        body = json.dumps(request | {"tools": tools, "messages": messages}).encode()
        assert b"tool_search" not in run_blocking(engine, Call(body, {}, "upstream", "anthropic"), send)[1]
        assert wires[-1]["messages"] == request["messages"]
        assert wires[-1]["tools"] == request["tools"]


def test_a_stream_without_a_search_passes_untouched():
    chunk = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":0}\n\n'
    assert SearchHider().chunk(Joiner().chunk(chunk, False), is_last=False) is chunk


def test_a_search_is_stored_before_the_client_sees_what_follows_it(worlds):
    world = worlds(defer=PATTERNS)
    shopper = Shopper(world, stream=True)
    shopper.send(*find_and_call(1))  # It leaves the responder in place.
    shopper.messages[0]["content"] = "hello"

    class EventByEvent(Transport):
        status, is_stream, at_end = 200, True, False

        async def send(self, wire):
            headers = {"x-api-key": "key", "anthropic-beta": ",".join(wire.betas)}
            self.events = iter(world.emulator.handle("POST", "/v1/messages", headers, wire.body).chunks)
            return self

        async def read_chunk(self):
            return next(self.events)

    body = json.dumps(shopper.request() | {"stream": True}).encode()
    driver = Driver(
        world.engine, Call(body, {"x-api-key": "key"}, world.settings.upstream, "anthropic"), EventByEvent()
    )
    run_now(driver.start())
    while b'"tool_use"' not in run_now(driver.next_chunk()):
        pass
    # The process dies here, and the client goes on with what it has seen.
    content = [block for block in world.emulator.requests[-1].reply["content"] if block["type"] not in HIDDEN]
    result = {"type": "tool_result", "tool_use_id": content[-1]["id"], "content": "ok"}
    shopper.messages += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]
    world.restart()
    later = shopper.turn(call(item(1)))
    assert kinds(later.wire["messages"][1]["content"]) == ["thinking", *HIDDEN, "thinking", "tool_use"]
    assert len(later.attempts) == 1


@pytest.mark.parametrize(("asked", "sent"), [(None, "box"), ({"skills": []}, {"skills": [], "id": "box"})])
def test_a_resumption_stays_in_the_container_and_within_a_thinking_budget(asked, sent):
    joiner, use = Joiner(), search("item1", id="s")
    paused = {
        "content": [use],
        "stop_reason": "pause_turn",
        "container": {"id": "box"},
        "usage": {"output_tokens": 900},
    }
    joiner.whole(json.dumps(paused).encode())
    request = {"max_tokens": 1500, "thinking": {"budget_tokens": 1024}, "container": asked}
    resumed = json.loads(joiner.resumption(json.dumps(request | {"messages": [{"role": "user"}]}).encode()))
    assert (resumed["container"], resumed["max_tokens"]) == (sent, 1025)
    assert resumed["messages"][-1] == {"role": "assistant", "content": [use]}
