"""An emulator with keepwarm in front of it, on one clock, and a plain agent to drive them."""

import copy
import json
import random
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

import anthropic
import httpx2

import keepwarm
from keepwarm.api.usage import cost_usd
from keepwarm.emulator import Emulator, Reply
from keepwarm.engine import Call, Engine, Refusal, Whole, endpoint_of, run_blocking
from keepwarm.engine.stages import BEFORE_SENDING
from keepwarm.gateway.server import in_thread
from keepwarm.settings import Settings
from keepwarm.store.database import open_database

OPUS = "claude-opus-5-6"
MARK = {"type": "ephemeral"}
MARK_1H = {"type": "ephemeral", "ttl": "1h"}
INLINE = "inline-tools-2026-09-15"
PLACEHOLDER = "keepwarm_placeholder"
_WORDS = ["order", "invoice", "customer", "refund", "ledger", "parcel", "status", "amount", "region", "account"]


@lru_cache(4096)
def prose(seed, words):
    return " ".join(random.Random(str(seed)).choices(_WORDS, k=words))


def tool(name, version=1, words=40, **extra):
    schema = {"type": "object", "properties": {"x": {"type": "string"}, "y": {"type": "integer"}}}
    return {"name": name, "description": f"v{version} {prose(name, words)}", "input_schema": schema, **extra}


def text(words, **extra):
    return {"type": "text", "text": words, **extra}


def blocks(message):
    content = message["content"]
    return [text(content)] if isinstance(content, str) else content


def unmarked(message):
    return message | {"content": [{k: v for k, v in b.items() if k != "cache_control"} for b in blocks(message)]}


def without_markers(body):
    """As text, so that the order of keys counts within tools and messages."""
    head = {name: unmarked({"content": body[name]}) for name in ("tools", "system") if name in body}
    rest = {name: body[name] for name in sorted(body) if name != "cache_control"}
    return json.dumps(rest | head | {"messages": [*map(unmarked, body["messages"])]})


def unsplit(body):
    """With each run of text blocks as one, which is how the model reads them."""

    def joined(content):
        runs = groupby(unmarked({"content": content})["content"], lambda block: block.keys() == {"type", "text"})
        return [b for is_text, run in runs for b in ([text("".join(b["text"] for b in run))] if is_text else run)]

    head = {"system": joined(body["system"])} if "system" in body else {}
    return body | head | {"messages": [each | {"content": joined(each["content"])} for each in body["messages"]]}


@dataclass
class Result:
    status: int
    headers: dict
    reply: dict
    sent: dict  # by the client
    attempts: list  # the emulator's log entries

    action = property(lambda self: self.headers.get("keepwarm-action"))
    reason = property(lambda self: self.headers.get("keepwarm-reason"))
    conversation = property(lambda self: self.headers.get("keepwarm-conversation"))
    seen = property(lambda self: self.attempts[-1])
    wire = property(lambda self: self.seen.body)
    usage = property(lambda self: self.seen.usage)

    @property
    def is_as_sent(self):
        """Markers aside."""
        return without_markers(self.wire) == without_markers(self.sent)

    @property
    def reads_as_sent(self):
        """Markers and splits aside."""
        return without_markers(unsplit(self.wire)) == without_markers(unsplit(self.sent))

    @property
    def inserted(self):
        own = [unmarked(message) for message in self.sent["messages"] if message["role"] == "system"]
        return [m for m in self.wire["messages"] if m["role"] == "system" and unmarked(m) not in own]

    @property
    def said(self):
        """The text of the last inserted message."""
        return "\n".join(block.get("text", "") for block in self.inserted[-1]["content"])

    def hits(self, parent):
        return self.status == 200 and self.usage.read >= parent.usage.cached > 0


class World(ExitStack):
    """`via` is "engine" (no sockets), "gateway", "middleware" or "direct"."""

    def __init__(self, folder, via="engine", platform="anthropic", emulator=None, stages=BEFORE_SENDING, **settings):
        super().__init__()
        self._stages = stages
        self.via, self.now = via, 1_800_000_000.0
        self.emulator = emulator or Emulator(platform or "anthropic")
        upstream = self.enter_context(self.emulator.serve()) if via == "gateway" else "http://127.0.0.1:9"
        self._options = {"platform": platform, "state": str(folder / "state.db"), **settings}
        self.settings = Settings(upstream=upstream, port=0, **self._options)
        self._running = self.enter_context(ExitStack())
        self.restart()

    def restart(self):
        self._running.close()
        if self.via == "direct":
            return
        database = open_database(self.settings.state)
        self._running.callback(database.close)
        self.engine = Engine(self.settings, database, lambda: self.now, self._stages)
        self.ledger = self.engine.ledger
        if self.via == "gateway":
            url = self._running.enter_context(in_thread(self.engine))
            self._http = self._running.enter_context(httpx2.Client(base_url=url, trust_env=False, verify=False))
        elif self.via == "middleware":
            middleware = keepwarm.Middleware(**self._options, clock=lambda: self.now)
            middleware._shared.engine = self.engine  # for its stages
            self._running.callback(middleware.close)
            http = httpx2.Client(transport=self.emulator.transport())
            self._sdk = anthropic.Anthropic(
                base_url=self.settings.upstream, api_key="x", http_client=http, max_retries=0, middleware=[middleware]
            )

    def advance(self, seconds):
        self.now += seconds
        self.emulator.advance(seconds)

    def post(self, body, key="key", betas=(), path="/v1/messages", headers=None):
        headers = {"authorization": f"Bearer {key}", "anthropic-version": "2023-06-01", **(headers or {})}
        headers |= {"anthropic-beta": ",".join(betas)} if betas else {}
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        before = len(self.emulator.requests)
        status, reply_headers, reply = self.send(path, headers, raw)
        attempts = list(self.emulator.requests)[before:]
        sent = None if isinstance(body, bytes) else json.loads(raw)
        return Result(status, dict(reply_headers), json.loads(reply), sent, attempts)

    def send(self, path, headers, raw):
        return getattr(self, f"_{self.via}")(path, headers, raw)

    def _direct(self, path, headers, raw):
        response = self.emulator.handle("POST", path, headers, raw)
        return response.status, response.headers, response.body

    def _gateway(self, path, headers, raw):
        response = self._http.post(path, headers=headers, content=raw)
        return response.status_code, response.headers, response.content

    def _middleware(self, path, headers, raw):
        try:
            raw_reply = anthropic.APIResponse[object]
            body = json.loads(raw)
            streaming = {"stream": True, "stream_cls": anthropic.Stream[object]} if body.get("stream") else {}
            response = self._sdk.post(path, cast_to=raw_reply, body=body, options={"headers": headers}, **streaming)
        except anthropic.APIStatusError as error:
            response = error.response
        return response.status_code, response.headers, response.read()

    def _engine(self, path, headers, raw):
        endpoint, model = endpoint_of("POST", path)

        def upstream(wire):
            status, _, body = self._direct(path, headers | {"anthropic-beta": ",".join(wire.betas)}, wire.body)
            return Whole.recorded(status, body)

        call = Call(raw, headers, self.settings.upstream, self.settings.platform_name, endpoint, model, path)
        try:
            driver, body = run_blocking(self.engine, call, upstream)
        except Refusal as refusal:
            return refusal.status, refusal.headers, refusal.body
        return driver.response.status, driver.headers, body

    def cost(self):
        billed = [entry for entry in self.emulator.requests if entry.usage]
        searches = sum(
            entry.reply["usage"].get("server_tool_use", {}).get("web_search_requests", 0) for entry in billed
        )
        tokens = sum(cost_usd(entry.usage, self.settings.profiles.get(entry.body["model"]).model) for entry in billed)
        return tokens + 0.01 * searches


class Agent:
    """Declares what it wants on every request, and knows nothing of keepwarm."""

    def __init__(self, world, tools=3, system=None, model=OPUS, markers="top", thinking=True, key="key", **fields):
        self.world, self.markers, self.thinking, self.key = world, markers, thinking, key
        self.tools = [tool(f"t{n}") for n in range(tools)] if isinstance(tools, int) else tools
        self.system = "\n\n".join(f"Rule {n}: {prose(n, 250)}." for n in range(20)) if system is None else system
        self.fields = {"model": model, "max_tokens": 100, **fields}
        self.messages = [{"role": "user", "content": "hi"}]
        self.betas, self.headers = [], {}
        self.result_words = 30
        self.turns = 0

    def fork(self):
        return copy.deepcopy(self, {id(self.world): self.world})

    def request(self):
        body = json.loads(json.dumps({**self.fields, "system": self.system, "tools": self.tools}))
        body = {key: value for key, value in body.items() if value} | {"messages": list(self.messages)}
        mark = MARK_1H if "1h" in self.markers else MARK
        if "tools" in self.markers and (loaded := [t for t in body.get("tools", []) if not t.get("defer_loading")]):
            loaded[-1]["cache_control"] = mark
        if "system" in self.markers and self.system:
            body["system"] = blocks({"content": body["system"]})
            body["system"][-1]["cache_control"] = mark
        for back in (1, 2)[: ("last" in self.markers) + ("two" in self.markers)]:
            if back <= len(self.messages):
                *front, last = blocks(self.messages[-back])
                body["messages"][-back] = self.messages[-back] | {"content": [*front, last | {"cache_control": mark}]}
        return body | ({"cache_control": mark} if "top" in self.markers else {})

    def send(self, *reply, stop_reason=None):
        """One request. Its reply is not taken into the history."""
        thought = [{"type": "thinking", "thinking": f"thought {self.turns}"}] if self.thinking else []
        content = [*thought, *(reply or [{"type": "tool_use", "name": "t0", "input": {"x": str(self.turns)}}])]
        self.world.emulator.responder = lambda _: Reply(copy.deepcopy(content), stop_reason)
        return self.world.post(self.request(), self.key, self.betas, headers=self.headers)

    def take(self, result, say="continue", content=None):
        """Echo a reply, and answer it."""
        self.turns += 1
        self.messages.append({"role": "assistant", "content": result.reply["content"]})
        if result.reply["stop_reason"] != "pause_turn":
            content = content or prose(self.turns, self.result_words)
            calls = [block["id"] for block in result.reply["content"] if block["type"] == "tool_use"]
            results = [{"type": "tool_result", "tool_use_id": call, "content": content} for call in calls]
            self.messages.append({"role": "user", "content": results or say})

    def turn(self, *reply, stop_reason=None, **answer):
        result = self.send(*reply, stop_reason=stop_reason)
        assert result.status == 200, result.reply
        self.take(result, **answer)
        return result

    def drop_thinking(self):
        for index, message in enumerate(self.messages):
            if message["role"] == "assistant":
                self.messages[index] = message | {"content": [b for b in blocks(message) if b["type"] != "thinking"]}
