"""How one system prompt differs from another, line by line."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Literal

from keepwarm.core.reconciler.clocks import without_clocks
from keepwarm.core.state import Patch

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。\uff01\uff1f])")
_MAX_MATCHING_STEPS = 300_000


@dataclass(frozen=True, slots=True)
class Hunk:
    kind: Literal["blank", "added", "clock", "replaced"]
    old: range
    new: range


def sentences(lines: Iterable[str]) -> list[str]:
    return [sentence for line in lines for sentence in _SENTENCE_END.split(line.rstrip()) if sentence]


def diff(old: list[str], new: list[str]) -> list[Hunk]:
    return [Hunk(_kind(old[a:b], new[c:d]), range(a, b), range(c, d)) for a, b, c, d in _spans(old, new)]


def as_patch(hunks: list[Hunk], new: list[str]) -> Patch:
    return tuple((hunk.old.start, hunk.old.stop, tuple(new[hunk.new.start : hunk.new.stop])) for hunk in hunks)


def apply(text: str, patches: list[Patch]) -> str:
    if not patches:
        return text
    lines = text.split("\n")
    for patch in patches:
        for start, stop, replacement in reversed(patch):
            lines[start:stop] = replacement
    return "\n".join(lines)


def _spans(old: list[str], new: list[str]) -> list[tuple[int, int, int, int]]:
    shortest = min(len(old), len(new))
    head = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), shortest)
    tail = next((i for i in range(shortest - head) if old[-1 - i] != new[-1 - i]), shortest - head)
    before, after = old[head : len(old) - tail], new[head : len(new) - tail]
    if len(before) == len(after):
        changed = [head + i for i, (a, b) in enumerate(zip(before, after, strict=True)) if a != b]
        if all(without_clocks(old[i]) == without_clocks(new[i]) for i in changed):
            return [(i, i + 1, i, i + 1) for i in changed]
    # Matching takes about (changed lines x all lines) steps; past the bound the middle counts as one change.
    if len(set(before) ^ set(after)) * min(len(before), len(after)) > _MAX_MATCHING_STEPS:
        return [(head, len(old) - tail, head, len(new) - tail)]
    opcodes = SequenceMatcher(None, before, after).get_opcodes()
    return [(head + a, head + b, head + c, head + d) for tag, a, b, c, d in opcodes if tag != "equal"]


def _kind(old: list[str], new: list[str]) -> Literal["blank", "added", "clock", "replaced"]:
    before, after = sentences(old), sentences(new)
    if before == after:
        return "blank"
    if _within(before, after):
        return "added"
    if _within(sentences(map(without_clocks, old)), sentences(map(without_clocks, new))):
        return "clock"
    return "replaced"


def _within(part: list[str], whole: list[str]) -> bool:
    rest = iter(whole)
    return all(sentence in rest for sentence in part)
