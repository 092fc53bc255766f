"""A small support agent on the emulator, behind the real engine, with a clock that the test moves."""

import json
import random
from contextlib import closing

from click.testing import CliRunner

from keepwarm.cli import main
from keepwarm.emulator import Emulator, Reply
from keepwarm.engine import Call, Engine
from keepwarm.settings import Settings
from keepwarm.store.database import open_database
from tests.support.paused import Paused

MODEL = "claude-opus-5-6"
MIDNIGHT = 1_798_675_200
KEY = "sk-ant-not-a-real-key"


def prose(seed, words):
    return " ".join(random.Random(str(seed)).choices(["order", "refund", "parcel", "invoice", "account"], k=words))


def tool(name, version=1):
    return {"name": name, "description": f"Version {version}. {prose(name, 20)}", "input_schema": {"type": "object"}}


def keepwarm(*arguments, **options):
    return CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False, **options)


class Site:
    """A gateway without the sockets."""

    def __init__(self, state, **settings):
        self.state, self.now, self.betas = str(state), MIDNIGHT + 3600.0, ""
        self.database = open_database(self.state)
        self.emulator = Emulator(clock=lambda: self.now)
        self.restart(**settings)

    def restart(self, **settings):
        self.settings = Settings(state=self.state, **settings)
        self.engine = Engine(self.settings, self.database, lambda: self.now)
        self.ledger = self.engine.ledger

    def close(self):
        self.database.close()

    def open(self, request):
        body = json.dumps(request, separators=(",", ":")).encode()
        return Paused(
            self.engine, Call(body, {"x-api-key": KEY, "anthropic-beta": self.betas}, "emulator", "anthropic")
        )

    def complete(self, exchange, reply):
        self.emulator.responder = lambda _: reply
        while True:
            headers = {"x-api-key": KEY, "anthropic-beta": ",".join(exchange.betas)}
            response = self.emulator.handle("POST", "/v1/messages", headers, exchange.body)
            if not exchange.answer(response.status, response.body, closes_with=response.status):
                break
        return self.emulator.requests[-1].reply


class Agent:
    def __init__(self, site, words=700, **request):
        self.site, self.conversation = site, None
        self.tools = {"search": tool("search"), "read": tool("read")}
        self.system = f"{prose('rules', words)}\n\nRefunds need a receipt."
        self.request = {"model": MODEL, "max_tokens": 500, "cache_control": {"type": "ephemeral"}} | request
        self.messages = [{"role": "user", "content": "My secret order is late."}]

    def open(self):
        declared = {"tools": [*self.tools.values()], "system": self.system, "messages": self.messages}
        exchange = self.site.open(self.request | declared)
        self.conversation = exchange.row.conversation
        return exchange

    def ask(self, reply):
        answer = self.site.complete(self.open(), reply)
        if answer:
            self.messages.append({"role": "assistant", "content": answer["content"]})
        return answer

    def call(self, name="search", *, fails=False, seconds=2, words=60):
        """The model calls a tool, which takes that long."""
        answer = self.ask(Reply.tool_use(name, thinking="Let me see." if "thinking" in self.request else None))
        assert answer, self.site.emulator.requests[-1].error
        result = {"type": "tool_result", "tool_use_id": answer["content"][-1]["id"], "is_error": fails}
        self.messages.append({"role": "user", "content": [result | {"content": prose(len(self.messages), words)}]})
        self.site.now += seconds
        return self

    def answer(self):
        self.ask(Reply.text(f"Done: {prose(self.conversation, 40)}"))
        self.messages.append({"role": "user", "content": "And the next one?"})
        self.site.now += 30
        return self


def pilot_day(state, conversations=12, steps=16, words=4000):
    """Conversations in both arms, with tools that change, a prompt edit and an idle spell. Returns their ids."""
    ids, chance = [], random.Random(1)
    with closing(Site(state)) as site:
        for number in range(conversations):
            site.restart(holdout=100 if number % 2 else 0)
            agent = Agent(site, words)
            for step in range(steps):
                if step == steps // 5:
                    agent.tools["issue_refund"] = tool("issue_refund")
                if step == steps // 2:
                    agent.tools["search"] = tool("search", 2)
                if step == steps * 3 // 4 and number % 4 < 2:
                    agent.system = agent.system.replace("need a receipt", "need a manager's approval")
                site.now += 400 if step == steps - 2 and number % 6 == 1 else 0
                agent.call(fails=chance.random() < (0.2 if step >= steps // 2 else 0.02), words=words // 4)
            ids.append(agent.answer().conversation)
    return ids
