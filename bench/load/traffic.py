"""Growing agent conversations as bytes, cheap enough to generate that the client is not what is measured."""

import random
import secrets
import time
from collections import Counter

from msgspec import Raw
from msgspec.json import encode

from bench.load.processes import KEY

WORDS = ["def", "return", "self.value", "if", "order_id", "=", '"ok"', "\n   ", "for", "in", "caf\u00e9", "12.5", "(x)"]
MARK = {"type": "ephemeral"}


def filler(seed, size):
    return " ".join(random.Random(seed).choices(WORDS, k=size // 6))


class Conversation:
    """Each request is the next turn. Every seventh redefines a tool."""

    def __init__(self, tools, system_bytes, result_bytes, change_every=7, clock=False, thinks=False):
        self.model, self.thinks = "claude-opus-5-6" if thinks else "claude-opus-5", thinks
        self.id, self.turns, self.change_every, self.clock = secrets.token_hex(6), 0, change_every, clock
        self.tools = [self._tool(number) for number in range(tools)]
        self.rules = "\n".join(f"Rule {n}: {filler(n, 80)!r}" for n in range(system_bytes // 100))
        self.result = filler(1, result_bytes)
        self.messages = [Raw(encode({"role": "user", "content": f"Task {self.id}"}))]
        self.last = None

    def _tool(self, number, version=0):
        schema = {
            "type": "object",
            "properties": {name: {"type": "string", "description": name * 9} for name in "abcd"},
        }
        return Raw(
            encode({"name": f"t{number}", "description": f"{version} {filler(number, 500)}", "input_schema": schema})
        )

    def call_id(self):
        return f"toolu_{self.id}_{self.turns}"

    def advance(self):
        """Take in the reply to the last request, and answer it."""
        call = {"type": "tool_use", "id": self.call_id(), "name": "t0", "input": {}}
        if self.last:
            self.messages.append(Raw(encode({"role": "user", "content": [self.last]})))
        thought = [{"type": "thinking", "thinking": "", "signature": call["id"]}] * self.thinks
        said = [*thought, {"type": "text", "text": "some words " * 17}, call]
        self.messages.append(Raw(encode({"role": "assistant", "content": said})))
        self.last = {"type": "tool_result", "tool_use_id": call["id"], "content": f"{self.call_id()} {self.result}"}
        self.turns += 1
        if self.change_every and self.turns % self.change_every == 0:
            self.tools[-1] = self._tool(len(self.tools) - 1, self.turns)

    def body(self):
        tail = [{"role": "user", "content": [self.last | {"cache_control": MARK}]}] if self.last else []
        clock = f"Current time: {self.turns // 60 % 24}:{self.turns % 60:02}.\n" if self.clock else ""
        system = [{"type": "text", "text": clock + self.rules, "cache_control": MARK}]
        fields = {"model": self.model, "max_tokens": 1000, "stream": True, "tools": self.tools, "system": system}
        return encode(fields | {"messages": self.messages + tail})


SIZES = {"20 KB": (8, 3000, 1500, 3), "800 KB": (60, 20_000, 4500, 155), "4 MB": (60, 20_000, 4500, 870)}


class Client:
    def __init__(self, session, url):
        self.session, self.url = session, url + "/v1/messages"
        self.actions = Counter()

    async def send(self, conversation, events=25, body=None):
        """Returns the seconds that it took."""
        headers = {"x-api-key": KEY, "anthropic-version": "2023-06-01", "content-type": "application/json"}
        headers |= {"x-call-id": conversation.call_id(), "x-events": str(events)}
        body, began = body or conversation.body(), time.perf_counter()
        async with self.session.post(self.url, data=body, headers=headers) as reply:
            content = await reply.read()
        took = time.perf_counter() - began
        if reply.status != 200 or b"message_stop" not in content[-100:]:
            raise RuntimeError(f"{reply.status} {content[-500:]}")
        self.actions[reply.headers.get("keepwarm-action")] += 1
        conversation.advance()
        return took

    async def grown(self, size):
        """A conversation brought to its size through this server, which sees every twentieth turn and the last two."""
        *shape, turns = SIZES[size]
        conversation = Conversation(*shape)
        while conversation.turns < turns:
            await self.send(conversation)
            for _ in range(min(19, turns - conversation.turns - 2)):
                conversation.advance()
        return conversation
