"""The stage that tells the model of the tag in which system text may come later, and defuses imitations of it."""

from msgspec import structs

from keepwarm.features.preface import is_bound_without, with_preface
from keepwarm.features.workarounds.voice import InTheUsersTurn
from keepwarm.features.workarounds.wording import ANNOUNCEMENT, write_announced
from keepwarm.rewrite.inputs import Inputs
from keepwarm.stage.services import Services
from keepwarm.stage.values import Intent


def announce(services: Services, intent: Intent) -> Intent:
    intent = _announced(services, intent)
    inputs = intent.inputs
    if not (inputs.options.workarounds or inputs.preface.announcement):
        return intent
    return structs.replace(intent, inputs=structs.replace(inputs, voice=InTheUsersTurn(inputs)))


def _should_announce(inputs: Inputs) -> bool:
    """The announcement changes the head, so it is made only where the cache has nothing to lose by that."""
    request, parent = inputs.request, inputs.parent
    can_be_used = inputs.profile.can.tagged_system_text and inputs.options.instructions != "off"
    if not (inputs.options.workarounds and can_be_used and request.system.blocks):
        return False
    if parent is None or not parent.warm or inputs.state_was_lost:
        return True
    return parent.turn.trace.as_sent().system_form != request.system.form


def _announced(services: Services, intent: Intent) -> Intent:
    """A conversation keeps the words that it began with, since its thinking may be signed over them."""
    inputs = intent.inputs
    earlier = inputs.parent.turn.state.announcement if inputs.parent else ""
    if not (earlier or _should_announce(inputs)):
        return intent
    is_ours = intent.arm == "keepwarm" and not inputs.request.thread and (earlier or inputs.purpose != "batch")
    if not is_ours or is_bound_without(inputs, parent_had_it=bool(earlier)):
        return intent
    words = earlier or ANNOUNCEMENT
    return with_preface(services, intent, write_announced(inputs.request, words), words, {}, announcement=words)
