"""Tool definitions, and the blocks that change which of them are on offer."""

from collections.abc import Iterable
from hashlib import sha256
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_digest

from keepwarm.api.codec import Json, canonical, decode, encode, fields_of, fingerprint, marker_of, with_field
from keepwarm.api.tokens import tool_tokens

TOOLSET_PREFIX = "mcp:"
SEARCH_NAMES = ("tool_search_tool_bm25", "tool_search_tool_regex")
_DEFERRABLE_TYPES = (
    *("advisor_", "bash_", "code_execution_", "computer_2", "mcp_toolset"),
    *("memory_", "text_editor_", "web_fetch_", "web_search_"),
)
_DEFAULTS = {"description": "", "strict": False, "input_examples": [], "allowed_callers": ["direct"]}
_NO_ARGUMENTS = {"type": "object", "properties": {}}


class Tool(Struct, frozen=True, gc=False):
    name: str  # `mcp:SERVER` for an MCP toolset, `type:TYPE` for another entry without a name
    digest: str  # sha256 of the sorted JSON, less its marker and its deferral
    definition: bytes  # compact, in the client's key order, less its marker
    kind: str  # "custom", or the `type` of a server or built-in tool
    deferred: bool
    key: bytes = b""  # a short hash of `definition`, since the cache minds the order of keys
    tokens: float = 0

    @property
    def server(self) -> str | None:
        return self.name.removeprefix(TOOLSET_PREFIX) if self.kind == "mcp_toolset" else None

    @property
    def is_custom(self) -> bool:
        return self.kind == "custom"

    @property
    def runs_on_the_server(self) -> bool:
        """The model gets its result within the same reply."""
        return self.kind.startswith(("web_search", "web_fetch", "code_execution", "tool_search", "mcp_toolset"))

    @property
    def can_change_later(self) -> bool:
        """A tool change cannot name a search tool, or an entry that has no name."""
        return not (self.name.startswith("type:") or self.kind.startswith("tool_search"))

    @property
    def takes_deferral(self) -> bool:
        """The API refuses `defer_loading` on some types, so only those that are known to take it count."""
        return self.is_custom or self.kind.startswith(_DEFERRABLE_TYPES)

    @property
    def pins_its_listing(self) -> bool:
        """An MCP toolset that lists its tools, so that the API need not ask the server."""
        return decode(self.definition).get("tools") is not None

    def canonical(self) -> bytes:
        """The bytes that `digest` is the hash of."""
        return canonical(_without_deferral(decode(self.definition))[0])

    def as_signed(self) -> bytes:
        """What thinking is signed over, which leaves out a field that is at its default."""
        entry = _without_deferral(decode(self.definition))[0]
        return canonical({name: value for name, value in entry.items() if value != _DEFAULTS.get(name)})

    def is_written_like(self, other: "Tool") -> bool:
        """Deferral aside. The order of keys counts, since the model writes its arguments in the schema's order."""
        if self.key == other.key:
            return True
        ours, theirs = (_without_deferral(decode(tool.definition))[0] for tool in (self, other))
        return encode(ours) == encode(theirs)

    def with_deferral(self, deferred: bool) -> "Tool":
        if deferred == self.deferred:
            return self
        if self.server is None:
            return read_tool(with_field(self.definition, "defer_loading", deferred or None))
        config = with_field(fields_of(self.definition).get("default_config", b"{}"), "defer_loading", deferred or None)
        return read_tool(with_field(self.definition, "default_config", Raw(config)))


def read_tool(source: Json) -> Tool:
    return read_marked_tool(source)[0]


def read_marked_tool(source: Json) -> tuple[Tool, bytes | None]:
    entry = decode(source)
    if "cache_control" in entry:
        source = with_field(source, "cache_control", None)
    marker = marker_of(entry)
    kind = entry.get("type") or "custom"
    name = TOOLSET_PREFIX + entry["mcp_server_name"] if kind == "mcp_toolset" else entry.get("name", f"type:{kind}")
    if not (isinstance(name, str) and isinstance(kind, str)):
        raise TypeError("a tool's name and type must be strings")
    entry, deferred = _without_deferral(entry)
    digest = sha256(canonical(entry)).hexdigest()
    compact = msgspec.json.format(bytes(source), indent=-1)
    return Tool(name, digest, compact, kind, deferred, xxh3_64_digest(compact), tool_tokens(compact)), marker


def _without_deferral(entry: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    if entry.get("type") != "mcp_toolset":
        return entry, bool(entry.pop("defer_loading", False))
    if any("defer_loading" in config for config in (entry.get("configs") or {}).values()):
        return entry, False  # partly deferred, so partly in the prefix
    config = entry.pop("default_config", None) or {}
    deferred = bool(config.pop("defer_loading", False))
    return entry | ({"default_config": config} if config else {}), deferred


def _inert_tool(name: str, description: str) -> Tool:
    entry = {"name": name, "description": description, "input_schema": _NO_ARGUMENTS, "defer_loading": True}
    return read_tool(encode(entry))


# The first deferred tool adds a hidden preamble to the prompt, so one is declared before anything is cached.
PLACEHOLDER = _inert_tool("keepwarm_placeholder", "Reserved. Never call this tool.")


def tombstone(name: str) -> Tool:
    """Stands for a tool that is gone while the history still names it, which the API would refuse."""
    return _inert_tool(name, "This tool is no longer available. Do not call it.")


class Loaded(NamedTuple):
    """The tools of a list that are in the prompt, as the cache sees them."""

    tools: tuple[Tool, ...] = ()
    keys: bytes = b""
    tokens: float = 0

    @classmethod
    def among(cls, tools: Iterable[Tool]) -> "Loaded":
        loaded = tuple([tool for tool in tools if not tool.deferred])
        return cls(loaded, b"".join([tool.key for tool in loaded]), sum([tool.tokens for tool in loaded]))


class ToolList(Struct, frozen=True):
    """A request's `tools`."""

    entries: tuple[Tool, ...] = ()
    loaded: tuple[Tool, ...] = ()
    deferred: tuple[Tool, ...] = ()
    built_in: tuple[Tool, ...] = ()
    by_name: dict[str, Tool] = {}
    markers: tuple[tuple[int, bytes], ...] = ()
    form: int = 0  # of the loaded tools as written: order and key order count
    content: int = 0  # of the same as a set
    size: int = 0  # of the same, in bytes
    in_prompt: Loaded = Loaded()

    @classmethod
    def of(cls, marked: list[tuple[Tool, bytes | None]]) -> "ToolList":
        entries = tuple(tool for tool, _ in marked)
        loaded = tuple(tool for tool in entries if not tool.deferred)
        by_name = {tool.name: tool for tool in entries}
        if len(by_name) < len(entries):
            raise ValueError("two tools have the same name")
        return cls(
            entries,
            loaded,
            tuple(tool for tool in entries if tool.deferred),
            tuple(tool for tool in entries if tool.kind != "custom"),
            by_name,
            tuple((index, marker) for index, (_, marker) in enumerate(marked) if marker),
            fingerprint(b"".join(tool.definition for tool in loaded)),
            fingerprint("".join(sorted(tool.digest for tool in loaded)).encode()),
            sum(len(tool.definition) for tool in loaded),
            Loaded.among(loaded),
        )


class ToolEvent(Struct, frozen=True, gc=False):
    """`load` is a tool search result. `reset` is a compaction block, whose own changes follow as `compacted`."""

    kind: Literal["add", "remove", "load", "reset"]
    name: str = ""
    tool: Tool | None = None
    compacted: bool = False


def read_tool_change(block: Json, *, compacted: bool = False) -> ToolEvent:
    fields = fields_of(block)
    kind: Literal["add", "remove"] = "add" if decode(fields["type"]) == "tool_addition" else "remove"
    target = decode(fields["tool"])
    if target.get("type") == "tool_definition":
        tool = read_tool(fields_of(fields["tool"])["definition"])
        return ToolEvent(kind, tool.name, tool, compacted)
    name = target.get("name", "")
    if "server_name" in target:
        name = TOOLSET_PREFIX + target["server_name"] + (name and f"/{name}")
    return ToolEvent(kind, str(name), None, compacted)


def removal(name: str) -> dict[str, Any]:
    return {"type": "tool_removal", "tool": _reference_to(name)}


def addition_by_reference(name: str) -> dict[str, Any]:
    return {"type": "tool_addition", "tool": _reference_to(name)}


def addition_by_definition(tool: Tool) -> dict[str, Any]:
    definition = Raw(tool.with_deferral(False).definition)
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": definition}}


def _reference_to(name: str) -> dict[str, str]:
    if name.startswith(TOOLSET_PREFIX):
        return {"type": "mcp_toolset_reference", "server_name": name.removeprefix(TOOLSET_PREFIX)}
    return {"type": "tool_reference", "name": name}
