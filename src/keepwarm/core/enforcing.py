"""Applying a policy's verdict to a request, before the reconciler sees it."""

from typing import Any

from msgspec import Raw

from keepwarm.core.codec import decode, encode, fields_of, restore_surrogates, with_field, with_marker
from keepwarm.core.messages import blocks_of
from keepwarm.core.request import Request
from keepwarm.core.tools import Tool, read_tool_change, tombstone

Replaced = dict[str, Tool | None]  # by digest: what to send instead, if anything


def definitions(request: Request) -> tuple[list[Tool], set[str]]:
    """Every definition that the client declares, and the digests of those in its own tool_addition blocks."""
    inline = request.inline_tools
    return [*request.tools.entries, *inline], {tool.digest for tool in inline}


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
        if servers := fields.get("mcp_servers"):
            gone = {tool.server for tool in request.tools.entries if tool.name not in allowed}
            fields["mcp_servers"] = [server for server in servers if decode(server).get("name") not in gone]
    defined = set(allowed)
    messages: dict[int, Raw | None] = {}
    for index in request.notable if replaced else ():
        if request.messages[index].role == "system" and request.messages[index].events:
            messages[index] = _system_message(request.history[index], replaced, refused, defined)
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
