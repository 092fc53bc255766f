"""The shape of each part of a request that the emulator reads. Fields and types that it does not know pass."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from keepwarm.api.prompt import Json, blocks_of
from keepwarm.emulator.call import ApiError

_T = TypeVar("_T")
_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_PROPERTY_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


class _Marker(Struct):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] | None = None


class _Block(Struct, kw_only=True):
    type: str
    cache_control: _Marker | None = None


class _Text(_Block):
    text: str
    citations: list[Json] | None = None


class _SystemText(Struct):
    type: Literal["text"]
    text: str
    cache_control: _Marker | None = None


class _Thinking(_Block):
    thinking: str
    signature: str


class _RedactedThinking(_Block):
    data: str


class _ToolUse(_Block):
    id: str
    name: str
    input: Json


class _ToolResult(_Block):
    tool_use_id: str
    content: str | list[Json] | None = None


class _ToolReference(_Block):
    tool_name: str


class _Found(Struct):
    tool_references: list[_ToolReference] | None = None


class _SearchResult(_Block):
    tool_use_id: str
    content: _Found


class _Cited(_Block):
    citations: Json | None = None


class _Media(_Cited, kw_only=True):
    source: Json


class _Target(Struct):
    type: Literal["tool_reference", "mcp_tool_reference", "mcp_toolset_reference", "tool_definition"]
    name: str = ""
    server_name: str = ""
    definition: Json | None = None


class _ToolChange(_Block):
    tool: _Target


class _Compaction(_Block):
    content: str | None = None
    signature: str | None = None
    tool_changes: list[_ToolChange] | None = None


class _Listing(_Block):
    mcp_server_name: str
    tools: list[Json]


class _Tool(Struct, kw_only=True):
    type: str | None = None
    name: str | None = None
    defer_loading: bool | None = None
    cache_control: _Marker | None = None


class _Schema(Struct):
    type: Literal["object"]
    properties: Json | None = None
    required: list[str] | None = None


class _CustomTool(_Tool, kw_only=True):
    name: str
    input_schema: _Schema
    description: str | None = None


class _Toolset(_Tool, kw_only=True):
    mcp_server_name: str
    default_config: Json | None = None
    configs: dict[str, Json] | None = None
    tools: list[Json] | None = None


class _OutputConfig(Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]
    output_config: _OutputConfig | None = None


class _Binding(Struct):
    prefix_mismatch_behavior: Literal["error", "drop_block"] | None = None


class _ThinkingConfig(Struct):
    type: str
    budget_tokens: Annotated[int, Meta(ge=1024)] | None = None
    block_binding: _Binding | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None


class _Thread(Struct):
    type: Literal["create", "continue"]
    previous_message_id: str | None = None


class _Diagnostics(Struct):
    previous_message_id: str | None = None


class _Named(Struct):
    name: str


class _Fallback(Struct):
    model: str


class _Amount(Struct):
    type: str
    value: Annotated[int, Meta(ge=0)] = 0


class _Edit(Struct):
    type: str
    trigger: _Amount | None = None
    keep: _Amount | str | None = None
    exclude_tools: list[str] | None = None


class _ContextManagement(Struct):
    edits: list[_Edit] | None = None


class _Request(Struct):
    model: str
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    system: str | list[_SystemText] | None = None
    tools: list[Json] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig | None = None
    cache_control: _Marker | None = None
    stream: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=1)] | None = None
    thread: _Thread | None = None
    diagnostics: _Diagnostics | None = None
    mcp_servers: list[_Named] | None = None
    fallbacks: list[_Fallback] | Literal["default"] | None = None
    context_management: _ContextManagement | None = None


_BLOCKS: dict[str, type[_Block]] = {
    "text": _Text,
    "thinking": _Thinking,
    "redacted_thinking": _RedactedThinking,
    "tool_use": _ToolUse,
    "server_tool_use": _ToolUse,
    "tool_result": _ToolResult,
    "tool_reference": _ToolReference,
    "tool_search_tool_result": _SearchResult,
    "image": _Media,
    "document": _Media,
    "search_result": _Cited,
    "tool_addition": _ToolChange,
    "tool_removal": _ToolChange,
    "compaction": _Compaction,
    "mcp_tool_listing": _Listing,
}


def shaped(value: Any, shape: type[_T], path: str = "") -> _T:
    """Convert, or refuse with a path in the API's notation."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        path += place.rstrip("`").replace("[", ".").replace("]", "")
        if missing := re.fullmatch("Object missing required field `(.*)`", problem):
            path, problem = f"{path}.{missing[1]}", "Field required"
        raise ApiError(f"{path.lstrip('.') or 'body'}: {problem}") from error


def check_request(request: Any) -> None:
    shaped(request, _Request)
    for index, tool in enumerate(request.get("tools") or ()):
        _check_tool(tool, f"tools.{index}")
    for index, message in enumerate(request["messages"]):
        if not isinstance(message["content"], str):
            for place, block in enumerate(message["content"]):
                check_block(block, f"messages.{index}.content.{place}")


def check_block(block: Json, path: str) -> None:
    kind = block.get("type")
    shaped(block, _BLOCKS.get(kind, _Block) if isinstance(kind, str) else _Block, path)
    if kind == "text":
        for place, citation in enumerate(block.get("citations") or ()):
            if citation.get("cache_control"):
                raise ApiError(f"{path}.citations.{place}: cache_control cannot be set for citations")
    elif kind == "tool_result":
        for place, part in enumerate(blocks_of(block.get("content"))):
            check_block(part, f"{path}.content.{place}")
            if part["type"] == "text" and not part["text"] and part.get("cache_control"):
                raise ApiError(f"{path}.content.{place}: cache_control cannot be set for empty text blocks")
            if block.get("is_error") and part["type"] != "text":
                raise ApiError(f"{path}.tool_result: all content must be type `text` if `is_error` is true")
    elif kind == "compaction":
        for place, change in enumerate(block.get("tool_changes") or ()):
            if change["type"] not in ("tool_addition", "tool_removal"):
                raise ApiError(f"{path}.tool_changes.{place}.type: Input should be 'tool_addition' or 'tool_removal'")
            check_block(change, f"{path}.tool_changes.{place}")
    elif kind in ("tool_addition", "tool_removal") and block["tool"]["type"] == "tool_definition":
        if kind == "tool_removal":
            raise ApiError(f"{path}.tool: a tool_removal takes a reference, not a definition")
        _check_tool(block["tool"].get("definition"), f"{path}.tool.definition")


def _check_tool(tool: Any, path: str) -> None:
    kind = shaped(tool, _Tool, path).type
    if kind == "mcp_toolset":
        shaped(tool, _Toolset, path)
    elif kind in (None, "custom"):
        if not _TOOL_NAME.fullmatch(shaped(tool, _CustomTool, f"{path}.custom").name):
            raise ApiError(f"{path}.custom.name: String should match pattern '^{_TOOL_NAME.pattern}$'")
        if not all(map(_PROPERTY_NAME.fullmatch, tool["input_schema"].get("properties") or ())):
            raise ApiError(
                f"{path}.custom.input_schema.properties: Property keys should match pattern "
                f"'^{_PROPERTY_NAME.pattern}$'"
            )
        if not tool["input_schema"].keys().isdisjoint(("oneOf", "allOf", "anyOf")):
            raise ApiError(
                f"{path}.custom.input_schema: input_schema does not support oneOf, allOf, or anyOf at the top level"
            )
