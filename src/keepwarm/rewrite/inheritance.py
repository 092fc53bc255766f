"""What a request may not take over from its parent: another person's things, or forms that its model cannot read."""

from keepwarm.api.request import Request
from keepwarm.api.tools import PLACEHOLDER
from keepwarm.rewrite.inputs import Inputs, Rebase
from keepwarm.rewrite.reasons import Why
from keepwarm.rewrite.state import State


def may_be_handed_on(inputs: Inputs) -> bool:
    """Whether a request that names no user withdraws something that may be personal."""
    unnamed = inputs.parent.unnamed if inputs.parent else None
    if unnamed is None:
        return False
    # A policy may have put an earlier definition back into the request, and then it is not withdrawn.
    withdraws_a_tool = bool(unnamed.personal_tools) and not unnamed.personal_tools <= inputs.request.declared_digests
    return unnamed.withdraws_text or withdraws_a_tool


def withdrawn_from(inputs: Inputs, state: State) -> list[str]:
    return [tool.name for tool in state.definitions if tool.digest in inputs.withdrawn]


def check_inheritance(inputs: Inputs, state: State, *, is_proven: bool) -> None:
    """Raises Rebase."""
    if not (is_proven or _holds_only_what_is_declared(inputs.request, state)):
        raise Rebase(Why.unproven())
    if inputs.withdrawn and (gone := withdrawn_from(inputs, state)):
        raise Rebase(Why.withdrawn(gone[0]))
    if not _model_can_read(inputs, state):
        raise Rebase(Why.cannot_read_carried())


def _holds_only_what_is_declared(request: Request, state: State) -> bool:
    declared = {tool.digest: tool for tool in (*request.tools.entries, PLACEHOLDER)}
    has_only_its_tools = all(
        tool.digest in declared and tool.is_written_like(declared[tool.digest]) for tool in state.definitions
    )
    return has_only_its_tools and not any(insertion.withdraws for insertion in state.insertions)


def _model_can_read(inputs: Inputs, state: State) -> bool:
    request, can, model = inputs.request, inputs.profile.can, inputs.profile.model
    for insertion in (each for each in state.insertions if each.message.role == "user"):  # said in another voice
        if not (inputs.voice.has_its_own_text if insertion.patch else can.tool_search):
            return False
    takes_any_text = can.system_messages and model.later_system_overrides and model.heeds_text_after_tool_results
    if takes_any_text and can.turn_scoped_system and can.inline_tool_definitions and can.per_message_effort:
        return True
    for insertion in (each for each in state.insertions if each.message.role == "system"):
        events, message = insertion.message.events, insertion.message
        can_take_it = (
            can.system_messages,
            can.tool_changes_by_reference or not events,
            can.inline_tool_definitions or not any(event.tool for event in events),
            can.turn_scoped_system or not message.turn_scoped,
            can.per_message_effort or not message.effort,
            model.later_system_overrides or not insertion.replaces,
            model.heeds_text_after_tool_results or not insertion.patch or request.has_new_input_before(insertion.at),
        )
        if not all(can_take_it):
            return False
    return True
