"""An MCP server has 2,000 tools, and the model loads the one it needs. Runs offline, against the emulator."""

import sys
import tempfile

import anthropic

import keepwarm
from keepwarm.emulator import Emulator, Reply

# A stand-in for your own servers, which box.add_mcp("mcp.json") would start.
SERVER = """
from mcp import types
from mcp.server.mcpserver import MCPServer

class Warehouses(MCPServer):
    async def list_tools(self):
        schema = {"type": "object", "properties": {"item": {"type": "string"}}}
        return [
            types.Tool(name=f"{verb}_{n}", description=f"{verb} stock in warehouse {n}.", input_schema=schema)
            for verb in ("count", "order", "move", "audit") for n in range(500)
        ]

    async def call_tool(self, name, arguments, context=None):
        return types.CallToolResult(content=[types.TextContent(text=f"42 {arguments['item']}")])

Warehouses().run()
"""

emulator = Emulator()
emulator.script(
    Reply.tool_use("tool_search", {"query": "count stock in warehouse 317", "limit": 1}),
    Reply.tool_use("mcp__stock__count_317", {"item": "kettles"}),
    Reply.text("There are 42."),
)

with emulator.serve() as url, tempfile.TemporaryDirectory() as tmp, keepwarm.Toolbox(state=f"{tmp}/state.db") as box:
    box.add_mcp({"stock": {"command": sys.executable, "args": ["-c", SERVER]}})

    # For the real API, leave out base_url, api_key, platform and both `state`s.
    middleware = keepwarm.Middleware(state=f"{tmp}/state.db", platform="anthropic")
    client = anthropic.Anthropic(base_url=url, api_key="dummy", middleware=[middleware])
    chat = box.conversation()
    messages = [{"role": "user", "content": "How many kettles are in warehouse 317?"}]
    while True:
        tools = chat.tools(messages)
        reply = client.messages.create(
            model="claude-sonnet-5",
            max_tokens=1024,
            system="You look after our warehouses. " * 200,
            tools=tools,
            messages=messages,
            cache_control={"type": "ephemeral"},
        )
        print(f"sent {len(tools)} tools, read {reply.usage.cache_read_input_tokens} tokens from the cache")
        if not (results := chat.run(reply)):
            break
        print("  ->", results[0]["content"])
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
