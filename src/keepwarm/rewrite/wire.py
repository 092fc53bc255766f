"""The betas, tools and body that a state puts on the wire."""

from bisect import bisect_right

from keepwarm.api.codec import Pieces
from keepwarm.api.markers import SYSTEM, TOOLS, Marker, message_markers
from keepwarm.api.profiles import INLINE_TOOLS_BETA, TOOL_CHANGES_BETA
from keepwarm.api.request import Request
from keepwarm.api.tools import PLACEHOLDER, Tool
from keepwarm.api.writing import Rewrite, write
from keepwarm.rewrite.inputs import Inputs
from keepwarm.rewrite.state import State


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
    if not (inputs.profile.can.tool_changes_by_reference or inputs.voice.only_adds_tools) and not any(
        event.name == PLACEHOLDER.name for _, event in inputs.request.events
    ):
        fixed = tuple(tool for tool in fixed if tool.name != PLACEHOLDER.name or tool.name in declared.by_name)
    count = len(declared.loaded)
    rest = fixed[count:]
    if fixed[:count] == declared.loaded and all(t.deferred and declared.by_name.get(t.name, t) == t for t in rest):
        return declared.entries + tuple(tool for tool in rest if tool.name not in declared.by_name)
    return fixed + state.deferred


def client_markers(request: Request, state: State, tools: tuple[Tool, ...]) -> list[Marker]:
    """Each marker of the client's, on the part of the wire's head that stands for the one that it was on."""
    moved: dict[tuple[int, int], Marker] = {}
    loaded = [position for position, tool in enumerate(tools) if not tool.deferred] if request.tools.markers else []
    for index, control in request.tools.markers if loaded else ():
        later = sum(not tool.deferred for tool in request.tools.entries[index + 1 :])
        position = loaded[min(max(len(request.tools.loaded) - later, 1), len(loaded)) - 1 if later else -1]
        moved.setdefault((TOOLS, position), Marker(TOOLS, position, 0, "explicit", control))
    origins = state.split.origins if state.split else range(len(state.system.blocks))
    for index, control in request.system_markers if origins else ():
        is_last = index == len(request.system.blocks) - 1
        position = len(origins) - 1 if is_last else max(0, bisect_right(origins, index) - 1)
        moved.setdefault((SYSTEM, position), Marker(SYSTEM, position, 0, "explicit", control))
    return [*moved.values(), *message_markers(request)]


def body(inputs: Inputs, state: State, tools: tuple[Tool, ...], markers: list[Marker], absent: list[str]) -> Pieces:
    insertions = [(insertion.at, insertion.source) for insertion in state.insertions]
    rewrite = Rewrite(
        tools,
        state.system,
        state.split,
        markers,
        insertions,
        state.stripped,
        state.effort,
        absent,
        state.split_sections,
        betas(inputs, state),
    )
    return write(inputs.request, rewrite)
