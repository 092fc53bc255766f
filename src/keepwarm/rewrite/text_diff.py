"""Where two texts differ, found in linear time. The result is always a true difference, though not always the least."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from keepwarm.api.trims import common_start
from keepwarm.rewrite.state import Patch


class Hunk(NamedTuple):
    old: range
    new: range


def shared_length(old: Sequence[object], new: Sequence[object]) -> int:
    """The length of the opening that two texts, or two lists of lines, have in common."""
    start, step = 0, 256
    while (piece := old[start : start + step]) and len(piece) == step and piece == new[start : start + step]:
        start, step = start + step, step * 2
    return start + common_start(old[start : start + step], new[start : start + step])


def diff(old: list[str], new: list[str]) -> list[Hunk]:
    """Lines that occur once on each side line the texts up. What lies between two such lines is one hunk."""
    before, after = _trimmed(old, new, range(len(old)), range(len(new)))
    in_old, in_new = Counter(old[before.start : before.stop]), Counter(new[after.start : after.stop])
    place = {new[index]: index for index in after}
    hunks: list[Hunk] = []
    old_start, new_start = before.start, after.start
    for index in before:
        line = old[index]
        if in_old[line] == in_new[line] == 1 and place[line] >= new_start:
            if index > old_start or place[line] > new_start:
                hunks.append(_trimmed(old, new, range(old_start, index), range(new_start, place[line])))
            old_start, new_start = index + 1, place[line] + 1
    hunks.append(_trimmed(old, new, range(old_start, before.stop), range(new_start, after.stop)))
    return [hunk for hunk in hunks if hunk.old or hunk.new]


def _trimmed(old: list[str], new: list[str], before: range, after: range) -> Hunk:
    """Without the lines at its start and its end that did not change."""
    was, now = old[before.start : before.stop], new[after.start : after.stop]
    start = shared_length(was, now)
    end = shared_length(was[start:][::-1], now[start:][::-1])
    return Hunk(before[start : len(before) - end], after[start : len(after) - end])


def patch_between(before: str, after: str) -> Patch:
    old, new = before.split("\n"), after.split("\n")
    return tuple((h.old.start, h.old.stop, tuple(new[h.new.start : h.new.stop])) for h in diff(old, new))


def apply(text: str, patches: list[Patch]) -> str:
    if not patches:
        return text
    lines = text.split("\n")
    for patch in patches:
        for start, stop, replacement in reversed(patch):
            lines[start:stop] = replacement
    return "\n".join(lines)
