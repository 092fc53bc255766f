"""An agent with a large catalogue, which may stream, and what a model that searches says to it."""

import copy
import json

import anthropic
import httpx2

from keepwarm.emulator import Reply
from tests.support.world import Agent, Result, tool

SEARCH = "tool_search_tool_bm25"
THOUGHT = {"type": "thinking", "thinking": "That is the one."}
PATTERNS = ("mcp__*",)


def catalogue(count=40):
    return [tool("t0"), *(tool(f"mcp__shop__item{number}") for number in range(count))]


def item(number):
    return f"mcp__shop__item{number}"


def search(query, **more):
    return {"type": "server_tool_use", "name": SEARCH, "input": {"query": query}, **more}


def call(name):
    return {"type": "tool_use", "name": name, "input": {"x": "é"}}


def find_and_call(number):
    return search(f"item{number}"), THOUGHT, call(item(number))


def kinds(content):
    return [block["type"] for block in content]


def deferred(result):
    return {entry["name"] for entry in result.wire["tools"] if entry.get("defer_loading")}


def assembled(stream):
    """The message that the SDK makes of a stream, which must number its blocks without a gap."""
    events = [json.loads(line[5:]) for line in stream.splitlines() if line.startswith(b"data:")]
    starts = [event["index"] for event in events if event["type"] == "content_block_start"]
    assert starts == [*range(len(starts))]
    assert [kinds(events).count(kind) for kind in ("message_start", "message_delta", "message_stop")] == [1, 1, 1]
    answer = httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=stream)
    client = anthropic.Anthropic(http_client=httpx2.Client(transport=httpx2.MockTransport(lambda _: answer)))
    with client.messages.stream(model="m", max_tokens=1, messages=[]) as reading:
        return reading.get_final_message().to_dict()


def hits(result, parent):
    """Whether its first pass read all that its parent's last had cached."""
    return result.attempts[0].status == 200 and result.attempts[0].passes[0].read >= parent.seen.passes[-1].cached > 0


class Shopper(Agent):
    def __init__(self, world, tools=None, stream=False, **options):
        super().__init__(world, catalogue() if tools is None else tools, **options)
        self.stream = stream

    def send(self, *reply, stop_reason=None):
        if not self.stream:
            return super().send(*reply, stop_reason=stop_reason)
        content = [*[THOUGHT] * self.thinking, *(reply or [call("t0")])]
        self.world.emulator.responder = lambda _: Reply(copy.deepcopy(content), stop_reason)
        before, body = len(self.world.emulator.requests), self.request() | {"stream": True}
        status, headers, stream = self.raw(body)
        return Result(status, dict(headers), assembled(stream), body, self.world.emulator.requests[before:])

    def raw(self, body):
        headers = {"authorization": f"Bearer {self.key}", "anthropic-version": "2023-06-01", **self.headers}
        return self.world.send("/v1/messages", headers, json.dumps(body).encode())
