"""Carrying tool changes: what `tools` must declare, and what the tail must say."""

from dataclasses import dataclass, field
from typing import Any

from keepwarm.api.profiles import MCP_LISTING_BETA
from keepwarm.api.request import Request
from keepwarm.api.tools import (
    PLACEHOLDER,
    TOOLSET_PREFIX,
    Tool,
    ToolEvent,
    addition_by_definition,
    addition_by_reference,
    removal,
    tombstone,
)
from keepwarm.rewrite.inputs import Inputs, Rebase
from keepwarm.rewrite.offering import Offering, replay
from keepwarm.rewrite.reasons import Reason, Why
from keepwarm.rewrite.state import Insertion, State


@dataclass(slots=True)
class Declaration:
    """The wire's `tools`, and what is on offer before anything new is said."""

    fixed: tuple[Tool, ...]
    passing: tuple[Tool, ...]  # deferred and not referred to, so free to change
    have: Offering
    dangling: bool  # one of keepwarm's own references has lost its definition


@dataclass(slots=True)
class ToolChanges:
    blocks: list[dict[str, Any]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    appended: list[Tool] = field(default_factory=list)  # to declare deferred, for an addition by reference
    waiting: list[str] = field(default_factory=list)


def declare(request: Request, state: State, insertions: tuple[Insertion, ...]) -> Declaration:
    events = [(index, 1, event) for index, event in request.events]
    events += [(insertion.at, 0, event) for insertion in insertions for event in insertion.message.events]
    events.sort(key=lambda placed: placed[:2])
    referred = _referred_to(events)
    fixed = {t.name: t for t in state.tools if not t.deferred or t.name in referred or t.name == PLACEHOLDER.name}
    dangling = False
    if undeclared := [name for name in referred if name not in fixed]:
        before = {tool.name: tool for tool in state.deferred}
        for name in undeclared:
            index, is_clients = referred[name]
            sources = [request.tools.by_name.get(name), before.get(name)]
            if is_clients and request.messages[index].role == "assistant":
                sources.reverse()  # the server's search loaded what the parent declared
            if name in state.touched and not name.startswith(TOOLSET_PREFIX):
                sources.append(tombstone(name))
            if not is_clients:
                dangling = True
            elif tool := next(filter(None, sources), None):
                fixed[name] = tool.with_deferral(True) if tool.takes_deferral else tool
    passing = tuple(tool for tool in request.tools.deferred if tool.name not in fixed)
    have = replay(fixed | {tool.name: tool for tool in passing}, (event for _, _, event in events))
    tools = tuple(fixed.values())
    return Declaration(state.tools if tools == state.tools else tools, passing, have, dangling)


def _referred_to(events: list[tuple[int, int, ToolEvent]]) -> dict[str, tuple[int, int]]:
    """Names that only an entry of `tools` can resolve, each with its first reference."""
    referred: dict[str, tuple[int, int]] = {}
    inline: set[str] = set()
    for index, is_clients, event in events:
        if event.kind == "reset":
            inline.clear()
        elif event.tool:
            inline.add(event.name)
        elif event.kind == "load" or event.name not in inline:
            referred.setdefault(event.name.partition("/")[0], (index, is_clients))
    return referred


def carry_tools(inputs: Inputs, state: State, wire: Declaration, wanted: Offering, *, can_speak: bool) -> ToolChanges:
    have, changes = wire.have, ToolChanges()
    _check_declaration(inputs, wire, wanted)
    if have.offered == wanted.offered and not have.unsure:
        return changes
    usable = inputs.may_use("tools", state.avoided)
    ignored = {PLACEHOLDER.name, *wanted.unsure}
    for name in dict.fromkeys([*have.offered, *sorted(have.unsure)]):
        if name in wanted.offered or name in ignored:
            continue
        if not (usable and can_speak and not inputs.voice.only_adds_tools) and have.known[name] == tombstone(name):
            continue
        if inputs.voice.only_adds_tools:
            raise Rebase(Why.cannot_unload(Why.tool_removed(name)))
        _require(inputs, state, usable, can_speak, Why.tool_removed(name), have.known[name])
        changes.blocks.append(removal(name))
        changes.names.append(name)
    for name, tool in wanted.offered.items():
        current = have.offered.get(name)
        if name in ignored or (current and current.digest == tool.digest and name not in have.unsure):
            continue
        what = Why.tool_changed(name) if current else Why.tool_added(name)
        _require(inputs, state, usable, can_speak or not current, what, tool)
        block, appended = _addition(inputs, wire, tool, what)
        if can_speak:
            changes.blocks.append(block)
            changes.names.append(name)
            changes.appended += appended
        else:
            changes.waiting.append(name)
    return changes


def _require(inputs: Inputs, state: State, usable: bool, placeable: bool, what: Reason, tool: Tool) -> None:
    if not usable:
        raise Rebase(inputs.why_not("tools", state.avoided)(what))
    if not placeable:
        raise Rebase(Why.paused_turn(what))
    if not tool.can_change_later:
        raise Rebase(Why.fixed_type(what))
    if tool.server and any(event.name.startswith(f"{tool.name}/") for _, event in inputs.request.events):
        raise Rebase(Why.server_changed_by_client(what))


def _addition(inputs: Inputs, wire: Declaration, tool: Tool, what: Reason) -> tuple[dict[str, Any], list[Tool]]:
    last = wire.have.known.get(tool.name)
    if last and last.digest == tool.digest and not (tool.name in wire.have.unsure and _inline(inputs, tool)):
        return addition_by_reference(tool.name), [t for t in wire.passing if t.name == tool.name]
    if last and last.kind != tool.kind:
        raise Rebase(Why.name_taken(what))
    if _inline(inputs, tool):
        return addition_by_definition(tool), []
    if inputs.voice.only_adds_tools and (last or not tool.is_custom):
        raise Rebase(Why.only_own_tools(what))
    if last:
        raise Rebase(Why.cannot_redefine(what))
    deferred = tool.with_deferral(True)
    if not (tool.takes_deferral and deferred.deferred and any(not t.deferred for t in wire.fixed)):
        raise Rebase(Why.cannot_defer(what))
    return addition_by_reference(tool.name), [deferred]


def _inline(inputs: Inputs, tool: Tool) -> bool:
    if not inputs.profile.can.inline_tool_definitions:
        return False
    if tool.server:
        # Adding the newer beta ourselves would put blocks in the reply that the client did not ask for.
        newer = any(beta.startswith("mcp-client-") and beta >= MCP_LISTING_BETA for beta in inputs.request.betas)
        return newer and inputs.profile.platform.mcp_listing_pinning
    return tool.is_custom


def _check_declaration(inputs: Inputs, wire: Declaration, wanted: Offering) -> None:
    request = inputs.request
    for tool in wire.fixed if inputs.preface.deferral else ():
        if tool.deferred and tool.name not in wanted.offered and tool.name != PLACEHOLDER.name:
            raise Rebase(Why.still_searchable(Why.tool_removed(tool.name)))
    if request.tools.deferred:
        loaded = {tool.name for tool in wire.fixed if not tool.deferred}
        if request.tools.loaded and not loaded:
            raise Rebase(Why.late_deferred_tools())
        passing = {tool.name: tool for tool in wire.passing}
        for tool in request.tools.deferred:
            inline = tool.name in passing and wire.have.known[tool.name] is not passing[tool.name]
            was_loaded = tool.name in loaded or (inline and tool.name in wire.have.offered)
            if was_loaded and tool.name not in wanted.offered:
                raise Rebase(Why.became_deferred(tool.name))
    forced = request.tools.by_name.get(request.forced_tool or "")
    if forced and not forced.deferred:
        offered = wire.have.offered.get(forced.name)
        in_head = any(tool.digest == forced.digest and not tool.deferred for tool in wire.fixed)
        if not (in_head and offered and offered.digest == forced.digest) and wanted.offered.get(forced.name) is forced:
            raise Rebase(Why.forced_tool(forced.name))


def absent_servers(request: Request, tools: list[Tool]) -> list[str]:
    """MCP servers that the wire's toolsets name and the client has dropped. Their addresses are never stored."""
    toolsets = [tool for tool in tools if tool.name not in request.tools.by_name and tool.server]
    if not toolsets:
        return []
    present = request.mcp_servers
    listed = {server for index in request.notable for server in request.messages[index].listings}
    absent = {tool.server: tool for tool in toolsets if tool.server and tool.server not in present}
    for server, tool in absent.items():
        if server not in listed and not tool.pins_its_listing:
            raise Rebase(Why.server_removed(server))
    return list(absent)
