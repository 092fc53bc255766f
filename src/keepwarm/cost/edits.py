"""Learning where a client edits its history, so that markers go on what will last.

An edit is described by counting back from the end, as "the third newest message with an image". That stays true as the
conversation grows, and whatever the rhythm: it fits sliding windows, pruned results and reminders alike.
"""

from itertools import islice, pairwise

from keepwarm.api.layout import NOWHERE, At
from keepwarm.api.markers import MESSAGES, first_markable, places_backwards
from keepwarm.api.request import Request
from keepwarm.api.trims import has_a_note
from keepwarm.rewrite.state import Habit, Parent, Spot

OUTLINED = 96  # the newest messages, which a trace keeps three bytes of each
# Besides the kinds of message, an edit can be in the head, too far back to place, or in the last message's last blocks.
HEAD, FRONT, LAST_BLOCKS = 253, 254, 255
_BYTES = 3
_REMEMBERED_OUTCOMES, _REMEMBERED_COUNTS = 12, 3


def outline(request: Request) -> bytes:
    return request.outlines[max(0, request.end - OUTLINED) * _BYTES : request.end * _BYTES]


def holds(request: Request, spot: Spot) -> bool:
    return request.prefix_through(spot.message, spot.block) == spot.prefix >= 0  # -1 is a block that does not exist.


def rebuilt_blocks(request: Request, parent: Parent) -> int | None:
    """How many of the parent's last blocks the client did not keep. None if the history changed further back."""
    tail = parent.turn.trace.tail
    return next((count for count, spot in enumerate(tail) if holds(request, spot)), None if tail else 0)


def first_edit(request: Request, parent: Parent) -> int | None:
    """The index of the first of the parent's messages that this request has in another form."""
    trace = parent.turn.trace
    start = trace.end - len(trace.outline) // _BYTES
    now = request.outlines[start * _BYTES : trace.end * _BYTES]
    if now == trace.outline:
        return None if rebuilt_blocks(request, parent) == 0 else 0
    index = next(
        i for i in range(0, len(trace.outline), _BYTES) if now[i : i + _BYTES] != trace.outline[i : i + _BYTES]
    )
    return start + index // _BYTES if index else 0


def left_a_note(request: Request, parent: Parent | None, edited_at: int | None) -> bool:
    """The ledger holds no text, so this is all that `advise` has to tell a cut from a summary."""
    if parent is None or edited_at is None or not edited_at < parent.turn.trace.end == parent.echo:
        return False
    return has_a_note(request.history[edited_at])


def learn(request: Request, parent: Parent, edited_at: int | None, *, head_changed: bool) -> Habit | None:
    """The parent's habit, with what this request did."""
    trace, habit = parent.turn.trace, parent.turn.trace.habit
    kinds = trace.outline[::_BYTES]
    if request.compacted_at >= parent.echo or request.compacted_at != trace.compacted_at:
        return habit
    if edited_at is None and not head_changed:
        was_due = habit and (habit.kind >= HEAD or kinds.count(habit.kind) >= min(habit.counts))
        return _with(habit, False) if habit and was_due else habit
    kind, count = HEAD, 0
    if not head_changed and edited_at is not None:
        kind, count = _describe(request, parent, edited_at)
    if habit is None or habit.kind != kind:
        # Where it edits has changed, but not how often.
        return Habit(kind, (count,), (*(habit.outcomes if habit and kind != HEAD != habit.kind else ()), True))
    return _with(Habit(kind, (*habit.counts, count)[-_REMEMBERED_COUNTS:], habit.outcomes), True)


def _describe(request: Request, parent: Parent, edited_at: int) -> tuple[int, int]:
    trace = parent.turn.trace
    kinds, rebuilt = trace.outline[::_BYTES], rebuilt_blocks(request, parent)
    if rebuilt and trace.tail[rebuilt].message == edited_at == trace.end - 1:
        return LAST_BLOCKS, rebuilt
    index = edited_at - (trace.end - len(kinds))
    return (kinds[index], kinds[index:].count(kinds[index])) if 0 <= index < len(kinds) else (FRONT, 0)


def _with(habit: Habit, edited: bool) -> Habit | None:
    outcomes = (*habit.outcomes, edited)[-_REMEMBERED_OUTCOMES:]
    return Habit(habit.kind, habit.counts, outcomes) if any(outcomes) else None


def chance_of_no_edit(request: Request, habit: Habit | None) -> float:
    """That the next request keeps all of this one. It goes by what followed the same outcome before."""
    if habit is None or (habit.kind < HEAD and _nth_newest(request, habit.kind, min(habit.counts)) is None):
        return 1
    followed = [after for before, after in pairwise(habit.outcomes) if before == habit.outcomes[-1]]
    return (followed.count(False) + 1) / (len(followed) + 1)


def last_lasting(request: Request, habit: Habit | None) -> At:
    """The last block of the messages that the next edit should leave alone."""
    if habit is None or habit.kind in (HEAD, FRONT):
        return NOWHERE
    if habit.kind == LAST_BLOCKS:
        places = islice(places_backwards(request, request.end), max(habit.counts), None)
    else:
        found = (_nth_newest(request, habit.kind, count) for count in sorted(habit.counts, reverse=True))
        places = islice(places_backwards(request, next((at for at in found if at is not None), 0)), None)
    place = first_markable(request, (p for p in places if request.messages[p[0]].role != "system"))
    return (MESSAGES, *place) if place else NOWHERE


def _nth_newest(request: Request, kind: int, count: int) -> int | None:
    newest_first = range(request.end - 1, max(-1, request.end - 1 - OUTLINED), -1)
    return next(islice((i for i in newest_first if request.messages[i].outline[0] == kind), count - 1, None), None)
