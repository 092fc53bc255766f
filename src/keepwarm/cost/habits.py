"""What one conversation's edits of its history teach the application's other conversations, through the cache map.

A long conversation passes on a habit that has held every time lately. Short ones never get that far, so the map also
counts how many conversations in a row made the same edit at their second request.
"""

from typing import NamedTuple

from keepwarm.api.limits import LONG
from keepwarm.cost.cache_map import Entry, key_in
from keepwarm.cost.edits import HEAD
from keepwarm.rewrite.inputs import Inputs
from keepwarm.rewrite.state import Habit

_SURE = (True,) * 4
_SURE_STREAK, _SURE_DESPITE_DOUBT = 3, 31
_RENEWED_UNTIL_DEPTH = 4
_SHAPE_BITS, _STREAK_BITS = 16, 5


class _Early(NamedTuple):
    """What conversations did at their second request."""

    shape: int = 0  # of the last edit
    streak: int = 0
    is_doubted: bool = False  # Some made no edit.

    @classmethod
    def of(cls, note: int) -> "_Early":
        rest, shape = divmod(note, 1 << _SHAPE_BITS)
        doubted, streak = divmod(rest, 1 << _STREAK_BITS)
        return cls(shape, streak, bool(doubted))

    @property
    def note(self) -> int:
        return (self.is_doubted << _STREAK_BITS | self.streak) << _SHAPE_BITS | self.shape


def inherited(inputs: Inputs) -> Habit | None:
    """For a conversation's first request."""
    shape, second = _notes(inputs)
    early = _Early.of(second)
    if early.streak >= (_SURE_DESPITE_DOUBT if early.is_doubted else _SURE_STREAK):
        shape = early.shape
    elif early.is_doubted and early.shape == shape:
        return None  # An edit that some conversations make at once and others never is not the whole application's.
    return Habit(shape >> 8, (shape & 0xFF,), _SURE) if shape else None


def lessons(inputs: Inputs, before: Habit | None, habit: Habit | None, *, has_edited: bool) -> dict[int, Entry]:
    """What to store for a later request, whose habit was `before`."""
    notes, sure = dict[int, int](), _sure_shape(habit)
    if sure != _sure_shape(before) or (sure and inputs.depth < _RENEWED_UNTIL_DEPTH):
        notes[key_in("habit", inputs.app)] = sure
    if inputs.depth == 2:
        early, key = _Early.of(_notes(inputs)[1]), key_in("second", inputs.app)
        if has_edited and habit and habit.kind != HEAD:  # A head that changes this early may do so just once.
            streak = min(early.streak + 1, _SURE_DESPITE_DOUBT) if early.shape == _shape(habit) else 1
            notes[key] = early._replace(shape=_shape(habit), streak=streak).note
        elif early.shape:
            notes[key] = early._replace(streak=0, is_doubted=True).note
    return {key: Entry(inputs.now + LONG, inputs.now, note) for key, note in notes.items()}


def _notes(inputs: Inputs) -> list[int]:
    keys = key_in("habit", inputs.app), key_in("second", inputs.app)
    live = {key: entry.note for key, entry in inputs.cache.find(keys).items() if entry.expires > inputs.now}
    return [live.get(key, 0) for key in keys]


def _shape(habit: Habit) -> int:
    return habit.kind << 8 | max(habit.counts)


def _sure_shape(habit: Habit | None) -> int:
    return _shape(habit) if habit and habit.outcomes[-len(_SURE) :] == _SURE else 0
