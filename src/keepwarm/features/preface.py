"""For the stages that put text before the client's system prompt, and blocks into its messages."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec import Struct, structs

from keepwarm.api.request import Request
from keepwarm.rewrite.inputs import Inputs, Preface
from keepwarm.rewrite.voice import Voice
from keepwarm.stage.read import with_body
from keepwarm.stage.services import Services
from keepwarm.stage.values import Intent, Rewriter

DEFERRAL_NOTE = "deferral"


class Additions(Struct):
    """What keepwarm adds to one message of the client's."""

    blocks: list[tuple[int, bytes]] = []  # each with the index of the client's block that it goes before
    in_last_result: bytes | None = None


class Concealer(partial[Rewriter]):
    """Makes the rewriter that hides from the client what a preface adds to the reply."""


def with_preface(
    services: Services, intent: Intent, body: bytes, text: str, additions: Mapping[int, Additions], **noted: Any
) -> Intent:
    """`body` has the text and the additions, and `noted` are the feature's own fields of the Preface.

    The conversation is still known by what its client sent.
    """
    before, changed = intent.inputs.request, with_body(services, intent, body)
    _known_as(changed.inputs.request, before, additions)
    earlier = intent.inputs.preface
    forms = earlier.sent_forms or (before.tools.form, before.system.form)
    lines = earlier.lines_added + text.count("\n") + 2
    inputs = structs.replace(
        changed.inputs, preface=structs.replace(earlier, sent_forms=forms, lines_added=lines, **noted)
    )
    return structs.replace(changed, inputs=inputs, unprefaced=intent.unprefaced or before)


def _known_as(rewritten: Request, original: Request, additions: Mapping[int, Additions]) -> None:
    """Give the rewritten messages the digests of the client's own, by which its next request will look for them.

    So digests ignore keepwarm's blocks, as they do thinking.
    """
    if not additions and rewritten.digests == original.digests:
        return
    for index, (theirs, ours) in enumerate(zip(original.messages, rewritten.messages, strict=True)):
        if theirs.digest == ours.digest and index not in additions:
            continue
        digests = [block.digest for block in theirs.blocks]
        for position, _ in reversed(additions.get(index, Additions()).blocks):
            digests.insert(position, digests[position - 1] if position else ours.blocks[0].digest)
        blocks = tuple(structs.replace(b, digest=digest) for b, digest in zip(ours.blocks, digests, strict=True))
        as_theirs: dict[str, Any] = {"digest": theirs.digest, "clues": theirs.clues, "new_input": theirs.new_input}
        rewritten.messages[index] = structs.replace(ours, blocks=blocks, **as_theirs)
    rewritten.digests = original.digests


def without_prefaces(intent: Intent) -> Intent:
    """As it was before those stages, so that they can run again after a refusal."""
    if intent.unprefaced is None:
        return intent
    inputs = structs.replace(intent.inputs, request=intent.unprefaced, preface=Preface(), voice=Voice())
    return structs.replace(
        intent,
        inputs=inputs,
        unprefaced=None,
        notes=tuple(note for note in intent.notes if note.kind != DEFERRAL_NOTE),
        rewriters=tuple(make for make in intent.rewriters if not isinstance(make, Concealer)),
    )


def is_bound_without(inputs: Inputs, *, parent_had_it: bool) -> bool:
    """Whether its thinking was, as far as keepwarm knows, signed over a prompt without that preface."""
    parent, checks = inputs.parent, inputs.profile.model.binds_thinking
    if inputs.state_was_lost or not checks or (parent and parent_had_it and not parent.bypassed):
        return False
    return inputs.request.replays_thinking(parent.turn.state.stripped if parent else frozenset())
