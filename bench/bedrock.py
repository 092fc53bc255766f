"""The CPU that keepwarm adds on each of Bedrock's routes, beside the Messages route, for an agent with no markers."""

import asyncio
import os
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from contextlib import ExitStack

import aiohttp
import boto3
import uvloop
from aiohttp import web
from msgspec import Raw
from msgspec.json import decode, encode

import keepwarm
from bench.load import processes, servers
from bench.load.traffic import SIZES, Conversation
from keepwarm.bedrock import converse, frames

ROUNDS = 4  # the routes take turns, so that a slow spell of the machine falls on all alike
LOADS = {"20 KB": (30, 7), "4 MB": (2, 21)}  # conversations a round, and requests in each
MODEL = "global.anthropic.claude-opus-5"
PATHS = {
    "Messages": "/anthropic/v1/messages",
    "InvokeModel": f"/model/{MODEL}/invoke-with-response-stream",
    "Converse": f"/model/{MODEL}/converse-stream",
}
DUMMY_KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_EC2_METADATA_DISABLED": "true"}


def converse_frames(call_id, count, request_bytes):
    def frame(name, **fields):
        return frames.event_frame(name, encode(fields))

    yield frame("messageStart", role="assistant")
    yield from [frame("contentBlockDelta", contentBlockIndex=0, delta={"text": "some words "})] * (count - 8)
    yield frame("contentBlockStop", contentBlockIndex=0)
    yield frame("contentBlockStart", contentBlockIndex=1, start={"toolUse": {"toolUseId": call_id, "name": "t0"}})
    yield frame("contentBlockDelta", contentBlockIndex=1, delta={"toolUse": {"input": "{}"}})
    yield frame("contentBlockStop", contentBlockIndex=1)
    yield frame("messageStop", stopReason="tool_use")
    usage = {"inputTokens": 3, "outputTokens": count, "cacheWriteInputTokens": 500}
    yield frame("metadata", usage=usage | {"cacheReadInputTokens": min(request_bytes // 4, 500_000)})


async def upstream(request):
    while await request.content.readany():
        pass
    asked = request.headers.get("x-call-id", ""), int(request.headers.get("x-events", 25)), request.content.total_bytes
    chunks, kind = [*servers.events(*asked)], frames.CONTENT_TYPE
    if "converse" in request.path:
        chunks = [*converse_frames(*asked)]
    elif "invoke" in request.path:
        chunks = [frames.chunk_frame(event.partition(b"data: ")[2].strip()) for event in chunks]
    else:
        kind = "text/event-stream"
    response = web.StreamResponse(headers={"content-type": kind})
    await response.prepare(request)
    for chunk in chunks:
        await response.write(chunk)
    await response.write_eof()
    return response


def conversed(message):
    def block(each):
        if each["type"] == "tool_use":
            return {"toolUse": {"toolUseId": each["id"], "name": each["name"], "input": each["input"]}}
        if each["type"] == "tool_result":
            return {"toolResult": {"toolUseId": each["tool_use_id"], "content": [{"text": each["content"]}]}}
        return {"text": each["text"]}

    content = message["content"]
    return message | {"content": [{"text": content}] if isinstance(content, str) else [*map(block, content)]}


class Agent(Conversation):
    def __init__(self, route, size):
        *shape, self.full_size = SIZES[size]
        super().__init__(*shape, change_every=0)
        self.route, self._conversed = route, []

    def body(self):
        tail = [{"role": "user", "content": [self.last]}] if self.last else []
        if self.route == "Converse":
            self._conversed += [Raw(encode(conversed(decode(raw)))) for raw in self.messages[len(self._conversed) :]]
            tools = [converse.as_tool_entry(decode(tool)) for tool in self.tools]
            head = {"system": [{"text": self.rules}], "toolConfig": {"tools": tools}}
            return encode({"messages": [*self._conversed, *map(conversed, tail)], **head})
        own = {"anthropic_version": converse.INVOKE_VERSION}
        own = {"model": MODEL, "stream": True} if self.route == "Messages" else own
        head = {"max_tokens": 1000, "tools": self.tools, "system": self.rules}
        return encode(own | head | {"messages": self.messages + tail})

    def turns_to_grow(self):
        """keepwarm sees every twentieth turn, and the last two."""
        while self.turns < self.full_size:
            yield
            for _ in range(min(19, self.full_size - self.turns - 2)):
                self.advance()


async def through_the_gateway(session, server, route, size, events, load):
    async def send(agent, events=25):
        headers = {"authorization": "Bearer dummy", "x-call-id": agent.call_id(), "x-events": str(events)}
        async with session.post(server.url + PATHS[route], data=agent.body(), headers=headers) as reply:
            await reply.read()
        assert reply.status == 200 and reply.headers["keepwarm-action"] != "passed", reply.headers
        agent.advance()

    agents = [Agent(route, size) for _ in range(load[0])]
    for agent in agents:
        for _ in agent.turns_to_grow():
            await send(agent)
    before = server.cpu_seconds()
    for agent in agents:
        for _ in range(load[1]):
            await send(agent, events)
    return (server.cpu_seconds() - before) / (load[0] * load[1])


async def gateways(mock):
    with ExitStack() as stack:
        serve = sys.executable, "-m", "keepwarm", "serve", "--port", "{port}", "--upstream", mock.url
        plain = stack.enter_context(processes.started(*serve, "--platform", "bedrock-invoke"))
        signing = stack.enter_context(processes.started(*serve, "--sign", "aws", AWS_REGION="us-east-1", **DUMMY_KEYS))
        ways = {route: (plain, route) for route in PATHS} | {"Converse, signed": (signing, "Converse")}
        cases = {size: (size, 25, load) for size, load in LOADS.items()} | {"2,000 events": ("20 KB", 2000, (6, 7))}
        async with aiohttp.ClientSession() as session:
            for case, arguments in cases.items():
                cpu = defaultdict(float)
                for _ in range(ROUNDS):
                    for name, way in ways.items():
                        cpu[name] += await through_the_gateway(session, *way, *arguments) / ROUNDS * 1000
                print(
                    f"{case:13}", *(f"{name} {ms:.2f} ms ({ms / cpu['Messages']:.2f}x)  " for name, ms in cpu.items())
                )


def in_process(mock, folder):
    """The thread's CPU inside `attach`, less that of botocore's own sending and signing."""
    session = boto3.Session("dummy", "dummy", region_name="us-east-1")
    client = keepwarm.attach(session.client("bedrock-runtime", endpoint_url=mock.url), state=f"{folder}/state.db")
    spent = [0.0]

    def counted(function, sign):
        def call(*arguments):
            began = time.thread_time()
            result = function(*arguments)
            spent[0] += sign * (time.thread_time() - began)
            return result

        return call

    client._make_request = counted(client._make_request, 1)
    client._endpoint.make_request = counted(client._endpoint.make_request, -1)

    def send(agent):
        def fill_in(params, **_):
            params["body"], params["headers"]["x-call-id"] = agent.body(), agent.call_id()

        client.meta.events.register("before-call", fill_in)
        if agent.route == "Converse":
            stream = client.converse_stream(modelId=MODEL)["stream"]
        else:
            stream = client.invoke_model_with_response_stream(modelId=MODEL)["body"]
        client.meta.events.unregister("before-call", fill_in)
        counted(list, 1)(stream._raw_stream.stream())
        agent.advance()

    for size, (conversations, requests) in LOADS.items():
        for route in ("InvokeModel", "Converse"):
            agents = [Agent(route, size) for _ in range(conversations)]
            for agent in agents:
                for _ in agent.turns_to_grow():
                    send(agent)
            spent[0] = 0
            for agent in agents * requests:
                send(agent)
            print(f"{size:13} attach, {route} {spent[0] / conversations / requests * 1000:.2f} ms")


def main():
    warnings.simplefilter("ignore", ResourceWarning)
    with tempfile.TemporaryDirectory() as folder:
        for name in [name for name in os.environ if name.startswith(("AWS_", "KEEPWARM_"))]:
            del os.environ[name]
        os.environ.update(DUMMY_KEYS, HOME=folder)
        with processes.started(sys.executable, "-m", "bench.bedrock", "{port}") as mock:
            print("The gateway's CPU for each request:")
            uvloop.run(gateways(mock))
            in_process(mock, folder)


async def serve(port):
    runner = web.ServerRunner(web.Server(upstream, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", int(port)).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1])) if sys.argv[1:] else main()
