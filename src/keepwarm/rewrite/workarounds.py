"""Saying a change in the user's turn, on a model that takes no system messages or distrusts them."""

from dataclasses import replace

from keepwarm.api.request import Request
from keepwarm.api.workarounds import invented_exchange
from keepwarm.rewrite.inputs import Inputs, Rebase
from keepwarm.rewrite.placement import Tail, open_user_turn
from keepwarm.rewrite.state import Insertion


def should_announce(inputs: Inputs) -> bool:
    """The announcement changes the head, so it is made only where the cache has nothing to lose by that."""
    request, parent = inputs.request, inputs.parent
    can_be_used = inputs.profile.can.tagged_system_text and inputs.options.instructions != "off"
    if not (inputs.options.workarounds and can_be_used and request.system.blocks):
        return False
    if parent is None or not parent.warm or inputs.state_was_lost:
        return True
    return (parent.turn.trace.sent_forms or (0, parent.turn.trace.system_form))[1] != request.system.form


def forgets_its_thinking(inputs: Inputs, at: int) -> bool:
    """Whether text after this user message would make the model drop its thinking, and with that the cache."""
    request = inputs.request
    is_in_a_tool_loop = not request.messages[at].new_input
    return is_in_a_tool_loop and not inputs.profile.model.keeps_earlier_thinking and request.replays_thinking()


def tail_for(inputs: Inputs, tail: Tail) -> Tail:
    """Both forms continue the user's turn, so they need one that is open."""
    if not (inputs.tags_text or inputs.invents_results):
        return tail
    at = open_user_turn(inputs.request, inputs.parent)
    if inputs.tags_text:
        tail = replace(tail, text=None if at is None or forgets_its_thinking(inputs, at) else at + 1)
    return replace(tail, tools=None) if inputs.invents_results and at is None else tail


def loading(request: Request, at: int, names: list[str]) -> tuple[bytes, bytes]:
    """The id must differ from every other in the conversation."""
    return invented_exchange(f"load_{request.prefix(at):016x}", names)


def check_inheritance(inputs: Inputs, insertions: tuple[Insertion, ...]) -> None:
    can = inputs.profile.can
    for insertion in insertions:
        if insertion.message.role == "user" and not (inputs.tags_text if insertion.patch else can.tool_search):
            raise Rebase("this model, or a fallback model, cannot take the workaround that was used earlier")
