"""Short ways to write requests."""

import json

from keepwarm.emulator import Emulator
from keepwarm.settings import load_profiles

INLINE = "inline-tools-2026-09-15"
BY_REFERENCE = "mid-conversation-tool-changes-2026-07-01"
EFFORT = "mid-conversation-output-config-2026-07-01"
CLEAR_AT = "mid-conversation-system-clear-at-2026-08-21"
BINDING = "thinking-binding-controls-2026-08-01"
COMPACT = "compact-2026-09-04"
THREADS = "message-threads-2026-08-12"
MCP = "mcp-client-2026-09-15"
MARK = {"type": "ephemeral"}
HOUR = {"type": "ephemeral", "ttl": "1h"}
LONG = "Work with care and say what you did. " * 200


def tool(name, **more):
    return {"name": name, "description": f"Runs {name}.", "input_schema": {"type": "object"}, **more}


def text(words, marker=None):
    return {"type": "text", "text": words} | ({"cache_control": marker} if marker else {})


def turn(role, *blocks, **more):
    return {"role": role, "content": [text(b) if isinstance(b, str) else b for b in blocks], **more}


def user(*blocks):
    return turn("user", *blocks)


def assistant(*blocks):
    return turn("assistant", *blocks)


def system(*blocks, **more):
    return turn("system", *blocks, **more)


def define(definition):
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}


def add(name):
    return {"type": "tool_addition", "tool": {"type": "tool_reference", "name": name}}


def remove(name):
    return {"type": "tool_removal", "tool": {"type": "tool_reference", "name": name}}


def use(number, **arguments):
    return {"type": "tool_use", "id": f"toolu_{number}", "name": "a", "input": arguments}


def result(number, content="ok"):
    return {"type": "tool_result", "tool_use_id": f"toolu_{number}", "content": content}


def loads(name):
    return [assistant(use(1)), user(result(1, [{"type": "tool_reference", "tool_name": name}]))]


TOOLS = [tool("a"), tool("later", defer_loading=True)]
HI = user("hi")


class Talk(Emulator):
    def send(self, *messages, betas=(INLINE,), key="k", path="/v1/messages", **fields):
        """The log entry of one request. A field that is None is left out."""
        body = {"model": "claude-opus-5-6", "max_tokens": 100, "tools": TOOLS, "system": LONG, "cache_control": MARK}
        body = {name: value for name, value in (body | fields).items() if value is not None}
        headers = {"x-api-key": key, "anthropic-beta": ",".join(betas)}
        self.response = self.handle("POST", path, headers, json.dumps({**body, "messages": messages or [HI]}).encode())
        return self.requests[-1]


def echo(entry):
    return assistant(*entry.reply["content"])


# Tool changes need a deferred placeholder, so they go with tool search.
NO_SEARCH = {
    "foundry-azure": {"tool_search": False, "tool_changes_by_reference": False, "inline_tool_definitions": False}
}


def without_search():
    """An upstream that takes no deferred tools."""
    return Emulator("foundry-azure", load_profiles(platforms=NO_SEARCH))
