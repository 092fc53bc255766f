"""The stage that tells the model of the tag in which system text may come later, and defuses imitations of it."""

from msgspec import structs

from keepwarm.api.workarounds import ANNOUNCEMENT, write_announced
from keepwarm.features.preface import is_bound_without, with_preface
from keepwarm.rewrite.workarounds import should_announce
from keepwarm.stage.services import Services
from keepwarm.stage.values import Intent


def announce(services: Services, intent: Intent) -> Intent:
    """A conversation keeps the words that it began with, since its thinking may be signed over them."""
    inputs = intent.inputs
    earlier = inputs.parent.turn.state.announcement if inputs.parent else ""
    if not (earlier or should_announce(inputs)):
        return intent
    is_ours = intent.arm == "keepwarm" and not inputs.request.thread and (earlier or inputs.purpose != "batch")
    if not is_ours or is_bound_without(inputs, parent_had_it=bool(earlier)):
        return intent
    words = earlier or ANNOUNCEMENT
    intent = with_preface(services, intent, write_announced(inputs.request, words), words, {})
    return structs.replace(intent, inputs=structs.replace(intent.inputs, announcement=words))
