"""Comparing tool definitions, and replacing or dropping them wherever a request can declare one."""

from typing import Any, Protocol, cast

from msgspec import Raw, structs

from keepwarm.api.codec import decode, encode, fields_of, restore_surrogates, with_field, with_marker
from keepwarm.api.dialect import Fields
from keepwarm.api.messages import blocks_of
from keepwarm.api.request import Request
from keepwarm.api.tools import TOOLSET_PREFIX, Tool, read_tool, read_tool_change, tombstone

Replaced = dict[str, Tool | None]  # by digest: what to send instead, if anything
SERVER = "mcp_server"  # the kind of a Tool that stands for an entry of `mcp_servers` with no toolset


class ToolReplacer(Protocol):
    """The side of a dialect that applies a policy."""

    def with_tools_replaced(self, request: Request, replaced: Replaced) -> Fields:
        """All native fields, as a policy leaves them."""


def changed_fields(old: Tool, new: Tool) -> set[str]:
    before, after = decode(old.definition), decode(new.definition)
    keys = (before.keys() | after.keys()) - {"cache_control", "defer_loading"}
    return {key for key in keys if before.get(key) != after.get(key)}


def forced_tool(request: Request) -> object:
    return request.option("tool_choice", "name")


def servers_without_toolset(request: Request, tools: list[Tool]) -> list[Tool]:
    """An entry of `mcp_servers` offers its tools even if none of `tools` is its toolset."""
    names = dict.fromkeys(map(_server_name, request.fields.get("mcp_servers") or ()))
    with_toolset = {tool.server for tool in tools} if names else ()
    return [_server(name) for name in names if name not in with_toolset]


def _server_name(server: Any) -> str:
    entry = decode(server) if isinstance(server, Raw) else None
    return str(entry.get("name")) if isinstance(entry, dict) else ""


def _server(name: str) -> Tool:
    return structs.replace(read_tool(encode({"type": "mcp_toolset", "mcp_server_name": name})), kind=SERVER)


def with_tools_replaced(request: Request, replaced: Replaced, refused: set[str]) -> bytes:
    """The body written anew. `refused` has the names of the definitions that nothing replaces."""
    if request.dialect:
        return restore_surrogates(encode(cast(ToolReplacer, request.dialect).with_tools_replaced(request, replaced)))
    fields: dict[str, Any] = dict(request.fields)
    allowed = {tool.name: tool for tool in (replaced.get(t.digest, t) for t in request.tools.entries) if tool}
    # The API refuses a reference to a tool that is not declared, so a tombstone takes the place of a refused one.
    loaded = dict.fromkeys(event.name for _, event in request.events if event.kind == "load")
    tombstones = [tombstone(name) for name in loaded if name in refused and name not in allowed]
    if any(tool.digest in replaced for tool in request.tools.entries):
        fields["tools"] = _tools(request, allowed, tombstones)
        if not fields["tools"]:
            fields = {key: value for key, value in fields.items() if key not in ("tools", "tool_choice")}
    if any(stone.name == forced_tool(request) for stone in tombstones):
        fields.pop("tool_choice", None)
    defined = set(allowed)
    messages: dict[int, Raw | None] = {}
    for index in request.notable if replaced else ():
        if request.messages[index].role == "system" and request.messages[index].events:
            messages[index] = _system_message(request.history[index], replaced, refused, defined)
    if refused and (servers := fields.get("mcp_servers")):
        gone = refused - defined
        fields["mcp_servers"] = [server for server in servers if TOOLSET_PREFIX + _server_name(server) not in gone]
    fields["messages"] = request.history.spliced(messages)
    return restore_surrogates(encode(fields))


def _tools(request: Request, allowed: dict[str, Tool], tombstones: list[Tool]) -> list[Raw]:
    """A deferred tool cannot carry a cache marker, so a marker moves back to the nearest loaded tool that stays."""
    markers = dict(request.tools.markers)
    raws: list[bytes] = []
    last_loaded = None
    for index, declared in enumerate(request.tools.entries):
        if tool := allowed.get(declared.name):
            last_loaded = last_loaded if tool.deferred else len(raws)
            raws.append(tool.definition)
        if index in markers and last_loaded is not None:
            raws[last_loaded] = with_marker(raws[last_loaded], markers[index])
    return [*map(Raw, raws), *(Raw(stone.definition) for stone in tombstones)]


def _system_message(source: Raw, replaced: Replaced, refused: set[str], defined: set[str]) -> Raw | None:
    blocks, kept = blocks_of(source), list[Raw]()
    for block in blocks:
        if decode(fields_of(block)["type"]) not in ("tool_addition", "tool_removal"):
            kept.append(block)
        elif (event := read_tool_change(block)).tool is None:
            name = event.name.partition("/")[0]
            kept += [block] if name in defined or name not in refused else []
        elif tool := replaced.get(event.tool.digest, event.tool):
            defined.add(tool.name)
            target = {"type": "tool_definition", "definition": Raw(tool.definition)}
            kept.append(block if tool is event.tool else Raw(with_field(block, "tool", target)))
    if kept == blocks:
        return source
    return Raw(with_field(source, "content", kept)) if kept or "output_config" in fields_of(source) else None
