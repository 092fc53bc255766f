"""The betas, tools and body that a state puts on the wire."""

from keepwarm.api.codec import Pieces
from keepwarm.api.markers import Marker
from keepwarm.api.profiles import INLINE_TOOLS_BETA, TOOL_CHANGES_BETA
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
    if not (inputs.profile.can.tool_changes_by_reference or inputs.invents_results) and not any(
        event.name == PLACEHOLDER.name for _, event in inputs.request.events
    ):
        fixed = tuple(tool for tool in fixed if tool.name != PLACEHOLDER.name or tool.name in declared.by_name)
    count = len(declared.loaded)
    rest = fixed[count:]
    if fixed[:count] == declared.loaded and all(t.deferred and declared.by_name.get(t.name, t) == t for t in rest):
        return declared.entries + tuple(tool for tool in rest if tool.name not in declared.by_name)
    return fixed + state.deferred


def body(inputs: Inputs, state: State, tools: tuple[Tool, ...], markers: list[Marker], absent: list[str]) -> Pieces:
    insertions = [(insertion.at, insertion.source) for insertion in state.insertions]
    rewrite = Rewrite(tools, state.system, state.split, markers, insertions, state.stripped, state.effort, absent)
    return write(inputs.request, rewrite)
