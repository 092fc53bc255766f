"""When what is carried nears a limit of the API."""

from keepwarm.api.limits import MAX_ADDED_TOOL_BYTES, MAX_ADDED_TOOLS
from keepwarm.rewrite.inputs import Inputs, Rebase
from keepwarm.rewrite.reasons import Why
from keepwarm.rewrite.state import Parent, State

_WINDOW_SHARE = 0.25
_NEAR = 0.9


def check_limits(inputs: Inputs, parent: Parent, state: State, overhead: float) -> None:
    """`overhead` is how many more tokens the wire has than the client's request."""
    window = inputs.profile.model.context_window
    prompt = parent.usage.prompt + parent.usage.output if parent.usage else 0
    crowds_a_full_window = prompt > _NEAR * window and overhead > (window - prompt) / 2
    if overhead > _WINDOW_SHARE * window or crowds_a_full_window:
        raise Rebase(Why.context_window())
    if sum(len(insertion.source) for insertion in state.insertions) > MAX_ADDED_TOOLS * 30:
        defined = {e.name: e.tool for i in state.insertions for e in i.message.events if e.tool}
        size = sum(len(tool.definition) for tool in defined.values())
        if len(defined) > _NEAR * MAX_ADDED_TOOLS or size > _NEAR * MAX_ADDED_TOOL_BYTES:
            raise Rebase(Why.too_many_added_tools())
