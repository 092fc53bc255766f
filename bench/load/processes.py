"""Servers under measurement, each in a process with an empty environment, and what they use."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).parents[2]
KEY = "sk-dummy-bench-0123456789abcdef0123456789"


class Server(NamedTuple):
    url: str
    process: psutil.Process
    ready_seconds: float

    def _tree(self):
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self._tree())

    def megabytes(self):
        return sum(process.memory_info().rss for process in self._tree()) / 2**20


@contextmanager
def started(*command, files=None, **variables):
    """`{port}` in the command stands for a free port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home, open(Path(home) / "log", "wb") as log:
        for name, content in (files or {}).items():
            (Path(home) / name).write_text(content)
        environment = {"PATH": os.defpath, "HOME": home, "PYTHONPATH": str(ROOT), **variables}
        began = time.perf_counter()
        arguments = [str(word).replace("{port}", str(port)) for word in command]
        child = subprocess.Popen(arguments, cwd=home, env=environment, stdout=log, stderr=log)
        try:
            while not _answers(port):
                if child.poll() is not None or time.perf_counter() - began > 180:
                    raise RuntimeError(f"{arguments[0]} did not start: {(Path(home) / 'log').read_text()[-2000:]}")
                time.sleep(0.005)
            yield Server(f"http://127.0.0.1:{port}", psutil.Process(child.pid), time.perf_counter() - began)
        finally:
            child.kill()
            child.wait()


def _answers(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        return bool(connection.recv(1))


def mock_upstream():
    return started(sys.executable, "-m", "bench.load.servers", "upstream", "{port}")


def bare_proxy(upstream):
    return started(sys.executable, "-m", "bench.load.servers", "proxy", "{port}", upstream.url)


def gateway(upstream):
    options = "--port", "{port}", "--upstream", upstream.url, "--platform", "anthropic"
    return started(sys.executable, "-m", "keepwarm", "serve", *options)


def litellm(program, upstream):
    settings = f"general_settings: {{master_key: {KEY}}}\nlitellm_settings: {{telemetry: false}}\nmodel_list: []\n"
    return started(
        *(program, "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", "{port}"),
        files={"litellm.yaml": settings},
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
        ANTHROPIC_API_BASE=upstream.url,
        ANTHROPIC_API_KEY="dummy",
    )


def headroom(program, upstream):
    return started(
        *(program, "proxy", "--port", "{port}", "--anthropic-api-url", upstream.url),
        *("--no-telemetry", "--no-rate-limit", "--no-subscription-tracking"),
        HEADROOM_OFFLINE="1",
        HEADROOM_UPDATE_CHECK="off",
        HEADROOM_BEACON="off",
        HF_HUB_OFFLINE="1",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
    )
