"""Where two texts differ, found in linear time. The result is always a true difference, though not always the least."""

from bisect import bisect_left
from collections import Counter
from typing import NamedTuple

from keepwarm.planner.state import Patch


class Hunk(NamedTuple):
    old: range
    new: range


def shared_length(old: str, new: str) -> int:
    """The length of the opening that two texts have in common."""
    start, step = 0, 256
    while (piece := old[start : start + step]) and len(piece) == step and new.startswith(piece, start):
        start, step = start + step, step * 2
    old, new = old[start : start + step], new[start : start + step]
    return start + bisect_left(range(min(len(old), len(new))), True, key=lambda i: old[: i + 1] != new[: i + 1])


def diff(old: list[str], new: list[str]) -> list[Hunk]:
    """Lines that occur once on each side line the texts up. What lies between two such lines is one hunk."""
    in_old, in_new = Counter(old), Counter(new)
    place = {line: index for index, line in enumerate(new)}
    hunks: list[Hunk] = []
    old_start = new_start = 0
    for index, line in enumerate(old):
        if in_old[line] == in_new[line] == 1 and place[line] >= new_start:
            hunks += _trimmed(old, new, range(old_start, index), range(new_start, place[line]))
            old_start, new_start = index + 1, place[line] + 1
    return hunks + _trimmed(old, new, range(old_start, len(old)), range(new_start, len(new)))


def _trimmed(old: list[str], new: list[str], before: range, after: range) -> list[Hunk]:
    while before and after and old[before[0]] == new[after[0]]:
        before, after = before[1:], after[1:]
    while before and after and old[before[-1]] == new[after[-1]]:
        before, after = before[:-1], after[:-1]
    return [Hunk(before, after)] if before or after else []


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
