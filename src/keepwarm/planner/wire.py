"""Writing the wire request. What keepwarm did not change is spliced in as the client wrote it."""

from typing import Any

from msgspec import Raw

from keepwarm.api.codec import decode, encode, restore_surrogates, with_marker
from keepwarm.api.messages import with_block_marker, without_thinking
from keepwarm.api.profiles import INLINE_TOOLS_BETA, TOOL_CHANGES_BETA
from keepwarm.api.request import Request
from keepwarm.api.tools import PLACEHOLDER, Tool
from keepwarm.planner.inputs import Inputs
from keepwarm.planner.markers import MESSAGES, SYSTEM, TOOLS, message_markers
from keepwarm.planner.state import Marker, State

# A removed server's toolset stays declared, and its listing is pinned, so the API never calls this address.
_ABSENT_SERVER_URL = "https://removed.invalid/"


def beta_family(name: str) -> str:
    """The first word of a tool's type is the first word of its beta: computer_20251124, computer-use-2025-11-24."""
    return name.replace("_", "-").partition("-")[0]


def betas(inputs: Inputs, state: State) -> tuple[str, ...]:
    sent, can = inputs.request.betas, inputs.profile.can
    needed = [*state.betas] if can.system_messages else []
    if state.prepared and can.tool_changes_by_reference and INLINE_TOOLS_BETA not in sent:
        needed.append(INLINE_TOOLS_BETA if can.inline_tool_definitions else TOOL_CHANGES_BETA)
    if state.tool_betas:
        families = set(map(beta_family, sent))
        needed += [beta for beta in state.tool_betas if beta_family(beta) not in families]
    return tuple(dict.fromkeys([*sent, *needed])) if set(needed) - set(sent) else sent


def declared_tools(inputs: Inputs, state: State) -> tuple[Tool, ...]:
    """The client's own order wherever that leaves the prefix as it is."""
    declared, fixed = inputs.request.tools, state.tools
    if not inputs.profile.can.tool_changes_by_reference and not any(
        event.name == PLACEHOLDER.name for _, event in inputs.request.events
    ):
        fixed = tuple(tool for tool in fixed if tool.name != PLACEHOLDER.name or tool.name in declared.by_name)
    count = len(declared.loaded)
    rest = fixed[count:]
    if fixed[:count] == declared.loaded and all(t.deferred and declared.by_name.get(t.name, t) == t for t in rest):
        return declared.entries + tuple(tool for tool in rest if tool.name not in declared.by_name)
    return fixed + state.deferred


def body(inputs: Inputs, state: State, tools: tuple[Tool, ...], markers: list[Marker], absent: list[str]) -> bytes:
    request = inputs.request
    edits: dict[str, Any] = {
        **_tools(request, tools, {m.entry: m.control for m in markers if m.section == TOOLS}),
        **_system(request, state, {m.entry: m.control for m in markers if m.section == SYSTEM}),
        **_messages(request, state, [m for m in markers if m.section == MESSAGES]),
    }
    if state.effort != request.option("output_config", "effort"):
        config = (request.fields.get("output_config") or {}) | {"effort": state.effort}
        edits["output_config"] = {key: value for key, value in config.items() if value is not None} or None
    if absent:
        stand_ins = [{"type": "url", "name": name, "url": _ABSENT_SERVER_URL} for name in absent]
        edits["mcp_servers"] = [*(request.fields.get("mcp_servers") or ()), *stand_ins]
    if not edits:
        return request.body
    fields = {key: value for key, value in (request.fields | edits).items() if value is not None or key not in edits}
    return restore_surrogates(encode(fields))


def _tools(request: Request, tools: tuple[Tool, ...], markers: dict[int, bytes]) -> dict[str, Any]:
    entries = request.tools.entries
    raws: list[Raw] = []
    if tools[: len(entries)] == entries and markers == dict(request.tools.markers):
        if len(tools) == len(entries):
            return {}
        raws += request.fields.get("tools") or ()
    for index, tool in enumerate(tools[len(raws) :], start=len(raws)):
        raws.append(Raw(with_marker(tool.definition, markers[index]) if index in markers else tool.definition))
    return {"tools": raws or None}


def _system(request: Request, state: State, markers: dict[int, bytes]) -> dict[str, Any]:
    head = state.system
    same_form = head.form == request.system.form and (markers or head.is_string == request.system.is_string)
    as_sent = state.split is None and (same_form or not (head.blocks or request.system.blocks))
    if as_sent and markers == dict(request.system_markers):
        return {}
    blocks = state.split.blocks if state.split else head.blocks
    if head.is_string and blocks and not (state.split or markers or request.billing):
        return {"system": decode(blocks[0])["text"]}
    raws = [Raw(with_marker(block, markers[i]) if i in markers else block) for i, block in enumerate(blocks)]
    return {"system": [*filter(None, [request.billing]), *raws] or None}


def _messages(request: Request, state: State, markers: list[Marker]) -> dict[str, Any]:
    sent = message_markers(request)
    moved = [(m, None) for m in sent if m not in markers] + [(m, m.control) for m in markers if m not in sent]
    if not (moved or state.stripped or state.insertions):
        return {}
    edits: dict[str, Any] = {}
    raws: dict[int, Raw] = {}
    for marker, control in moved:
        if marker.origin == "top":
            edits["cache_control"] = control and Raw(control)
        else:
            source = raws.get(marker.entry) or request.history[marker.entry]
            raws[marker.entry] = with_block_marker(source, marker.block, control)
    if state.stripped:
        for index, message in enumerate(request.messages):
            if not state.stripped.isdisjoint(message.thinking):
                raws[index] = without_thinking(raws.get(index) or request.history[index], state.stripped)
    inserted = [(insertion.at, Raw(insertion.source)) for insertion in state.insertions]
    return edits | {"messages": request.history.spliced(raws, inserted)}
