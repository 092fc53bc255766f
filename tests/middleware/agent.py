"""An agent whose tools change on every turn, and clients that reach an emulator without sockets."""

import anthropic
import httpx2

from keepwarm.emulator import Emulator, Reply
from keepwarm.store.database import open_database
from keepwarm.store.ledger import Ledger
from tests.clients.support import assert_keeps_the_prefix
from tests.emulator.talk import LONG, MARK, tool

MODEL = "claude-opus-5-6"
API = "https://api.anthropic.com"  # only ever with a mock transport
ADDED, REDEFINED, REMOVED = [tool("a"), tool("b")], [tool("a"), tool("b", description="New.")], [tool("a")]
TOOLS = [[tool("a")], ADDED, REDEFINED, REMOVED]


def upstream(platform="anthropic", **rules):
    emulator = Emulator(platform, **rules)
    emulator.responder = lambda _: Reply.tool_use("a", thinking="Hm.")
    return emulator


def connect(emulator, *middleware, kind=anthropic.Anthropic, transport=None, **options):
    http = httpx2.AsyncClient if kind.__name__.startswith("Async") else httpx2.Client
    if kind in (anthropic.Anthropic, anthropic.AsyncAnthropic):
        options = {"base_url": API, "api_key": "dummy"} | options
    return kind(http_client=http(transport=transport or emulator.transport()), middleware=middleware, **options)


class Agent:
    def __init__(self, **fields):
        self.messages = [{"role": "user", "content": "Go."}]
        self.fields = {"model": MODEL, "max_tokens": 100, "system": LONG, "cache_control": MARK} | fields

    def ask(self, tools):
        return self.fields | {"tools": tools, "messages": self.messages}

    def hear(self, content):
        results = [
            {"type": "tool_result", "tool_use_id": b.id, "content": "ok"} for b in content if b.type == "tool_use"
        ]
        self.messages += [{"role": "assistant", "content": content}, {"role": "user", "content": results or "More."}]

    def run(self, send, turns=TOOLS):
        for tools in turns:
            self.hear(send(**self.ask(tools)).content)
        return self

    async def run_async(self, send, turns=TOOLS):
        for tools in turns:
            self.hear((await send(**self.ask(tools))).content)
        return self


def assert_kept_warm(log, turns=TOOLS):
    assert [[t["description"] for t in entry.offered.values()] for entry in log] == [
        [t["description"] for t in tools] for tools in turns
    ]
    assert log[0].usage.written > 0
    for number in range(1, len(log)):
        assert_keeps_the_prefix(log[number], log[number - 1])


def rows(state):
    database = open_database(str(state))
    try:
        return [*Ledger(database).rows()]
    finally:
        database.close()
