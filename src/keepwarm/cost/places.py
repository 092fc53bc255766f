"""The places in a request at which an earlier request may have ended, or parted from it. Only these are looked up."""

from collections.abc import Iterator, Sequence

from keepwarm.api.layout import INSERTED, NOWHERE, At, Layout
from keepwarm.api.limits import LOOKBACK
from keepwarm.api.markers import MESSAGES, SYSTEM
from keepwarm.cost.tuning import CLOSE_PLACES
from keepwarm.rewrite.delta import Delta
from keepwarm.rewrite.inputs import Inputs
from keepwarm.rewrite.state import Parent, State

_MOST_AT_EACH_END = 128  # of a long history that has to be looked through


def seams(layout: Layout, state: State) -> set[At]:
    """Where one kind of text gives way to another, so that the next request may well part from this one."""
    request = layout.request
    found = {layout.end_of_tools, layout.end_of_head}
    if state.split and state.split.static:
        found.add((SYSTEM, state.split.static - 1, 0))
    last_turn = next((index for index in reversed(range(request.end)) if request.messages[index].role == "user"), None)
    if last_turn is not None:
        found.update(_ends_in(layout, last_turn, may_split=False)[-1:])
    return found - {NOWHERE}


def of_a_steady_request(inputs: Inputs, layout: Layout, *, may_split: bool) -> set[At] | None:
    """For a request that only adds a turn to its warm parent: where each ends, and the parent's landmarks.

    None if what it adds is not so simple.
    """
    assert inputs.parent
    messages, parents_end = layout.request.messages, inputs.parent.turn.trace.end
    added = messages[parents_end:]
    if not (0 < len(added) <= CLOSE_PLACES and added[-1].role == "user") or inputs.side_request:
        return None
    if may_split and any(block.splits for message in added for block in message.blocks):
        return None
    ends = [_ends_in(layout, index, may_split=False)[-1:] for index in (parents_end - 1, len(messages) - 1)]
    return {*ends[0], *ends[1], *_handed_on(inputs.parent, layout)} if all(ends) else None


def of_any_request(inputs: Inputs, delta: Delta, layout: Layout, *, extends: bool, may_split: bool) -> set[At]:
    """A request that `extends` its parent's wire needs only what is new, and the places that its parent handed on."""
    parent, count = inputs.parent, len(layout.request.messages)
    places: set[At] = {layout.end} if layout.can_take_a_marker(layout.end) else set()
    first = 0
    if parent:
        places.update(_handed_on(parent, layout))
        if extends:
            # After an edit, the last entry that can still be read is at the end of some earlier turn.
            first = parent.turn.trace.end - 1 if delta.edited_at is None else delta.edited_at - LOOKBACK
    if not (parent and parent.warm and extends):
        for block in layout.system_blocks:
            places.update([block, *layout.splits_in(block)] if may_split else [block])
    for index in _both_ends(range(max(0, first), count)):
        places.update(_ends_in(layout, index, may_split=may_split))
    return places


def _handed_on(parent: Parent, layout: Layout) -> Iterator[At]:
    trace = parent.turn.trace
    marked = [(MESSAGES, spot.message, spot.block) for spot in trace.entries]
    return filter(layout.has, trace.landmarks or [*marked, (MESSAGES, trace.end, INSERTED)])


def _both_ends(indexes: range) -> Sequence[int]:
    if len(indexes) <= 2 * _MOST_AT_EACH_END:
        return indexes
    return [*indexes[:_MOST_AT_EACH_END], *indexes[-_MOST_AT_EACH_END:]]


def _ends_in(layout: Layout, index: int, *, may_split: bool) -> list[At]:
    """A reply or a tool result comes again whole or not at all, while a user's turn is often rebuilt from parts."""
    message = layout.request.messages[index]
    ends: list[At] = [(MESSAGES, index, number) for number, block in enumerate(message.blocks) if block.markable]
    if not message.new_input:
        return ends[-1:]
    return [at for end in ends for at in (*layout.splits_in(end), end)] if may_split else ends


def spread(places: Sequence[At]) -> Iterator[At]:
    """A few of many new places, closer together near both ends.

    The next request that shares some of the text finds the nearest of them, and spreads its own from there. So a few
    requests close in on the exact place.
    """
    for index, at in enumerate(places):
        distance = min(index, len(places) - 1 - index)
        if distance < CLOSE_PLACES or distance.bit_count() == 1:
            yield at
