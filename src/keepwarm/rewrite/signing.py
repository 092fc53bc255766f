"""Whether thinking is signed over something other than the client's own request.

The API signs the system prompt block by block, the loaded tools as a set, and the messages. It does not sign markers,
betas, the order of tools or keys, or a deferred tool that nothing names, such as the placeholder.
"""

from keepwarm.api.request import Request
from keepwarm.rewrite.inheritance import withdrawn_from
from keepwarm.rewrite.inputs import Inputs
from keepwarm.rewrite.state import State


def rewritten_from(inputs: Inputs, state: State) -> int | None:
    """The first message whose thinking, replayed or yet to come, is signed over a rewrite. None if there is none."""
    request, parent = inputs.request, inputs.parent
    if inputs.state_was_lost:
        return 0
    if parent:
        before = parent.turn.trace
        has_been_governed = inputs.governed or (inputs.withdrawn and withdrawn_from(inputs, parent.turn.state))
        earlier = 0 if has_been_governed else before.rewritten_from
        if earlier is None and parent.turn.state.split:
            earlier = 0  # An earlier release divided prompts without noting it here.
        if earlier is not None:
            earlier = max(0, earlier + min(0, parent.echo - before.end))  # The client may have trimmed the front.
            if request.replays_thinking(state.stripped, start=earlier):
                return earlier
    return request.end if _is_rewritten(inputs, state) else None


def leaves_thinking_out(request: Request, state: State) -> bool:
    """The client still sends thinking that keepwarm strips, and the API would refuse."""
    return bool(state.stripped) and any(not state.stripped.isdisjoint(m.thinking) for m in request.messages)


def has_the_same_signed_head(request: Request, state: State) -> bool:
    """Whether all that the client changed in its head is something that the API does not sign."""
    ours, theirs = set(state.in_prompt.tools), set(request.tools.loaded)
    if {tool.name for tool in ours} != {tool.name for tool in theirs}:
        return False
    if {tool.as_signed() for tool in ours - theirs} != {tool.as_signed() for tool in theirs - ours}:
        return False
    return state.system.form == request.system.form or state.system.as_signed() == request.system.as_signed()


def _is_rewritten(inputs: Inputs, state: State) -> bool:
    request = inputs.request
    if state.insertions or state.split or state.split_sections or inputs.governed or inputs.preface.sent_forms:
        return True
    if state.system.form != request.system.form:
        return True
    as_signed = list if inputs.profile.model.signs_tool_order else set
    has_other_tools = state.in_prompt.keys != request.tools.in_prompt.keys and (
        as_signed(tool.digest for tool in state.in_prompt.tools)
        != as_signed(tool.digest for tool in request.tools.loaded)
    )
    named = {event.name for _, event in request.events}
    has_stand_ins = bool(named) and any(t.name in named and t != request.tools.by_name.get(t.name) for t in state.tools)
    return has_other_tools or has_stand_ins
