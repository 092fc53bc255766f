"""`keepwarm serve` and `keepwarm run` as processes."""

import json
import os
import signal
import subprocess
import sys
import threading
from http.client import HTTPConnection
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from keepwarm.cli import main
from keepwarm.settings import load_settings
from tests.gateway.support import HELLO, PING, Served, until
from tests.gateway.test_limits import announce, answer
from tests.support.world import Agent, tool


def refuses(gateway):
    try:
        gateway.connect().close()
    except ConnectionError:
        return True


def test_sigterm_drains_and_the_log_is_json(upstream, tmp_path):
    go_on, body = threading.Event(), json.dumps(HELLO).encode()
    upstream.script.append(lambda h: (h.begin_stream(), go_on.wait(30), h.chunk(PING), h.chunk(b"")))
    with Served(upstream, tmp_path / "state.db", "--log-format", "json") as gateway:
        with gateway.connect() as malformed:
            malformed.sendall(b"GET / HTTP/1.1\r\nx-api-key: sk-secret\x01\r\n\r\n")
            assert b" 400 " in malformed.recv(1000)
        uploading = announce(gateway, len(body), start=body[:9])
        with gateway.open() as stream:
            gateway.process.terminate()
            until(lambda: refuses(gateway))
            upstream.script.append(lambda h: h.reply())
            uploading.sendall(body[9:])
            assert answer(uploading).status == 200
            go_on.set()
            assert stream.read() == PING
        assert gateway.process.wait(30) == 0
    lines = [json.loads(line) for line in gateway.log]
    assert [(line["status"], line["action"]) for line in lines if "status" in line] == [(200, "new")] * 2
    assert not any(secret in line for line in gateway.log for secret in ("sk-secret", "private words"))


def test_draining_has_an_end(make_gateway, upstream, state):
    gateway = make_gateway(drain_seconds=0.1, state=state)
    upstream.script.append(lambda h: (h.begin_stream(), h.hung_up()))
    with gateway.open():
        gateway.close()
        until(lambda: upstream.hang_ups)
    assert gateway.last_row().status == 499


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
def test_workers_share_one_file_and_a_dead_one_is_replaced(upstream, tmp_path):
    with Served(upstream, tmp_path / "state.db", "--workers", "2") as gateway:

        def is_worker(pid):
            try:
                return b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()
            except (FileNotFoundError, ProcessLookupError):  # The killed one may be reaped at any moment.
                return False

        def workers():
            children = Path(f"/proc/{gateway.process.pid}/task/{gateway.process.pid}/children").read_text().split()
            return [int(pid) for pid in children if is_worker(pid)]

        agent, (first, second) = Agent(gateway), until(lambda: len(found := workers()) == 2 and found)
        os.kill(second, signal.SIGSTOP)
        try:
            before = agent.turn()
            os.kill(first, signal.SIGKILL)
        finally:
            os.kill(second, signal.SIGCONT)
        agent.tools.append(tool("new"))
        assert agent.turn().hits(before)
        until(lambda: len(workers()) == 2)
        gateway.process.terminate()
        assert gateway.process.wait(30) == 0
    assert not any("Traceback" in line for line in gateway.log)


STOPPED_WHILE_STARTING = """
import multiprocessing, signal, sys
from keepwarm.cli import main
start = multiprocessing.context.SpawnProcess.start
multiprocessing.context.SpawnProcess.start = lambda worker: (start(worker), signal.raise_signal(signal.SIGTERM))
main(["serve", "--workers", "2", "--port", "0", *sys.argv[1:]])
"""


def test_a_signal_while_a_worker_starts_stops_them_all(upstream, tmp_path):
    options = ["--upstream", f"http://127.0.0.1:{upstream.server_port}", "--state", str(tmp_path / "state.db")]
    ended = subprocess.run([sys.executable, "-c", STOPPED_WHILE_STARTING, *options], capture_output=True, timeout=30)
    assert ended.returncode == 0 and b"Traceback" not in ended.stderr


def test_a_port_in_use(upstream, tmp_path, monkeypatch):
    monkeypatch.setattr("keepwarm.gateway.workers.configure_logging", lambda _: None)
    result = CliRunner().invoke(main, ["serve", "--port", str(upstream.server_port)])
    assert (result.exit_code, "Choose another --host or --port" in result.output) == (1, True)


AGENT = f"""
import os, sys, urllib.request
url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"
headers = {{"x-api-key": "k", "anthropic-version": "2023-06-01"}}
request = urllib.request.Request(url, {json.dumps(HELLO).encode()}, headers)
print(urllib.request.urlopen(request).headers["keepwarm-action"])
print(*sys.argv[1:])
sys.exit(3)
"""


def run(upstream, *command):
    environment = {k: v for k, v in os.environ.items() if k != "KEEPWARM_UPSTREAM"} | {
        "ANTHROPIC_BASE_URL": upstream.url
    }
    arguments = [sys.executable, "-m", "keepwarm", "run", "--platform", "anthropic", "--", *command]
    return subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=60)


def test_run(upstream):
    done = run(upstream, sys.executable, "-c", AGENT, "--port", "$HOME")
    assert (done.returncode, done.stdout) == (3, "new\n--port $HOME\n")
    assert done.stderr.startswith("keepwarm: 1 request (1 new).")
    assert len([*Path.home().rglob("keepwarm/state.db")]) == 1


def test_run_names_a_command_that_is_missing(upstream):
    done = run(upstream, "no-such-program")
    assert (done.returncode, done.stderr.startswith("Error: Cannot run 'no-such-program'")) == (1, True)


def test_only_livez_holds_while_draining(gateway, upstream):
    def status_of(path):
        connections[path].request("GET", path)
        return connections[path].getresponse().status

    go_on = threading.Event()
    upstream.script.append(lambda h: (h.begin_stream(), go_on.wait(30), h.chunk(b"")))
    connections = {
        path: HTTPConnection(gateway.url.removeprefix("http://")) for path in ("/livez", "/readyz", "/healthz")
    }
    for connection in connections.values():
        connection.connect()
    with gateway.open():
        (closing := threading.Thread(target=gateway.close)).start()
        until(lambda: refuses(gateway))
        statuses = [*map(status_of, connections)]
        go_on.set()
    closing.join()
    assert statuses == [200, 503, 503]


def test_the_kubernetes_example_fits_the_gateway(gateway, tmp_path):
    config, deployment, _ = yaml.safe_load_all((Path(__file__).parents[2] / "examples/kubernetes.yaml").read_text())
    (tmp_path / "example.toml").write_text(config["data"]["keepwarm.toml"])
    settings, pod = load_settings(tmp_path / "example.toml"), deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] > pause + settings.drain_seconds
    assert container["ports"][0]["containerPort"] == settings.port
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert gateway.get(container[probe]["httpGet"]["path"]).body == b'{"status": "ok"}'
