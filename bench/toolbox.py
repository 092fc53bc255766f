"""The toolbox with 527 real tools, emulated, and its start-up with 2 and 20 MCP servers.

python -m bench.toolbox [TOOLS.jsonl]     LiveMCPBench's tools; by default from beside the checkout
"""

import asyncio
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import anthropic
import httpx2
import mcp

from keepwarm import Toolbox
from keepwarm.emulator import Emulator
from tests.toolbox.support import OPUS, SONNET, Agent, ChangingServer, listed, use

LIVEMCP = Path(__file__).parents[2] / "shared/data/toolsearch/livemcp/tools.jsonl"
CONVERSATION_TOKENS = 283_000


def read_tools(path: Path) -> list[dict]:
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [{key: row[key] for key in ("name", "description", "input_schema")} for row in rows]


def filled(tools: list[dict], **options) -> Toolbox:
    box = Toolbox(**options)
    for tool in tools:
        box.add(tool, lambda **_: "ok", defer=True)
    return box


def count(model: str, text: str, tools: list[dict]) -> int:
    client = anthropic.Anthropic(api_key="dummy", http_client=httpx2.Client(transport=Emulator().transport()))
    messages = [{"role": "user", "content": text}]
    return client.messages.count_tokens(model=model, messages=messages, tools=tools or anthropic.omit).input_tokens


def tool_tokens(model: str, tools: list[dict]) -> int:
    return count(model, "hi", tools) - count(model, "hi", [])


def ten_loads(box: Toolbox, tools: list[dict], model: str) -> Agent:
    sample = "Some earlier work. " * 1000
    agent = Agent(box.conversation(), model, sample * -(-CONVERSATION_TOKENS // count(model, sample, [])))
    for tool in tools[::50][:10]:
        agent.load(tool["name"])
    agent.step("tool_search", query="")
    return agent


def catalogue(tools: list[dict]) -> None:
    with filled(tools) as box:
        for model in (OPUS, SONNET):
            everything, first = tool_tokens(model, tools), tool_tokens(model, box.conversation().tools([]))
            print(f"{model}: {len(tools)} tools are {everything:,} tokens, the first request's {first:,}", end=" ")
            print(f"({1 - first / everything:.1%} fewer, emulated)")
            agent = ten_loads(box, tools, model)
            usages = [request.usage for request in agent.answered]
            written = sum(usage.written for usage in usages[1:])
            print(f"  ten loads after {usages[0].written:,} tokens:", end=" ")
            print(f"{len(agent.misses)} misses, {written:,} new tokens written")
        search = [use("tool_search", query="read a file")]
        for label, work in {
            "tools() at request 12": lambda: agent.chat.tools(agent.messages),
            "a new conversation": lambda: box.conversation().tools([]),
            "run() of a search": lambda: agent.chat.run(search),
            "baseline: json.dumps of all the tools": lambda: json.dumps(tools),
        }.items():
            began = time.process_time()
            for _ in range(200):
                work()
            print(f"{label}: {(time.process_time() - began) * 5:.3f} ms of CPU")


async def in_turn(servers: list[ChangingServer]) -> None:
    for server in servers:
        async with mcp.Client(mcp.StdioServerParameters(command=sys.executable, args=server.args)) as client:
            cursor = (await client.list_tools()).next_cursor
            while cursor:
                cursor = (await client.list_tools(cursor=cursor)).next_cursor


def start_up(folder: Path, number: int) -> None:
    tools = [listed(f"tool_{n}") for n in range(10)]
    servers = [ChangingServer(folder, *tools, name=f"s{n}") for n in range(number)]
    began = time.perf_counter()
    asyncio.run(in_turn(servers))
    baseline, began = time.perf_counter() - began, time.perf_counter()
    with Toolbox(deferral="off") as box:
        box.add_mcp({name: entry for server in servers for name, entry in server.config.items()})
        ready = len(box.conversation().tools([]))
        elapsed = time.perf_counter() - began
    print(f"{number} servers: {ready} tools ready in {elapsed:.2f} s; mcp.Client on each in turn {baseline:.2f} s")


def main() -> None:
    path = Path(sys.argv[1]) if sys.argv[1:] and sys.argv[1].endswith(".jsonl") else LIVEMCP
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, KEEPWARM_STATE=f"{folder}/state.db"):
        if path.exists():
            catalogue(read_tools(path))
        else:
            print("Skipping the 527 tools: give the path of LiveMCPBench's tools.jsonl.")
        for number in (2, 20):
            start_up(Path(folder), number)


if __name__ == "__main__":
    main()
