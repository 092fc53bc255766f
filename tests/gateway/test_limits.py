import gzip
import http.client
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from keepwarm.api import limits
from keepwarm.gateway import handler
from tests.gateway.support import HEADERS, HELLO, Served, error_of, until
from tests.gateway.test_forwarding import CODECS
from tests.support.world import Agent, blocks, tool


def announce(gateway, length, path="/v1/messages", start=b""):
    client = gateway.connect()
    client.sendall(f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n".encode() + start)
    return client


def answer(client):
    with client, http.client.HTTPResponse(client) as response:
        response.begin()
        response.body = response.read()
    return response


@pytest.mark.parametrize(("path", "megabytes"), [("/v1/messages", 128), ("/v1/messages/batches", 256)])
def test_too_large_a_body_is_refused_before_it_is_sent(gateway, path, megabytes):
    response = answer(announce(gateway, megabytes * 2**20 + 1, path))
    assert error_of(response) == (413, "request_too_large")
    assert f"{megabytes} MB".encode() in response.body


@pytest.mark.parametrize("encoding", [*CODECS, "chunked"])
def test_the_limit_holds_where_the_length_does_not_show_it(gateway, upstream, monkeypatch, encoding):
    monkeypatch.setattr(handler, "MAX_BODY_BYTES", 2 * 2**20)
    body = b" " * (2 * 2**20 + 1)
    if encoding == "chunked":
        response = gateway.ask(iter([body]))
    else:
        response = gateway.ask(CODECS[encoding](body), HEADERS | {"content-encoding": encoding})
    assert (error_of(response), upstream.seen) == ((413, "request_too_large"), [])


def test_bytes_in_flight(make_gateway, upstream):
    gateway, body = make_gateway(max_in_flight_mb=1), json.dumps(HELLO).encode().ljust(600_000)
    go_on = threading.Event()
    upstream.script.append(lambda h: go_on.wait(30) and h.emulate())
    first = announce(gateway, len(body), start=body)
    until(lambda: upstream.seen)
    refused = gateway.ask(body)
    assert (error_of(refused), refused.headers["x-should-retry"]) == ((503, "overloaded_error"), "true")
    assert gateway.ask().status == 200
    go_on.set()
    answer(first)
    assert gateway.ask(gzip.compress(body * 2), HEADERS | {"content-encoding": "gzip"}).status == 413
    assert gateway.ask(body).status == 200


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/files"])
def test_a_body_that_stops_coming(make_gateway, path):
    client = announce(make_gateway(client_timeout_seconds=0.2), 10**7, path, b" " * 5_000_000)
    assert error_of(answer(client)) == (408, "timeout_error")


def test_headers_that_stop_coming(make_gateway):
    with make_gateway(client_timeout_seconds=0.2).connect() as client:
        client.sendall(b"POST /v1/messages HTTP/1.1\r\nhost: local")
        assert client.recv(1) == b""


def test_a_client_that_stops_reading(make_gateway, upstream):
    def flood(handler):
        handler.begin_stream()
        while True:
            handler.chunk(b": filler\n" * 10_000)

    gateway = make_gateway(client_timeout_seconds=0.2)
    upstream.script.append(flood)
    with gateway.open():
        assert gateway.last_row().status == 499


def nested(place, depth):
    def value(above):
        return "[" * (depth - above) + "]" * (depth - above)

    body, above = {
        "field": (HELLO | {"extra": "HERE"}, 1),
        "message": (HELLO | {"messages": [{"role": "user", "content": [{"type": "new", "x": "HERE"}]}]}, 5),
        "tool": (HELLO | {"tools": [{"name": "t", "input_schema": {"x": "HERE"}}]}, 4),
        "system": (HELLO | {"system": [{"type": "text", "text": '[{"' * 300, "x": "HERE"}]}, 3),
    }[place]
    return json.dumps(body).replace('"HERE"', value(above)).encode()


@pytest.mark.parametrize("place", ["field", "message", "tool", "system"])
def test_json_depth(gateway, upstream, place):
    upstream.script.append(lambda h: h.reply())
    assert gateway.ask(nested(place, limits.MAX_JSON_DEPTH)).headers["keepwarm-action"] == "new"
    for depth in (limits.MAX_JSON_DEPTH + 1, 100_000):
        response = gateway.ask(nested(place, depth))
        assert (error_of(response), b"200 levels" in response.body) == ((400, "invalid_request_error"), True)


ODD = {
    "lone surrogate": rb'"cut \ud83d"',
    "huge integer": b"1" + b"0" * 5000,
    "large integer": b"123456789012345678901234567890",
    "huge float": b"1.10e400",
    "duplicate keys": b'{"a":1,"a":2}',
    "cache_control": b'{"properties":{"cache_control":{"type":"string"}},"cache_control":{"type":"ephemeral"}}',
}


@pytest.mark.parametrize("odd", ODD)
def test_odd_json_survives_a_carried_change_and_a_restart(make_gateway, upstream, state, odd):
    agent, actions = Agent(None, tools=[tool("t0", input_schema={"x": "ODD"})], markers="tools last"), []
    for turn in range(3):
        call = {"type": "tool_use", "id": f"toolu_{turn}", "name": "t0", "input": {"x": "ODD"}}
        upstream.script.append(lambda h, call=call: h.reply(json.dumps({"content": [call]}).encode()))
        body = json.dumps(agent.request()).encode().replace(b'"ODD"', ODD[odd])
        actions.append(make_gateway(state=state).ask(body).headers["keepwarm-action"])
        assert upstream.seen[-1].body.count(ODD[odd]) == body.count(ODD[odd])
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": "ok"}
        agent.messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        agent.tools.append(tool(f"new{turn}", input_schema={"x": "ODD"}))
    # Python reads no integer of over 4,300 digits, so that request goes as it came.
    assert actions == (["passed"] * 3 if odd == "huge integer" else ["new", "carried", "carried"])


@pytest.mark.skipif(sys.platform != "linux", reason="limits a process's address space")
def test_large_bodies_under_a_memory_cap(upstream, tmp_path):
    class Capped(Served):
        def start(self):
            self._command = ["sh", "-c", 'ulimit -v 524288; exec "$@"', "sh", *self._command]
            super().start()

    go_on = threading.Event()
    upstream.default = lambda h: go_on.wait(30) and h.reply()
    body = json.dumps(HELLO | {"messages": [{"role": "user", "content": "word " * 4_000_000}]}).encode()
    with Capped(upstream, tmp_path / "state.db") as gateway, ThreadPoolExecutor(8) as pool:
        sent = [pool.submit(gateway.ask, body) for _ in range(8)]
        until(lambda: len(upstream.seen) + sum(request.done() for request in sent) == 8)
        go_on.set()
        assert {request.result().status for request in sent} == {200, 503}
        assert (gateway.ask(body).status, gateway.get("/healthz").status) == (200, 200)
    assert "Traceback" not in "".join(gateway.log)


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("0::/", {"memory.max": 512}),
        ("0::/pod/app", {"pod/memory.max": 512, "pod/app/memory.max": "max"}),
        ("5:cpu:/\n4:memory:/docker/1f", {"memory/memory.limit_in_bytes": 512}),
    ],
)
def test_a_containers_memory_cap_is_found(tmp_path, group, files):
    from keepwarm.gateway.memory import container_cap

    for name, text in ({"proc/self/cgroup": group} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert container_cap(tmp_path) == 512


@pytest.mark.parametrize(("asked", "status"), [("30", 200), ("0.01", 504), ("None", 504)])
def test_a_plain_reply_is_awaited_as_long_as_the_client_asked(make_gateway, upstream, asked, status):
    upstream.script.append(lambda h: time.sleep(0.3) or h.reply())
    gateway = make_gateway(upstream_timeout_seconds=0.05)
    assert gateway.ask(HELLO, HEADERS | {"x-stainless-timeout": asked}).status == status


def test_a_plain_reply_that_stalls_halfway_is_a_timeout(make_gateway, upstream):
    def stall(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n{")
        handler.hung_up()

    upstream.script.append(stall)
    gateway = make_gateway(upstream_timeout_seconds=0.1)
    assert gateway.ask(HELLO, HEADERS | {"x-stainless-timeout": "600"}).status == 504
    until(lambda: upstream.hang_ups)


def test_a_long_conversation_arrives_whole_and_with_its_length(gateway, upstream):
    messages = []
    for number, size in enumerate((200_000, 10, 900_000)):
        messages.append({"role": "user", "content": f"{number} é " * (size // 5)})
        reply = json.loads(gateway.ask(HELLO | {"model": "claude-opus-5-6", "messages": messages}).body)
        seen = upstream.seen[-1]
        assert int(seen.headers["content-length"]) == len(seen.body)
        assert ["".join(b["text"] for b in blocks(m)) for m in json.loads(seen.body)["messages"][::2]] == [
            message["content"] for message in messages[::2]
        ]
        messages.append({"role": "assistant", "content": reply["content"]})


def test_a_stream_that_stalls_is_cut_whatever_the_client_asked(make_gateway, upstream):
    upstream.script.append(lambda h: (h.begin_stream(), h.hung_up()))
    with make_gateway(upstream_timeout_seconds=0.1).open(HELLO, HEADERS | {"x-stainless-timeout": "600"}):
        until(lambda: upstream.hang_ups)


@pytest.mark.parametrize(("settings", "lines"), [({"volatile": ("<a>.*</a>",)}, 1), ({}, 60_000)])
def test_nobody_waits_for_anothers_long_work(make_gateway, upstream, monkeypatch, settings, lines):
    gateway, at_work, go_on = make_gateway(**settings), [], threading.Event()
    upstream.default, begin = lambda h: h.reply(), gateway.engine.open

    def slowly(call):
        if b"slow" in call.body:
            at_work.append(1)
            go_on.wait(40)
        return begin(call)

    monkeypatch.setattr(gateway.engine, "open", slowly)
    with ThreadPoolExecutor(10) as pool:
        slow = [pool.submit(gateway.ask, HELLO | {"system": "slow\n" * lines}) for _ in range(10)]
        try:
            until(lambda: len(at_work) == 10, 10)
            assert (gateway.ask().status, gateway.get("/healthz").status) == (200, 200)
        finally:
            go_on.set()
        assert {request.result().status for request in slow} == {200}
