import itertools
import json
import sys
import time
from pathlib import Path

import anthropic
import httpx2

import keepwarm
from keepwarm.emulator import Emulator, Reply

OPUS, SONNET = "claude-opus-5-6", "claude-sonnet-5"
_ids = itertools.count()


def use(name, /, **arguments):
    return {"type": "tool_use", "id": f"toolu_{next(_ids)}", "name": name, "input": arguments}


def call(chat, name, /, **arguments):
    (result,) = chat.run([use(name, **arguments)])
    return result


def text(result):
    content = result["content"]
    return content if isinstance(content, str) else "\n".join(block.get("text", "") for block in content)


def offered(chat, messages=()):
    return {tool["name"]: tool.get("description") for tool in chat.tools(messages)}


def definition(name, description="A tool.", **properties):
    return {"name": name, "description": description, "input_schema": {"type": "object", "properties": properties}}


def listed(name, description="A tool.", *, read_only=False, schema=None):
    schema = schema or {"type": "object"}
    return {"name": name, "description": description, "inputSchema": schema, "annotations": {"readOnlyHint": read_only}}


def eventually(check):
    deadline = time.monotonic() + 20
    while not check():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


class ChangingServer:
    def __init__(self, folder, *tools, name="srv", flags=("--legacy",)):
        self.file = folder / f"{len(list(folder.iterdir()))}.json"
        self.set(*tools)
        self.args = [str(Path(__file__).with_name("changing_server.py")), str(self.file), *flags]
        self.config = {name: {"command": sys.executable, "args": self.args}}

    def set(self, *tools):
        self.file.write_text(json.dumps(tools))

    @property
    def calls(self):
        path = self.file.with_suffix(".calls")
        return path.read_text().split() if path.exists() else []


class Agent:
    """A loop through the middleware to the emulator, in which the test plays the model."""

    def __init__(self, chat, model=OPUS, opening="Let us begin. " * 800):
        self.chat, self.model, self.emulator, self.options = chat, model, Emulator(), {}
        self.messages = [{"role": "user", "content": opening}]
        self.client = anthropic.Anthropic(
            api_key="dummy",
            base_url="http://127.0.0.1:9",  # never dialled: the transport answers
            http_client=httpx2.Client(transport=self.emulator.transport()),
            middleware=[keepwarm.Middleware(platform="anthropic")],
        )

    def send(self, **options):
        return self.client.beta.messages.create(
            model=self.model,
            max_tokens=1000,
            tools=self.chat.tools(self.messages),
            messages=self.messages,
            cache_control={"type": "ephemeral"},
            **self.options | options,
        )

    def step(self, name, /, **arguments):
        """One request, whose reply calls this tool. Gives the call's result."""
        return self.play(Reply.tool_use(name, arguments, thinking="Hm." if self.model == OPUS else None))

    def play(self, scripted):
        self.emulator.script(scripted)
        reply = self.send()
        results = self.chat.run(reply)
        self.messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
        return results[0]

    def load(self, name):
        return self.step("tool_search", query=f"select:{name}")

    @property
    def answered(self):
        return [request for request in self.emulator.requests if request.status == 200]

    @property
    def misses(self):
        """The requests that did not read all that the one before had cached."""
        pairs = enumerate(itertools.pairwise(request.passes for request in self.answered), 1)
        return [index for index, (last, now) in pairs if now[0].read < last[-1].cached]
