"""A request as the prompt cache sees it: a run of positions, each with a hash of everything up to it.

`render` is the whole job. Its two halves, `Reading` and `lay_out`, are for callers that hide blocks in between.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct
from xxhash import xxh3_128_digest

from keepwarm.api.profiles import Profile
from keepwarm.api.tokens import MEDIA_TOKENS, TOOL_PROMPT_BEFORE_SYSTEM, scale_for, text_tokens

Json = dict[str, Any]
Segment = Literal["tools", "system", "messages"]

BILLING_PREFIX = "x-anthropic-billing-header:"
BINDING_BETA = "thinking-binding-controls-2026-08-01"
THINKING_KINDS = frozenset({"thinking", "redacted_thinking"})
TOOL_CHANGE_KINDS = frozenset({"tool_addition", "tool_removal"})
UNMARKABLE_KINDS = THINKING_KINDS | {"fallback", "mcp_tool_listing", "directive"}
_WEB_TOOLS = ("web_search_", "web_fetch_")  # these are written into the system prompt, not among the tools

# Token figures that no text explains, fitted to recorded traffic.
_TURN_TOKENS = 4
_REPLY_OPENING_TOKENS = 3
_THINKING_PROMPT_TOKENS = {"enabled": 29, "adaptive": 17}
_FRAME_TOKENS = {"tool": 12, "tool_use": 40, "tool_result": 16}
_FORMAT_PROMPT_TOKENS = 140

_encode = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class Block(Struct, gc=False):
    """One tool, system block or message block."""

    path: str
    segment: Segment
    role: str
    kind: str
    message: int  # its message's index, or -1
    source: Json
    digest: bytes  # of what it says, whatever the key order and markers
    spelling: bytes  # of the key order inside schemas and tool inputs, which only the cache minds
    tokens: int
    ttl: str | None = None
    markable: bool = True
    shown: bool = True  # False when the model does not see it


class Position(Struct, frozen=True, gc=False):
    """The prefix that ends with one block."""

    key: bytes
    tokens: int  # of the whole prefix
    path: str
    segment: Segment
    ttl: str | None  # the lifetime of the marker here, if there is one
    step: int  # what the lookback counts: a run of tool calls, or of tool results, may share one


class Prompt(Struct, frozen=True):
    positions: list[Position]
    tokens: int
    min_cacheable_tokens: int


def digest_of(value: Any) -> bytes:
    """Blind to key order."""
    return xxh3_128_digest(_encode_sorted(value))


def blocks_of(content: str | list[Json] | None) -> list[Json]:
    """A string is shorthand for one text block."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return content or []


def unmarked(block: Json) -> Json:
    return {key: value for key, value in block.items() if key != "cache_control"}


def tool_key(tool: Json) -> str:
    """The name that a tool, or a reference to one, goes by. A toolset has none of its own."""
    kind = tool.get("type")
    if kind in ("mcp_toolset", "mcp_toolset_reference", "mcp_tool_reference"):
        return f"mcp:{tool.get('mcp_server_name') or tool.get('server_name')}"
    return str(tool.get("name") or kind)


def is_deferred(tool: Json) -> bool:
    if tool.get("type") == "mcp_toolset" and (tool.get("default_config") or {}).get("defer_loading"):
        return all(config.get("defer_loading") is not False for config in (tool.get("configs") or {}).values())
    return bool(tool.get("defer_loading"))


def loaded_names(block: Json) -> list[str]:
    """The deferred tools that a search result loads."""
    content = block.get("content")
    if block.get("type") == "tool_search_tool_result" and isinstance(content, dict):
        content = content.get("tool_references")
    elif block.get("type") != "tool_result":
        return []
    if not isinstance(content, list):
        return []
    return [str(part.get("tool_name")) for part in content if part.get("type") == "tool_reference"]


def has_new_input(message: Json) -> bool:
    """Whether this is a user turn with more than tool results."""
    return message["role"] == "user" and any(b["type"] != "tool_result" for b in blocks_of(message["content"]))


class Reading:
    """The blocks of a well-formed request, and what they switch on at the front of the prompt.

    `listings` holds each MCP server's tools, for toolsets that do not pin their own.
    """

    def __init__(self, request: Json, profile: Profile, listings: Mapping[str, list[Json]] | None = None) -> None:
        self.request = request
        self.profile = profile
        self.blocks: list[Block] = []
        self.markers: list[tuple[str, Json]] = []  # every explicit marker, with the path of its block
        self.has_images = self.has_citations = self.has_tool_changes = False
        tools = request.get("tools") or []
        self.has_tools = bool(tools)
        self.has_deferred = any(map(is_deferred, tools))
        self._listings = listings or {}
        self._declared = {tool_key(tool): tool for tool in tools}
        self._definitions = dict(self._declared)
        self._scale = scale_for(profile)

        for index, tool in enumerate(tools):
            if not is_deferred(tool):
                self.blocks.append(self.read(tool, f"tools.{index}", "tools", "tools", kind="tool"))
        for index, block in enumerate(blocks_of(request.get("system"))):
            if index or not block.get("text", "").startswith(BILLING_PREFIX):
                self.blocks.append(self.read(block, f"system.{index}", "system", "instructions"))
        self._read_messages(request.get("messages") or [])

    def _read_messages(self, messages: list[Json]) -> None:
        model = self.profile.model
        newest_first = range(len(messages) - 1, -1, -1)
        last_user = next((i for i in newest_first if messages[i]["role"] == "user"), -1)
        last_input = next((i for i in newest_first if has_new_input(messages[i])), -1)
        first = visible_from = len(self.blocks)
        for index, message in enumerate(messages):
            role, start = message["role"], len(self.blocks)
            if role == "system" and message.get("output_config"):
                directive = {"type": "directive", "output_config": message["output_config"]}
                self.blocks.append(self.read(directive, f"messages.{index}", "messages", role, index))
            for place, source in enumerate(blocks_of(message["content"])):
                block = self.read(source, f"messages.{index}.content.{place}", "messages", role, index)
                if block.kind in THINKING_KINDS:
                    block.shown = model.keeps_earlier_thinking or index > last_input
                elif block.kind == "compaction" and block.shown:
                    visible_from = len(self.blocks)
                self.blocks.append(block)
            if role == "system":
                turn_scoped = message.get("clear_at") == "next_user_message"
                for block in self.blocks[start:]:
                    block.shown = not (model.ignores_system_messages or (turn_scoped and index < last_user))
                    if turn_scoped:
                        block.markable, block.digest = False, xxh3_128_digest(block.digest)
        for block in self.blocks[first:visible_from]:
            block.shown = False

    def read(self, source: Json, path: str, segment: Segment, role: str, message: int = -1, kind: str = "") -> Block:
        """One block. Call it in order: a reference stands for the definition that was read last."""
        kind = kind or source["type"]
        markers_before = len(self.markers)
        spellings: list[Any] = []
        said, tokens = self._tool(source, path, spellings) if kind == "tool" else self._part(source, path, spellings)
        digest = xxh3_128_digest(_encode_sorted((role, said)))
        spelling = xxh3_128_digest(_encode(spellings)) if spellings else b""
        block = Block(path, segment, role, kind, message, source, digest, spelling, round(tokens))
        if len(self.markers) > markers_before:
            block.ttl = self.markers[-1][1].get("ttl") or "5m"
        if kind in UNMARKABLE_KINDS or (kind == "text" and not source.get("text")):
            block.markable = False
        if kind == "mcp_tool_listing" or (kind == "compaction" and source.get("content") is None):
            block.shown = False
        return block

    def _tokens(self, text: bytes) -> float:
        return text_tokens(text) * self._scale

    def _plain(self, source: Json, path: str) -> Json:
        """Without its marker, which is noted, and without nulls, which mean the same as absence."""
        said = {key: value for key, value in source.items() if value is not None}
        if isinstance(marker := said.pop("cache_control", None), dict):
            self.markers.append((path, marker))
        return said

    def _tool(self, tool: Json, path: str, spellings: list[Any]) -> tuple[Json, float]:
        said = self._plain(tool, path)
        if said.get("type") == "custom":
            del said["type"]
        elif said.get("type") == "mcp_toolset":
            said.setdefault("tools", self._listings.get(said.get("mcp_server_name", ""), []))
        spellings.append(said.get("input_schema"))
        return said, _FRAME_TOKENS["tool"] + self._tokens(_encode(said))

    def _expand(self, definition: Json | None, spellings: list[Any]) -> tuple[Json, float]:
        return self._tool(unmarked(definition or {}), "", spellings)

    def _part(self, source: Json, path: str, spellings: list[Any]) -> tuple[Any, float]:
        """What a block says, with each reference to a tool expanded, and its tokens."""
        said = self._plain(source, path)
        kind = said.get("type")
        if kind == "text":
            if not said.get("citations"):
                said.pop("citations", None)
            return said, self._tokens(said.get("text", "").encode())
        if kind == "thinking":
            return said, self._tokens(said.get("thinking", "").encode())
        if kind in ("tool_use", "server_tool_use", "mcp_tool_use"):
            if said.get("caller") == {"type": "direct"}:  # the default, which clients echo or leave out
                del said["caller"]
            spellings.append(said.get("input"))
            call = _encode((said.get("name"), said.get("input")))
            return said, _FRAME_TOKENS["tool_use"] + self._tokens(call)
        if kind == "tool_result":
            parts = [
                self._part(b, f"{path}.content.{i}", spellings) for i, b in enumerate(blocks_of(said.get("content")))
            ]
            said["content"] = [part for part, _ in parts]
            return said, _FRAME_TOKENS[kind] + sum(size for _, size in parts)
        if kind == "tool_reference":
            return self._expand(self._declared.get(said.get("tool_name", "")), spellings)
        if kind == "tool_search_tool_result":
            parts = [self._expand(self._declared.get(name), spellings) for name in loaded_names(said)]
            return (said, [part for part, _ in parts]), _FRAME_TOKENS["tool_result"] + sum(size for _, size in parts)
        if kind in TOOL_CHANGE_KINDS:
            return self._tool_change(said, path, spellings)
        if kind == "compaction":
            self._definitions = dict(self._declared) if "content" in said else self._definitions
            parts = [self._part(change, path, spellings) for change in said.get("tool_changes") or ()]
            said["tool_changes"] = [part for part, _ in parts]
            return said, self._tokens(said.get("content", "").encode()) + sum(size for _, size in parts)
        if kind in ("image", "document", "search_result"):
            self.has_images |= kind == "image"
            self.has_citations |= bool((said.get("citations") or {}).get("enabled"))
            if kind != "search_result" and said.get("source", {}).get("type") not in ("text", "content"):
                return said, MEDIA_TOKENS
        return said, self._tokens(_encode(said))

    def _tool_change(self, said: Json, path: str, spellings: list[Any]) -> tuple[Any, float]:
        self.has_tool_changes = True
        target = said["tool"]
        if target.get("type") == "tool_definition":
            self.has_tools = True
            definition = self._definitions[tool_key(target["definition"])] = target["definition"]
            said["tool"], tokens = self._tool(definition, f"{path}.tool.definition", spellings)
            return said, _FRAME_TOKENS["tool"] if is_deferred(definition) else tokens
        if said["type"] == "tool_removal":
            return said, _FRAME_TOKENS["tool"]
        definition, tokens = self._expand(self._definitions.get(tool_key(target)), spellings)
        return (said, definition), tokens


def effort_of(request: Json, profile: Profile) -> str | None:
    """The top-level effort. Stating the model's default is the same as leaving it out."""
    return (request.get("output_config") or {}).get("effort") or profile.model.default_effort


def settings_of(reading: Reading, betas: Iterable[str]) -> dict[Segment, Json]:
    """What is outside the blocks but part of the key, by the segment from which a change loses the cache."""
    request = reading.request
    thinking = request.get("thinking") or {}
    choice = request.get("tool_choice") or {}
    speed = "fast" if reading.profile.fast_id else request.get("speed") or "standard"
    return {
        "tools": {
            "betas": sorted(set(betas) - {BINDING_BETA}),
            "thinking": (thinking.get("type"), thinking.get("budget_tokens")),
            "effort": effort_of(request, reading.profile),
            "format": (request.get("output_config") or {}).get("format") or request.get("output_format"),
        },
        "system": {"speed": speed, "citations": reading.has_citations},
        "messages": {
            "tool_choice": (
                choice.get("type", "auto"),
                choice.get("name"),
                bool(choice.get("disable_parallel_tool_use")),
            ),
            "images": reading.has_images,
        },
    }


def lay_out(reading: Reading, betas: Iterable[str], *, preamble: bool | None = None, salt: bytes = b"") -> Prompt:
    """Chain the blocks that the model sees.

    The first deferred tool puts hidden text at the very front, and so may the first tool change; `preamble`
    overrides whether it is there. Prompts with different `salt` share no entry.
    """
    request, profile = reading.request, reading.profile
    model = profile.model
    if preamble is None:
        preamble = reading.has_deferred or reading.has_tool_changes
    settings = settings_of(reading, betas)
    hidden = _hidden_tokens(reading, preamble)
    shown = [block for block in reading.blocks if block.shown]
    automatic = request.get("cache_control")
    last_markable = next((block for block in reversed(shown) if block.markable), None) if automatic else None
    runs = ("tool_use", "tool_result") if profile.platform.collapses_tool_runs else ()

    key = xxh3_128_digest(salt + digest_of((profile.model_id, reading.has_tools, preamble)))
    positions: list[Position] = []
    unopened: list[Segment] = ["tools", "system", "messages"]
    segment = role = kind = ""
    tokens = step = 0
    for block in shown:
        while segment != block.segment:
            segment = opened = unopened.pop(0)
            key = xxh3_128_digest(key + digest_of(settings[opened]))
            tokens += hidden[opened]
        if segment == "messages" and block.role != role:
            tokens += _TURN_TOKENS
        step += block.kind != kind or kind not in runs
        role, kind = block.role, block.kind
        if kind == "tool" and (block.source.get("type") or "").startswith(_WEB_TOOLS):
            settings["system"][block.source["type"]] = block.digest
            hidden["system"] += block.tokens
        else:
            key = xxh3_128_digest(key + block.digest + block.spelling)
            tokens += block.tokens
        ttl = block.ttl or ((request["cache_control"].get("ttl") or "5m") if block is last_markable else None)
        positions.append(Position(key, tokens, block.path, block.segment, ttl, step))
    return Prompt(positions, tokens + _REPLY_OPENING_TOKENS, model.min_cacheable_tokens)


def _hidden_tokens(reading: Reading, preamble: bool) -> dict[Segment, int]:
    request, model = reading.request, reading.profile.model
    forced = (request.get("tool_choice") or {}).get("type") in ("any", "tool")
    tool_prompt = (model.forced_tool_prompt_tokens if forced else model.tool_prompt_tokens) * reading.has_tools
    front = TOOL_PROMPT_BEFORE_SYSTEM * reading.has_tools
    output_format = (request.get("output_config") or {}).get("format") or request.get("output_format")
    return {
        "tools": front + model.deferred_prompt_tokens * preamble,
        "system": _THINKING_PROMPT_TOKENS.get((request.get("thinking") or {}).get("type", ""), 0)
        + (_FORMAT_PROMPT_TOKENS + reading.profile.tokens(len(_encode(output_format))) if output_format else 0),
        "messages": max(0, tool_prompt - front),
    }


def render(request: Json, betas: Iterable[str], profile: Profile) -> Prompt:
    """The positions of a decoded request that the API accepts."""
    return lay_out(Reading(request, profile), betas)
