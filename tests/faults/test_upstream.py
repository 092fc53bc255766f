"""The upstream or the client fails, and the conversation goes on."""

import json
import socket
import struct
from http.client import IncompleteRead

import pytest

from keepwarm.api.reply import ReplyTap
from keepwarm.emulator import Reply
from keepwarm.engine import Call
from keepwarm.store import sqlite
from tests.faults.drills import FULL_REPLY, SYSTEM, echo
from tests.gateway.support import HEADERS, echo_of, error_of, until
from tests.support.paused import Paused
from tests.support.thoughts import dropping
from tests.support.world import Agent, tool


def changed(world):
    agent = Agent(world, system=SYSTEM, key=HEADERS["x-api-key"])
    first = agent.turn()
    agent.tools.append(tool("new"))
    return agent, first


def goes_on(agent, first):
    result = agent.turn()
    assert (result.hits(first), result.conversation) == (True, first.conversation)
    assert ("new" in result.seen.offered, "keepwarm-recovery" in result.headers) == (True, False)
    return result


def reset(handler):
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    socket.close(handler.connection.detach())
    handler.close_connection = True


def half_a_body(handler):
    handler.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{")
    handler.close_connection = True


@pytest.mark.parametrize(
    ("fault", "expected"),
    [(reset, (502, "api_error")), (half_a_body, (502, "api_error")), (lambda h: h.hung_up(), (504, "timeout_error"))],
    ids=["reset", "half a body", "stall"],
)
def test_no_answer(make_gateway, upstream, fault, expected):
    agent, first = changed(make_gateway())
    upstream.script.append(fault)
    impatient = make_gateway(upstream_timeout_seconds=0.3 if expected[0] == 504 else 30)
    assert error_of(impatient.ask(agent.request())) == expected
    assert impatient.last_row().status == expected[0]
    goes_on(agent, first)


def test_an_upstream_that_never_takes_the_body(make_gateway):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        gateway = make_gateway(upstream=f"http://127.0.0.1:{deaf.getsockname()[1]}", upstream_timeout_seconds=0.2)
        assert gateway.ask(b" " * 20_000_000).status == 504


@pytest.mark.parametrize(("status", "kind"), [(429, "rate_limit_error"), (529, "overloaded_error")])
def test_errors_reach_the_client_unchanged(gateway, upstream, status, kind):
    agent, first = changed(gateway)
    body = json.dumps({"type": "error", "error": {"type": kind, "message": "Wait."}}, indent=2).encode()
    upstream.script.append(lambda h: h.reply(body, status, {"retry-after": "7", "x-should-retry": "true"}))
    response = gateway.ask(agent.request() | {"stream": True})
    assert (response.status, response.body, response.headers["retry-after"]) == (status, body, "7")
    assert (len(upstream.seen), gateway.last_row().error) == (2, kind)
    goes_on(agent, first)


@pytest.mark.parametrize("ending", ["error event", "reset", "stall", "client hangs up"])
@pytest.mark.parametrize("through", [b"signature_delta", b"text_delta", b"tool_use"])
def test_half_a_reply_is_echoed(make_gateway, upstream, ending, through):
    gateway = make_gateway()
    agent, first = changed(gateway)
    error = b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error"}}\n\n'
    got = []

    def half(handler):
        stream = handler.emulated().body
        handler.begin_stream()
        handler.chunk(stream[: stream.index(b"\n\n", stream.index(through)) + 2])
        until(lambda: got)
        if ending == "error event":
            handler.chunk(error)
            handler.chunk(b"")
        else:
            reset(handler) if ending == "reset" else handler.hung_up()

    upstream.emulator.script(Reply(FULL_REPLY))
    upstream.script.append(half)
    other = make_gateway(upstream_timeout_seconds=0.5 if ending == "stall" else 30)
    with other.open(agent.request() | {"stream": True}) as response:
        data = b""
        while through not in data:
            data += response.read1()
        marks = gateway.engine.ledger.database.rows("SELECT 1 FROM marks WHERE request = 2")
        # There is the weak mark, one for the tool that was added, and each strong one seen so far.
        assert len(marks) == 3 + (through == b"tool_use")
        got.append(data)
        if ending == "error event":
            assert response.read() == error
        elif ending != "client hangs up":
            with pytest.raises(Exception, match=r"IncompleteRead|reset"):
                response.read()
    assert gateway.last_row().status == {"error event": 200, "client hangs up": 499}.get(ending, 502)
    echo(agent, echo_of(data))
    assert goes_on(agent, first).action == "unchanged"


def test_a_stream_cut_at_every_byte(make_world, monkeypatch):
    """At each cut, the marks of all that a client could echo are known. Each distinct echo then goes on."""
    monkeypatch.setattr(sqlite, "_sync", lambda _: None)
    world = make_world()

    def start():
        agent, first = changed(world)
        body = json.dumps(agent.request() | {"stream": True}).encode()
        exchange = Paused(world.engine, Call(body, HEADERS, world.settings.upstream, "anthropic"))
        world.emulator.script(Reply(FULL_REPLY))
        headers = HEADERS | {"anthropic-beta": ",".join(exchange.betas)}
        return agent, first, exchange, world.emulator.handle("POST", "/v1/messages", headers, exchange.body).body

    stream, whole, cuts = start()[3], ReplyTap(), {}
    whole.feed(stream)
    for cut in range(len(stream) + 1):
        tap, blocks = ReplyTap(), echo_of(stream[:cut])
        tap.feed(stream[:cut])
        assert len(tap.clues) >= sum(block["type"] != "text" for block in blocks)
        cuts.setdefault((str(blocks), len(tap.clues), tap.complete), cut)
        tap.feed(stream[cut:])
        assert (tap.clues, tap.usage, tap.reply) == (whole.clues, whole.usage, whole.reply)
    assert len(cuts) > 6
    for cut in cuts.values():
        for killed in (False, True):
            agent, first, exchange, stream = start()
            exchange.answer(200, stream[:cut], closes_with=None if killed else 502)
            if blocks := echo_of(stream[:cut]):
                echo(agent, blocks)
            goes_on(agent, first)


@pytest.mark.parametrize("ending", ["reset", "ends"])
def test_a_stream_that_breaks_while_its_headers_wait_for_dropped_thinking(gateway, upstream, ending):
    agent, ping = Agent(gateway, key=HEADERS["x-api-key"]), b'event: ping\ndata: {"type":"ping"}\n\n'
    agent.turn()
    dropping(agent)

    def only_a_ping(handler):
        handler.begin_stream()
        handler.chunk(ping)
        reset(handler) if ending == "reset" else handler.chunk(b"")

    upstream.script.append(only_a_ping)
    with gateway.open(agent.request() | {"stream": True}, HEADERS | {"anthropic-beta": agent.betas[0]}) as response:
        assert response.status == 200
        if ending == "ends":
            assert response.read() == ping
        else:
            with pytest.raises((IncompleteRead, ConnectionError)):
                response.read()
