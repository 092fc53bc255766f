"""A diff as HTML, whole, with the words that changed marked."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby

from markupsafe import Markup, escape

from keepwarm.text import printable

_WORD = re.compile(r"\w+|[^\w\n]|\n")
_MARKED_INDENT = re.compile(r"^<mark>( +)(?=[^ <])", re.MULTILINE)
_FILE_HEADER = re.compile(r"^--- (.*)\n\+\+\+ (.*)$", re.MULTILINE)
_KINDS = {"+": "plus", "-": "minus"}
_MOST_COMPARED = 2000  # words. Matching takes quadratic time, so a longer stretch that differs is marked as a whole.


def marked_lines(diff: str) -> Iterator[tuple[str, Markup]]:
    """The kind of each line, and its HTML."""
    lines = _FILE_HEADER.sub(r"From \1 to \2", "\n".join(map(printable, diff.split("\n")))).split("\n")
    for is_a_change, group in groupby(lines, lambda line: line[:1] in _KINDS):
        if is_a_change:
            yield from _changed([*group])
        else:
            yield from map(_unchanged, group)


def _unchanged(line: str) -> tuple[str, Markup]:
    if line.startswith("@@"):
        return "gap", Markup("&hellip;")
    return "heading" if line.startswith("From ") else "same", escape(line)


def _changed(lines: list[str]) -> Iterator[tuple[str, Markup]]:
    sides = {sign: [line[1:] for line in lines if line[0] == sign] for sign in "-+"}
    old, new = (_WORD.findall("\n".join(side)) for side in sides.values())
    changed = _changed_words(old, new) if old and new else (set(), set())
    marked = {"-": iter(_marked(old, changed[0])), "+": iter(_marked(new, changed[1]))}
    for line in lines:
        yield _KINDS[line[0]], line[0] + next(marked[line[0]])


def _changed_words(old: list[str], new: list[str]) -> tuple[set[int], set[int]]:
    """Their places on either side."""
    front = _alike_at_the_front(old, new)
    back = _alike_at_the_front(old[front:][::-1], new[front:][::-1])
    gone, came = set(range(front, len(old) - back)), set(range(front, len(new) - back))
    if max(len(gone), len(came)) <= _MOST_COMPARED:
        matcher = SequenceMatcher(str.isspace, old[front : len(old) - back], new[front : len(new) - back])
        for in_old, in_new, size in matcher.get_matching_blocks():
            gone.difference_update(range(front + in_old, front + in_old + size))
            came.difference_update(range(front + in_new, front + in_new + size))
    return gone, came


def _alike_at_the_front(old: list[str], new: list[str]) -> int:
    shorter = min(len(old), len(new))
    return next((place for place in range(shorter) if old[place] != new[place]), shorter)


def _marked(words: Sequence[str], changed: set[int]) -> list[Markup]:
    """Line by line."""
    parts = []
    for is_changed, run in groupby(enumerate(words), lambda each: each[0] in changed and each[1] != "\n"):
        text = escape("".join(word for _, word in run))
        parts.append(Markup("<mark>{}</mark>").format(text) if is_changed else text)
    return Markup(_MARKED_INDENT.sub(r"\1<mark>", "".join(parts))).split("\n")
