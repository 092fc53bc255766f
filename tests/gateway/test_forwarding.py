import gzip
import json
import logging
import threading
import zlib

import anthropic
import brotli
import pytest

from keepwarm.emulator import Reply
from tests.gateway.support import HEADERS, HELLO, PING, error_of, until
from tests.support.world import INLINE, Agent, World, tool, unmarked

try:
    from compression import zstd
except ImportError:
    from backports import zstd

CODECS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "br": lambda b: brotli.compress(b, quality=1),
    "zstd": zstd.compress,
}


@pytest.mark.parametrize("streaming", [False, True])
def test_the_sdk_keeps_its_cache_under_either_credential_header(gateway, upstream, streaming):
    agent, usages = Agent(gateway), []
    for turn, headers in enumerate(({"x-api-key": "k", "Authorization": anthropic.omit}, {})):
        agent.tools.append(tool(f"new{turn}"))
        upstream.emulator.script(Reply.text("Done.", thinking="Hm."))
        with anthropic.Anthropic(base_url=gateway.url, max_retries=0, api_key="k", default_headers=headers) as client:
            if streaming:
                with client.messages.stream(**agent.request()) as stream:
                    message = stream.get_final_message()
            else:
                message = client.messages.create(**agent.request())
        agent.messages += [{"role": "assistant", "content": message.to_dict()["content"]}, agent.messages[0]]
        usages.append(message.usage)
    assert usages[1].cache_read_input_tokens == usages[0].cache_creation_input_tokens > 0
    assert [(s.headers["x-api-key"], s.headers["authorization"]) for s in upstream.seen] == [
        ("k", None),
        (None, "Bearer k"),
    ]
    row = gateway.last_row()
    assert (row.action, row.output_tokens) == ("carried", usages[1].output_tokens)
    assert 0 < row.first_token_ms <= row.total_ms


@pytest.mark.parametrize("order", [sorted, list, lambda names: sorted(names, key=lambda name: name != "messages")])
def test_a_long_history_arrives_whole_around_what_is_carried(tmp_path, order):
    with World(tmp_path, "gateway") as world:
        agent, before = Agent(world, thinking=False), None
        agent.result_words = 2000
        for turn in range(24):
            agent.tools[-1] = tool("last", turn // 3)
            request = agent.request()
            world.emulator.script(Reply.tool_use("t0"))
            result = world.post({name: request[name] for name in order(request)})
            theirs = [unmarked(message) for message in result.wire["messages"] if message["role"] != "system"]
            assert theirs == [*map(unmarked, request["messages"])]
            assert before is None or result.hits(before)
            agent.take(before := result)
        assert result.inserted[-1]["content"][-1]["tool"]["definition"] == agent.tools[-1]


def test_response_headers_and_the_log_line(gateway, caplog):
    caplog.set_level(logging.INFO, "keepwarm")
    agent = Agent(gateway, key="sk-secret")
    first = agent.turn()
    agent.tools.append(tool("refund"))
    second = agent.turn()
    assert (first.action, second.action, second.conversation) == ("new", "carried", first.conversation)
    assert "the tool refund was added" in second.reason
    _, line = caplog.messages
    assert line.startswith(f"200 {first.conversation} claude-opus-5-6 read {second.usage.read:,} written ")
    assert line.endswith(f"carried: {second.reason}")


def test_headers_pass_both_ways(gateway, upstream):
    theirs = {"request-id": "req_1", "anthropic-ratelimit-unified-status": "allowed", "set-cookie": "a=b"}
    upstream.script.append(lambda h: h.reply(headers=theirs))
    ours = {"anthropic-beta": "other-1", "x-new": "1", "connection": "x-hop", "x-hop": "1", "keepwarm-token": "t"}
    response = gateway.ask(Agent(gateway).request(), HEADERS | ours, "/v1/messages?beta=true")
    gateway.ask()
    seen, later = upstream.seen
    assert theirs.items() <= {k.lower(): v for k, v in response.headers.items()}.items()
    assert (seen.path, seen.headers["anthropic-beta"]) == ("/v1/messages?beta=true", f"other-1,{INLINE}")
    assert [seen.headers[name] for name in ("x-new", "x-hop", "keepwarm-token")] == ["1", None, None]
    assert later.headers["cookie"] is None


@pytest.mark.parametrize(
    "extra", [{"connection": "Upgrade", "upgrade": "h2c"}, {"x-title": "caf\xe9"}, {"expect": "100-continue"}]
)
def test_headers_that_some_clients_add(gateway, extra):
    assert gateway.ask(HELLO, HEADERS | extra).status == 200


def test_a_chunked_request(gateway, upstream):
    body = json.dumps(HELLO).encode()
    assert gateway.ask(iter([body[:9], body[9:]])).status == 200
    assert upstream.seen[0].body == body


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("GET", "/v1/models?limit=1&q=a%2Fb+c", None),
        ("HEAD", "/api/hello", None),
        ("POST", "/v1/files", b"\xff" * 300_000),
    ],
    ids=["get", "head", "upload"],
)
def test_other_paths_pass_through(gateway, upstream, method, path, body):
    packed = gzip.compress(b"answer")
    upstream.script.append(lambda h: h.reply(packed, 201, {"content-encoding": "gzip"}))
    response = gateway.ask(body, HEADERS, path, method)
    (seen,) = upstream.seen
    assert (seen.method, seen.path, seen.body, seen.headers["x-api-key"]) == (method, path, body or b"", "sk-secret")
    assert (response.status, response.body) == (201, packed * (method != "HEAD"))
    assert (response.headers["content-encoding"], response.headers["keepwarm-action"]) == ("gzip", "passed")


@pytest.mark.parametrize("encoding", CODECS)
def test_compressed_bodies(gateway, upstream, encoding):
    headers, plain = HEADERS | {"content-encoding": encoding}, CODECS[encoding](json.dumps(HELLO).encode())
    request = Agent(gateway, system="x" * 3_000_000, markers="system top").request()
    upstream.script += [lambda h: h.reply()] * 2
    for body in (plain, CODECS[encoding](json.dumps(request).encode())):
        assert gateway.ask(body, headers).headers["keepwarm-action"] == "new"
    untouched, rewritten = upstream.seen
    assert (untouched.body, untouched.headers["content-encoding"]) == (plain, encoding)
    assert (json.loads(rewritten.body)["system"], rewritten.headers["content-encoding"]) == (request["system"], None)


def test_a_compressed_reply_is_still_accounted(gateway, upstream):
    upstream.script.append(lambda h: h.reply(gzip.compress(h.emulated().body), 200, {"content-encoding": "gzip"}))
    assert json.loads(gateway.ask().body)["usage"]["output_tokens"] == gateway.last_row().output_tokens


@pytest.mark.parametrize(
    ("body", "encoding"),
    [
        *((body, "identity") for body in (b"", b"{oops", b"[]", b"\xff\xfe{\x00", b'{"model":"m","messages":7}')),
        *((b"not packed", encoding) for encoding in (*CODECS, "unknown")),
        (gzip.compress(json.dumps(HELLO).encode(), mtime=0)[:30], "gzip"),
    ],
)
def test_an_unreadable_body_goes_as_it_came(gateway, upstream, body, encoding):
    upstream.script.append(lambda h: h.reply(b"their words", 400))
    response = gateway.ask(body, HEADERS | {"content-encoding": encoding})
    assert [(seen.body, seen.headers["content-encoding"]) for seen in upstream.seen] == [(body, encoding)]
    assert (response.status, response.body, response.headers["keepwarm-action"]) == (400, b"their words", "passed")
    assert "unreadable" in response.headers["keepwarm-reason"]


def test_a_signed_body_is_untouched(gateway, upstream):
    body = json.dumps(Agent(gateway).request(), indent=1).encode()
    signed = {"authorization": "AWS4-HMAC-SHA256 Credential=x", "anthropic-beta": "a, b", "accept-encoding": "gzip"}
    upstream.script.append(lambda h: h.reply())
    assert "SigV4" in gateway.ask(body, signed).headers["keepwarm-reason"]
    assert upstream.seen[0].body == body
    assert {name: upstream.seen[0].headers[name] for name in signed} == signed


def test_each_event_arrives_before_the_next_is_sent(gateway, upstream):
    error = b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error"}}\n\n'
    events, received = [PING, b"event: new\ndata: {}\n\n", b": half a li", b"ne\n\n", error], threading.Semaphore(0)

    def lockstep(handler):
        handler.begin_stream()
        for event in [*events, b""]:
            assert received.acquire(timeout=30)
            handler.chunk(event)

    upstream.script.append(lockstep)
    with gateway.open(HELLO | {"stream": True}) as response:
        for event in events:
            received.release()
            assert response.read(len(event)) == event
        received.release()
        assert response.read() == b""
    assert (gateway.last_row().status, gateway.last_row().error) == (200, "overloaded_error")


@pytest.mark.parametrize("mid_stream", [False, True])
def test_hanging_up_cancels_the_upstream_call(make_gateway, upstream, state, mid_stream):
    gateway, body = make_gateway(state=state), json.dumps(HELLO).encode()
    upstream.script.append(lambda h: (mid_stream and h.begin_stream(), h.hung_up()))
    with gateway.connect() as client:
        client.sendall(
            b"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        until(lambda: upstream.seen and (not mid_stream or client.recv(1000)))
    until(lambda: upstream.hang_ups)
    assert gateway.last_row().status == 499


def test_an_upstream_that_is_down(make_gateway):
    gateway = make_gateway(upstream="http://127.0.0.1:9")
    assert error_of(gateway.ask()) == error_of(gateway.get("/v1/models")) == (502, "api_error")
    assert gateway.last_row().status == 502
