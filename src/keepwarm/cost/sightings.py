"""What of a request has been sent before, and so which class each stretch of it is in."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct, msgpack

from keepwarm.api.codec import fingerprint
from keepwarm.api.layout import NOWHERE, At, Layout
from keepwarm.api.markers import MESSAGES
from keepwarm.cost.classes import Belief, New, Occasion, Stretch, after_a_return, between, joined
from keepwarm.cost.counts import Dropped, Returned
from keepwarm.cost.places import spread
from keepwarm.cost.tuning import LAST_ORDER
from keepwarm.rewrite.delta import Delta
from keepwarm.rewrite.inputs import Inputs


class Sighting(Struct, frozen=True, array_like=True):
    """One sending of a request. The store keeps the latest under the key of each of its points."""

    at: float
    app: int
    conversation: int
    scale: float  # real tokens for each estimated one; 0 for a form that was considered and not sent
    stretches: tuple[Stretch, ...]

    @property
    def was_sent(self) -> bool:
        return self.scale != 0

    def real_tokens(self, stretch: Stretch) -> float:
        return stretch.tokens * self.scale


read_sighting = msgpack.Decoder(Sighting).decode
Lesson = tuple[int, Returned | Dropped]  # an application, and what became of a stretch that it had sent


class Recall(NamedTuple):
    sighting: Sighting  # of this request
    points: list[At]  # where a marker may go, in order
    seen_through: At
    lessons: list[Lesson]


class Outline(NamedTuple):
    """A layout with its places, before anything is known of them."""

    layout: Layout
    places: list[At]  # in order
    fixed: set[At]  # those that are points whatever was sent before
    marked: Collection[At]  # by the client
    extends: bool  # its parent's wire


def recall(inputs: Inputs, delta: Delta, outline: Outline, sightings: Mapping[int, Sighting]) -> Recall:
    layout, conversation = outline.layout, fingerprint(inputs.conversation.encode()) % 2**32
    found = {at: sightings[key] for at in outline.places if (key := layout.key(at)) in sightings}
    seen_through = max(found, default=NOWHERE)
    seen_tokens = round(layout.tokens_at(seen_through))
    lessons: list[Lesson] = []

    if parents := _parents_sighting(inputs):
        # A request does not renew every point that it passes, so its parent may have sent one more lately.
        is_common = delta.edited_at is None or seen_through[:2] < (MESSAGES, delta.edited_at)
        if found and outline.extends and is_common and found[seen_through].at < parents.at:
            found[seen_through] = parents
        lessons += _dropped(inputs, parents, seen_tokens)

    seen, returned = _seen_stretches(layout, found, conversation, inputs.now)
    points = _points(outline, found, seen, seen_through)
    new_points = [at for at in outline.places if at > seen_through and at in points]
    new = _new_stretches(inputs, outline, _occasion(inputs, delta, layout, seen_through), new_points, seen_tokens)

    sighting = Sighting(inputs.now, inputs.app, conversation, _scale(inputs), joined([*seen, *new]))
    return Recall(sighting, sorted(points), seen_through, lessons + returned)


def _seen_stretches(
    layout: Layout, found: Mapping[At, Sighting], conversation: int, now: float
) -> tuple[list[Stretch], list[Lesson]]:
    """The text that was sent before, in the classes that it has now, and what its return teaches its last senders."""
    seen: list[Stretch] = []
    lessons: list[Lesson] = []
    for start, end, sighting in _latest_senders(layout, found):
        for stretch in between(sighting.stretches, start, end):
            kind = after_a_return(stretch.kind, by_another=sighting.conversation != conversation)
            seen.append(Stretch(kind, stretch.start, stretch.end))
            tokens = round(sighting.real_tokens(stretch))
            lessons.append((sighting.app, Returned(stretch.kind, sighting.at, tokens, now - sighting.at)))
    return seen, lessons


def _points(outline: Outline, found: Collection[At], seen: Sequence[Stretch], seen_through: At) -> set[At]:
    """Where the class of the old text changes, and a few places in the new."""
    ends_of_seen = {stretch.end for stretch in joined(seen)}
    points = {at for at in found if round(outline.layout.tokens_at(at)) in ends_of_seen} | outline.fixed
    unseen = [at for at in outline.places if at > seen_through]
    points.update(spread([at for at in unseen if at[0] != MESSAGES]))
    points.update(spread([at for at in unseen if at[0] == MESSAGES]))
    return points


def _parents_sighting(inputs: Inputs) -> Sighting | None:
    parent = inputs.parent
    if parent is None or parent.kinship == "stranger" or not parent.turn.trace.sighting:
        return None
    return read_sighting(parent.turn.trace.sighting)


def _dropped(inputs: Inputs, parents: Sighting, kept_tokens: int) -> list[Lesson]:
    """What the conversation has gone on without. A shared stretch may still come from others."""
    if inputs.side_request or not parents.stretches:
        return []
    gone = between(parents.stretches, kept_tokens, parents.stretches[-1].end)
    private = (stretch for stretch in gone if not stretch.kind.is_shared)
    return [(parents.app, Dropped(each.kind, parents.at, round(parents.real_tokens(each)))) for each in private]


def _latest_senders(layout: Layout, found: Mapping[At, Sighting]) -> list[tuple[int, int, Sighting]]:
    """Who last sent each range of tokens, in order. Whoever sent a prefix also sent all that lies before it."""
    ends: list[tuple[int, Sighting]] = []
    for at in sorted(found, reverse=True):
        if not ends or found[at].at > ends[0][1].at:
            ends.insert(0, (round(layout.tokens_at(at)), found[at]))
    starts = [0, *(end for end, _ in ends)]
    return [(start, end, sighting) for start, (end, sighting) in zip(starts, ends, strict=False)]


def _occasion(inputs: Inputs, delta: Delta, layout: Layout, seen_through: At) -> Occasion:
    if inputs.side_request:
        return "aside"
    if inputs.parent is None:
        return "first"
    if delta.edited_at is not None or seen_through <= layout.end_of_head:
        return "edit"
    return "second" if inputs.depth == 2 else "later"


def _new_stretches(
    inputs: Inputs, outline: Outline, occasion: Occasion, points: Sequence[At], start: int
) -> list[Stretch]:
    layout, stretches = outline.layout, list[Stretch]()
    for order, at in enumerate(points):
        is_last = at in (layout.end_of_head, points[-1])
        kind = New(at[0] != MESSAGES, occasion, min(order, LAST_ORDER), is_last, _belief(inputs, outline, occasion, at))
        stretches.append(Stretch(kind, start, end := round(layout.tokens_at(at))))
        start = end
    return stretches


def _belief(inputs: Inputs, outline: Outline, occasion: Occasion, at: At) -> Belief:
    """The client's markers are believed. Without any, a request with tools or a long system prompt comes again."""
    layout, request = outline.layout, inputs.request
    if occasion == "aside" and at[:2] >= (MESSAGES, request.end - 1):
        return "unlikely"
    if any(at <= marked for marked in outline.marked):
        return "marked"
    if occasion in ("second", "later"):
        return "likely"
    looks_like_an_agent = bool(request.tools.entries) or layout.is_cacheable(layout.end_of_head) or occasion == "edit"
    return "likely" if looks_like_an_agent and not outline.marked else "unlikely"


def _scale(inputs: Inputs) -> float:
    """Only the API can count tokens, and the parent's `usage` shows how far off the estimate was."""
    parent = inputs.parent
    if parent is None or parent.usage is None or not (parent.usage.prompt and parent.turn.trace.estimated_tokens):
        return 1
    return parent.usage.prompt / parent.turn.trace.estimated_tokens
