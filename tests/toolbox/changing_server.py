"""An MCP server whose tools are the content of a JSON file, two to a page.

    python changing_server.py FILE [--legacy] [--endless] [--http PORT]

Tools named `die`, `hang`, `fail`, `picture`, `failing_picture`, `pid`, `spawn` and `announce` do that.
Any other echoes its call.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

FILE = Path(sys.argv[1])
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def page(cursor):
    tools, start = json.loads(FILE.read_text()), int(cursor or 0)
    has_more = tools[start + 2 :] or "--endless" in sys.argv
    return {"tools": tools[start : start + 2]} | ({"nextCursor": str(start + 2)} if has_more else {})


def call(name, arguments):
    with FILE.with_suffix(".calls").open("a") as calls:
        print(name, file=calls)
    if name == "die":
        os._exit(1)
    if name == "hang":
        time.sleep(600)
    if name == "spawn":
        child = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 30"], stdin=subprocess.DEVNULL)
        return {"content": [{"type": "text", "text": str(child.pid)}]}
    if name.endswith("picture"):
        image = {"type": "image", "mimeType": "image/png", "data": PIXEL}
        return {
            "content": [image, {"type": "audio", "mimeType": "audio/wav", "data": ""}, {"type": "text", "text": ""}],
            "isError": name != "picture",
        }
    text = str(os.getpid()) if name == "pid" else f"{name} {json.dumps(arguments)}"
    return {"content": [{"type": "text", "text": text}], "isError": name == "fail"}


def serve_legacy():
    """The 2025 protocol, spoken directly: it starts far faster than the mcp package imports."""

    def send(**message):
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)

    for request in map(json.loads, sys.stdin):
        method, params = request["method"], request.get("params") or {}
        if method == "initialize":
            info, capabilities = {"name": "changing", "version": "1"}, {"tools": {"listChanged": True}}
            result = {"protocolVersion": "2025-06-18", "serverInfo": info, "capabilities": capabilities}
            send(id=request["id"], result=result)
        elif method == "tools/list":
            send(id=request["id"], result=page(params.get("cursor")))
        elif method == "tools/call":
            if params["name"] == "announce":
                FILE.write_text(json.dumps(params["arguments"]["tools"]))
                send(method="notifications/tools/list_changed")
            send(id=request["id"], result=call(params["name"], params.get("arguments")))
        elif "id" in request:
            send(id=request["id"], error={"code": -32601, "message": "Method not found"})


def serve_modern():
    from mcp import types
    from mcp.server.mcpserver import MCPServer

    class Changing(MCPServer):
        async def list_tools(self):
            return [types.Tool.model_validate(tool) for tool in json.loads(FILE.read_text())]

        async def call_tool(self, name, arguments, context=None):
            if name == "announce":
                FILE.write_text(json.dumps(arguments["tools"]))
                await context.notify_tools_changed()
            if name == "header":
                arguments = context.request_context.request.headers.get("authorization")
            return types.CallToolResult.model_validate(call(name, arguments))

    server = Changing("changing", log_level="CRITICAL")
    if "--http" in sys.argv:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[-1]))
    else:
        server.run()


if __name__ == "__main__":
    serve_legacy() if "--legacy" in sys.argv else serve_modern()
