"""Team tokens, and SIGHUP."""

import hashlib
import json
import os
import signal
import sys
import threading

import psutil
import pytest

from keepwarm.gateway.reloading import reread
from keepwarm.settings import Settings, Token, load_settings
from tests.gateway.support import HEADERS, HELLO, PING, Served, until
from tests.support.world import tool


def sha256(token):
    return hashlib.sha256(token.encode()).hexdigest()


def table_of(name):
    return f'[tokens.{name}]\nsha256 = "{sha256(name)}"\n'


def status_with(gateway, token):
    return gateway.ask(HELLO, HEADERS | {"keepwarm-token": token}).status


def test_a_tokens_labels_outrank_the_callers(make_gateway, upstream):
    tokens = {"pay": Token(sha256=sha256("pay-token"), labels={"team": "pay, east", "app": "refunds"})}
    gateway = make_gateway(tokens=tokens, token="shared", labels="env=prod", apps={"refunds": {"holdout": 100}})
    forged = HEADERS | {"keepwarm-token": "pay-token", "keepwarm-labels": "TEAM=search,app=other,job=7"}
    for body in (HELLO, b"unreadable"):
        gateway.ask(body, forged)
        assert json.loads(gateway.last_row().labels) == {
            "team": "pay, east",
            "app": "refunds",
            "env": "prod",
            "job": "7",
        }
    assert next(iter(gateway.engine.ledger.rows())).arm == "holdout"
    assert "pay-token" not in str(upstream.seen[0].headers)
    assert [status_with(gateway, each) for each in ("shared", "", "pay", sha256("pay-token"))] == [200, 401, 401, 401]


@pytest.mark.parametrize(
    ("operator", "host", "without"), [(False, "127.0.0.1", 401), (True, "127.0.0.1", 200), (True, "0.0.0.0", 401)]
)
def test_a_token_for_the_dashboard_locks_no_local_client_out(make_gateway, operator, host, without):
    gateway = make_gateway(tokens={"a": Token(sha256=sha256("a"), operator=operator)})
    gateway.settings.host = host  # It still listens on loopback alone.
    assert (status_with(gateway, "a"), status_with(gateway, "")) == (200, without)
    assert [gateway.get(path).status for path in ("/livez", "/readyz", "/healthz")] == [200] * 3


@pytest.mark.skipif(sys.platform == "win32", reason="there is no SIGHUP")
@pytest.mark.parametrize("workers", [1, 2])
def test_sighup_reloads_every_worker_and_drops_nothing(upstream, tmp_path, monkeypatch, workers):
    monkeypatch.chdir(tmp_path)
    file, go_on = tmp_path / "keepwarm.toml", threading.Event()
    file.write_text(table_of("old"))
    upstream.script.append(lambda h: (h.begin_stream(), go_on.wait(30), h.chunk(PING), h.chunk(b"")))
    with Served(upstream, tmp_path / "state.db", "--workers", str(workers), "--labels", "env=prod") as gateway:
        main = psutil.Process(gateway.process.pid)

        def hang_up(expected, times=1):
            """As a terminal does, it signals every process."""
            before = sum(expected in line for line in gateway.log)
            for process in (main, *main.children()):
                os.kill(process.pid, signal.SIGHUP)
            until(lambda: sum(expected in line for line in gateway.log) == before + times)

        with gateway.open(HELLO, HEADERS | {"keepwarm-token": "old"}) as stream:
            children = main.children()
            file.write_text(table_of("new") + '[[policy.rules]]\nname = "wipe"\naction = "deny"')
            hang_up("has reloaded", times=workers)
            go_on.set()
            assert stream.read() == PING

        file.write_text(table_of("bad") + '[[policy.rules]]\naction = "forbid"')
        hang_up("nothing has changed")
        file.unlink()
        hang_up("nothing has changed")
        assert main.children() == children
        for worker in (child for child in children if "spawn_main" in str(child.cmdline())):
            worker.kill()  # Its successor must get the reloaded settings.
            break
        for _ in range(4 * workers):
            until(lambda: len([c for c in main.children() if c.status() != "zombie"]) == len(children))
            assert [status_with(gateway, token) for token in ("old", "bad", "new")] == [401, 401, 200]
        gateway.ask(HELLO | {"tools": [tool("t0"), tool("wipe")]}, HEADERS | {"keepwarm-token": "new"})
        assert [*upstream.emulator.requests[-1].offered] == ["t0"]
        until(lambda: "[env=prod]" in gateway.log[-1])  # The flags still apply.
        gateway.process.terminate()
        assert gateway.process.wait(30) == 0
    assert not any("Traceback" in line for line in gateway.log)


def test_what_needs_a_restart_is_named_and_the_rest_applies(caplog):
    running = load_settings()
    settings = reread(lambda: load_settings(port=1, state="other.db", ttl="1h"), running)
    assert (settings.port, settings.state, settings.ttl) == (running.port, running.state, "1h")
    assert "until a restart: port, state." in caplog.text


def test_no_reload_opens_the_gateway_to_everybody(make_gateway):
    assert reread(Settings, Settings(host="0.0.0.0", token="a")) is None
    settings = reread(Settings, Settings(tokens={"a": Token(sha256=sha256("a"))}))
    gateway = make_gateway(token=reread(Settings, settings).token)
    assert [status_with(gateway, token) for token in ("a", "")] == [401, 401]
