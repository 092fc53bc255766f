"""Real sockets for gateway tests: a scriptable upstream, a raw client and `keepwarm serve` as a process."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

from keepwarm.emulator import Emulator
from keepwarm.engine import Engine
from keepwarm.gateway.server import in_thread
from keepwarm.settings import Settings
from keepwarm.store.database import open_database
from tests.support.world import Result

HEADERS = {"x-api-key": "sk-secret", "anthropic-version": "2023-06-01"}
HELLO = {"model": "claude-opus-5-6", "max_tokens": 9, "messages": [{"role": "user", "content": "private words"}]}
PING = b'event: ping\ndata: {"type": "ping"}\n\n'


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def serve(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.seen.append(SimpleNamespace(method=self.command, path=self.path, headers=self.headers, body=body))
        self.body = body
        (self.server.script.pop(0) if self.server.script else self.server.default)(self)

    do_GET = do_HEAD = do_POST = do_DELETE = serve

    def emulated(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        return self.server.emulator.handle(self.command, self.path, headers, self.body)

    def emulate(self):
        response = self.emulated()
        self.reply(response.body, response.status, response.headers)

    def reply(self, body=b"{}", status=200, headers=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "content-length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def begin_stream(self):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.send_header("connection", "close")
        self.end_headers()

    def chunk(self, data):
        """An empty one ends the stream."""
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def hung_up(self):
        """Waits for the gateway to close the connection."""
        self.close_connection = True
        with suppress(ConnectionError):
            self.rfile.read()
        self.server.hang_ups += 1

    def log_message(self, *_):
        pass


class Upstream(ThreadingHTTPServer):
    """The emulator, unless `script` holds a function to answer the next request with."""

    request_queue_size = 1024

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.socket = tls.wrap_socket(self.socket, server_side=True) if tls else self.socket
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        self.emulator, self.default, self.script = Emulator(log_limit=100), _Handler.emulate, []
        self.seen, self.hang_ups = [], 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(*_)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Client:
    """Talks to `self.url`. With `self.emulator`, it can stand in for an Agent's World."""

    def connect(self):
        return socket.create_connection(("127.0.0.1", urlsplit(self.url).port), timeout=30)

    def open(self, body=HELLO, headers=HEADERS, path="/v1/messages", method="POST"):
        """The response, not yet read. Closing it hangs up."""
        connection = http.client.HTTPConnection("127.0.0.1", urlsplit(self.url).port, timeout=30)
        try:
            connection.request(method, path, json.dumps(body).encode() if isinstance(body, dict) else body, headers)
            response = http.client.HTTPResponse(connection.sock, method=method)
            response.begin()
            return response
        finally:
            connection.close()

    def ask(self, *arguments, **keywords):
        with self.open(*arguments, **keywords) as response:
            response.body = response.read()
        return response

    def get(self, path, headers=HEADERS):
        return self.ask(None, headers, path, "GET")

    def post(self, body, key="key", betas=(), headers=None):
        response = self.ask(body, HEADERS | {"x-api-key": key} | (headers or {}))
        attempts = list(self.emulator.requests)[-1:]
        return Result(response.status, dict(response.headers), json.loads(response.body), body, attempts)


class Gateway(Client, ExitStack):
    """In this process."""

    def __init__(self, behind, folder, **settings):
        super().__init__()
        defaults = {"upstream": behind.url, "platform": "anthropic", "state": str(folder / "state.db"), "port": 0}
        self.settings, self.emulator = Settings(**defaults | settings), behind.emulator
        self.callback((database := open_database(self.settings.state)).close)
        self.engine = Engine(self.settings, database)
        self.url = self.enter_context(in_thread(self.engine))

    def last_row(self):
        """Once it is finished."""
        return until(lambda: next((row for row in [*self.engine.ledger.rows()][-1:] if row.status), None))


class Served(Client):
    """`keepwarm serve` as users start it."""

    def __init__(self, behind, state, *flags, **variables):
        self.emulator, self.log = behind.emulator, []
        self._command = [sys.executable, "-m", "keepwarm", "serve", "--upstream", behind.url, "--port", "0"]
        self._command += ["--platform", "anthropic", "--state", str(state), *flags]
        self._environment = os.environ | variables
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stderr=subprocess.PIPE, text=True, env=self._environment)
        for line in self.process.stderr:
            self.log.append(line)
            if found := re.search(r"listening on (\S+),", line):
                self.url = found[1]
                self._reader = threading.Thread(target=self.log.extend, args=(self.process.stderr,), daemon=True)
                return self._reader.start()
        raise AssertionError("".join(self.log))

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._reader.join(30)
        self.process.stderr.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def error_of(response):
    """The status and type of an error in the API's shape."""
    envelope = json.loads(response.body)
    assert envelope["type"] == "error"
    assert envelope["error"]["message"]
    return response.status, envelope["error"]["type"]


def echo_of(stream):
    """The blocks that a client can echo from the events it got. Thinking without its signature is of no use."""
    blocks = []
    for event in (json.loads(data) for data in re.findall(rb"data: (.*)\n\n", stream)):
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        for key in ("text", "thinking", "signature"):
            if key in event.get("delta", ()):
                blocks[-1][key] = blocks[-1].get(key, "") + event["delta"][key]
    return [block for block in blocks if block.get("signature") or block.get("text") or block.get("id")]
