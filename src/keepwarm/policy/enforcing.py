"""Applying a policy's verdict to a request, before the reconciler sees it."""

from functools import lru_cache
from typing import Any

from msgspec import Raw, structs

from keepwarm.api.codec import decode, encode, fields_of, restore_surrogates, with_field, with_marker
from keepwarm.api.messages import blocks_of
from keepwarm.api.request import Request
from keepwarm.api.tools import PLACEHOLDER, TOOLSET_PREFIX, Tool, read_tool, read_tool_change, tombstone

Replaced = dict[str, Tool | None]  # by digest: what to send instead, if anything
SERVER = "mcp_server"  # the kind of a Tool that stands for an entry of `mcp_servers` with no toolset


def definitions(request: Request) -> tuple[list[Tool], set[str]]:
    """Every definition that the client declares, and the digests of those in its own tool_addition blocks."""
    inline = request.inline_tools
    wanted = [*request.tools.entries, *inline]
    if stand_ins := [tool for tool in request.tools.deferred if is_stand_in(tool)]:
        inert = {tool.digest for tool in stand_ins if _is_inert(tool, request)}
        wanted = [*(tool for tool in request.tools.entries if tool.digest not in inert), *inline]
    if servers := request.fields.get("mcp_servers"):
        with_toolset = {tool.server for tool in wanted}
        wanted += [_server(name) for name in dict.fromkeys(map(_server_name, servers)) if name not in with_toolset]
    return wanted, {tool.digest for tool in inline}


def is_stand_in(tool: Tool) -> bool:
    """Whether it has the text of keepwarm's placeholder or of a tombstone, which a Toolbox declares too."""
    return tool.deferred and tool.digest == _stand_in_digest(tool.name)


@lru_cache(50_000)
def _stand_in_digest(name: str) -> str:
    return (PLACEHOLDER if name == PLACEHOLDER.name else tombstone(name)).digest


def _is_inert(stand_in: Tool, request: Request) -> bool:
    """A stand-in escapes the policy only while the request needs it, and does nothing to have it called."""
    uses = {event.kind for _, event in request.events if event.name == stand_in.name and event.tool is None}
    is_needed = stand_in.name == PLACEHOLDER.name or "load" in uses
    return is_needed and "add" not in uses and request.option("tool_choice", "name") != stand_in.name


def _server_name(server: Any) -> str:
    entry = decode(server) if isinstance(server, Raw) else None
    return str(entry.get("name")) if isinstance(entry, dict) else ""


def _server(name: str) -> Tool:
    return structs.replace(read_tool(encode({"type": "mcp_toolset", "mcp_server_name": name})), kind=SERVER)


def enforce(request: Request, replaced: Replaced) -> bytes:
    """The body as the policy leaves it.

    It is always written anew, so that an upstream cannot read a duplicate key differently from the policy.
    """
    fields: dict[str, Any] = dict(request.fields)
    allowed = {tool.name: tool for tool in (replaced.get(t.digest, t) for t in request.tools.entries) if tool}
    refused = {tool.name for tool in definitions(request)[0] if replaced.get(tool.digest, tool) is None}
    loaded = dict.fromkeys(event.name for _, event in request.events if event.kind == "load")
    stones = [tombstone(name) for name in loaded if name in refused and name not in allowed]
    if any(tool.digest in replaced for tool in request.tools.entries):
        fields["tools"] = _tools(request, allowed, stones)
        if not fields["tools"]:
            fields = {key: value for key, value in fields.items() if key not in ("tools", "tool_choice")}
    if any(stone.name == request.option("tool_choice", "name") for stone in stones):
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


def _tools(request: Request, allowed: dict[str, Tool], stones: list[Tool]) -> list[Raw]:
    markers = dict(request.tools.markers)
    raws: list[bytes] = []
    last_loaded = None
    for index, declared in enumerate(request.tools.entries):
        if tool := allowed.get(declared.name):
            last_loaded = last_loaded if tool.deferred else len(raws)
            raws.append(tool.definition)
        if index in markers and last_loaded is not None:
            raws[last_loaded] = with_marker(raws[last_loaded], markers[index])
    return [*map(Raw, raws), *(Raw(stone.definition) for stone in stones)]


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
