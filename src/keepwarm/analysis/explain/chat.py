"""OpenAI's chat format, read as the Messages format that a proxy turns it into.

A proxy's log may mix the two, so whatever is in the Messages format already is left as it is.
"""

from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

from msgspec import Struct, ValidationError, json

from keepwarm.api.codec import decode
from keepwarm.api.events import read_events, read_json
from keepwarm.api.prompt import Json, blocks_of
from keepwarm.api.reply import is_whole

_INSTRUCTING = ("system", "developer")
_ROLES = {"developer": "system", "tool": "user"}
_TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}


class _Entry(Struct):
    role: str | None = None
    type: str | None = None
    output_config: Any = None


class _Outline(Struct):
    messages: list[_Entry]
    tools: list[_Entry] | None = None


def is_chat(body: bytes) -> bool:
    """A chat with no system prompt and no tools reads the same in both formats."""
    try:
        outline = json.decode(body, type=_Outline)
    except ValidationError:
        return False
    opens_with_instructions = any(m.role in _INSTRUCTING and not m.output_config for m in outline.messages[:1])
    has_functions = any(tool.type == "function" for tool in outline.tools or ())
    return opens_with_instructions or has_functions or any(message.role == "tool" for message in outline.messages)


def as_request(body: Json) -> Json:
    instructions = [*takewhile(lambda message: message["role"] in _INSTRUCTING, body["messages"])]
    turns = groupby(body["messages"][len(instructions) :], lambda message: _ROLES.get(message["role"], message["role"]))
    asked = _given(effort=body.get("reasoning_effort"), format=body.get("response_format"))
    return _given(**body) | _given(
        system=[block for message in instructions for block in _blocks(message)],
        messages=[{"role": role, "content": [b for message in turn for b in _blocks(message)]} for role, turn in turns],
        tools=[*map(_tool, body.get("tools") or ())],
        tool_choice=_tool_choice(body.get("tool_choice")),
        max_tokens=body.get("max_tokens") or body.get("max_completion_tokens") or 4096,
        output_config=asked,
        metadata=_given(user_id=body.get("user")),
    )


def as_reply(reply: bytes) -> Json | None:
    """None if it is no chat completion. Of a stream only the usage is read, since the next request has the rest."""
    parts = [read_json(reply)] if is_whole(reply) else [event for _, event in read_events(reply)]
    parts = [part for part in parts if isinstance(part, dict) and "choices" in part]
    if not parts:
        return None
    last = next((part for part in reversed(parts) if part.get("usage")), parts[-1])
    content = [block for choice in last["choices"][:1] if "message" in choice for block in _blocks(choice["message"])]
    return _given(type="message", id=last.get("id"), model=last.get("model"), content=content, usage=last.get("usage"))


def _given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def _blocks(message: Json) -> list[Json]:
    blocks = [*(message.get("thinking_blocks") or ()), *map(_block, blocks_of(message.get("content") or []))]
    blocks += map(_tool_use, message.get("tool_calls") or ())
    if message.get("role") == "tool":
        blocks = [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": blocks}]
    if blocks and message.get("cache_control"):
        blocks[-1] |= {"cache_control": message["cache_control"]}
    return blocks


def _block(part: Json) -> Json:
    match part:
        case {"image_url": {"url": url} | str(url)}:
            kind = "image"
        case {"file": {"file_data": url} | {"file_id": url}}:
            kind = "document"
        case _:
            return part
    media_type, is_inline, data = url.removeprefix("data:").partition(";base64,")
    source = {"type": "base64", "media_type": media_type, "data": data} if is_inline else {"type": "url", "url": url}
    return _given(type=kind, source=source, cache_control=part.get("cache_control"))


def _tool_use(call: Json) -> Json:
    arguments = call["function"].get("arguments") or "{}"
    with suppress(ValueError, TypeError):  # A model that was cut off leaves half of its JSON.
        arguments = decode(arguments)
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments}


def _tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        return tool
    fields = _given(**tool["function"]) | {key: tool[key] for key in tool if key not in ("type", "function")}
    return {"input_schema": fields.pop("parameters", {"type": "object"})} | fields


def _tool_choice(choice: Any) -> Any:
    match choice:
        case {"function": {"name": name}}:
            return {"type": "tool", "name": name}
        case str():
            return {"type": _TOOL_CHOICES[choice]}
    return choice
