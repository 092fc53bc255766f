"""For the stages that put text before the client's system prompt, and blocks into its messages."""

from collections.abc import Mapping

from msgspec import structs

from keepwarm.api.deferring import Additions, known_as
from keepwarm.api.searches import SearchHider
from keepwarm.rewrite.inputs import Inputs
from keepwarm.stage.read import with_body
from keepwarm.stage.services import Services
from keepwarm.stage.values import Intent

DEFERRAL_NOTE = "deferral"


def with_preface(
    services: Services, intent: Intent, body: bytes, preface: str, additions: Mapping[int, Additions]
) -> Intent:
    """`body` has them. The conversation is still known by what its client sent."""
    before, changed = intent.inputs.request, with_body(services, intent, body)
    known_as(changed.inputs.request, before, additions)
    forms = intent.inputs.sent_forms or (before.tools.form, before.system.form)
    lines = intent.inputs.lines_added + preface.count("\n") + 2
    inputs = structs.replace(changed.inputs, sent_forms=forms, lines_added=lines)
    return structs.replace(changed, inputs=inputs, unprefaced=intent.unprefaced or before)


def without_prefaces(intent: Intent) -> Intent:
    """As it was before those stages, so that they can run again after a refusal."""
    if intent.unprefaced is None:
        return intent
    inputs = structs.replace(
        intent.inputs, request=intent.unprefaced, deferral=None, announcement="", sent_forms=(), lines_added=0
    )
    return structs.replace(
        intent,
        inputs=inputs,
        unprefaced=None,
        notes=tuple(note for note in intent.notes if note.kind != DEFERRAL_NOTE),
        rewriters=tuple(make for make in intent.rewriters if getattr(make, "func", None) is not SearchHider),
    )


def is_bound_without(inputs: Inputs, *, parent_had_it: bool) -> bool:
    """Whether its thinking was, as far as keepwarm knows, signed over a prompt without that preface."""
    parent, checks = inputs.parent, inputs.profile.model.binds_thinking
    if inputs.state_was_lost or not checks or (parent and parent_had_it and not parent.bypassed):
        return False
    return inputs.request.replays_thinking(parent.turn.state.stripped if parent else frozenset())
