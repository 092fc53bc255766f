"""A site that plays a workload quickly, and keeps what is needed to price its prompts."""

from typing import NamedTuple

import msgspec

from keepwarm.emulator import Reply
from tests.support.workloads import Site, marked
from tests.support.world import MARK, unmarked


class Sent(NamedTuple):
    """One request as it left the client."""

    at: float
    raw: bytes
    betas: tuple[str, ...]
    tokens: int


def without_markers(body):
    bare = {name: value for name, value in body.items() if name != "cache_control"}
    head = {name: unmarked({"content": body[name]})["content"] for name in ("tools", "system") if name in body}
    return bare | head | {"messages": [unmarked(message) for message in body["messages"]]}


def with_two_markers(body):
    """The client's markers give way to one on the system prompt and the top-level one."""
    bare = without_markers(body)
    system = {"system": marked(bare["system"])} if "system" in bare else {}
    return bare | system | {"cache_control": MARK}


class MeteredSite(Site):
    """With no replicas it goes direct. `rewrite` stands for a plain proxy, such as `with_two_markers`."""

    def __init__(self, model, replicas, rewrite=None, **settings):
        super().__init__(model, replicas, **settings)
        self.rewrite = rewrite
        self.token = "key"
        self.sent = []
        self.prices = self.worlds[0].settings.profiles.get(model).model.prices

    def hear(self, reply, system, messages, tools=(), **fields):
        """Ask, and have the model answer with `reply`, which is text or a list of blocks."""
        scripted = Reply.text(reply) if isinstance(reply, str) else Reply(reply)
        self.emulator.responder = lambda _: scripted
        return self.ask(system, messages, tools, **fields)

    def post(self, world, body, betas, headers):
        body = {name: value for name, value in body.items() if value is not None}
        raw = msgspec.json.encode(self.rewrite(body) if self.rewrite else body)
        at = world.now
        status, _, answer = world.send("/v1/messages", self.headers(betas) | headers, raw)
        reply = msgspec.json.decode(answer)
        assert status == 200, reply
        usage = reply["usage"]
        tokens = usage["input_tokens"] + usage["cache_creation_input_tokens"] + usage["cache_read_input_tokens"]
        self.sent.append(Sent(at, raw, tuple(betas), tokens))
        return reply

    def headers(self, betas):
        headers = {"authorization": f"Bearer {self.token}", "anthropic-version": "2023-06-01"}
        return headers | ({"anthropic-beta": ",".join(betas)} if betas else {})

    def prompt_bills(self):
        """The dollars of each billed request, without its output."""
        usages = [entry.usage for entry in self.emulator.requests if entry.usage]
        return [usage.usd(self.prices) - usage.output * self.prices.output / 1e6 for usage in usages]
