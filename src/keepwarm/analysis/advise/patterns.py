"""Writing `volatile` patterns for the parts of a system prompt that were seen to change."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from keepwarm.api.system import BOUNDARY_LINE
from keepwarm.rewrite.clocks import Times, ticks
from keepwarm.rewrite.declared_parts import Pattern, compile_patterns, outline
from keepwarm.rewrite.text_diff import diff, shared_length

_MOST_EDITS, _MOST_CANDIDATES, _MOST_PATTERNS = 100, 80, 12
_LANDMARKS = 3  # lasting lines that are tried on each side of a change
_QUOTE_LENGTH = 60
_SLIGHT_SPILL = 500  # characters of lasting text in a part, such as its heading, that hardly count against a pattern
_EVERYTHING = r"(?s)\A.*"  # For a prompt that is replaced whole, the boundary line says so more plainly.
_OPENING_TAG = re.compile(r"<([A-Za-z][\w.-]*)(?:\s[^<>]*)?>")
_LIST_ITEM = re.compile(r"\s*(?:[-*•]|\d+[.)]|\[\d+\])\s")
_SPECIAL = re.compile(r"[\\.^$*+?{}\[\]|()]")


class Edit(NamedTuple):
    """A system prompt, and the one that followed it in the same conversation."""

    old: str
    new: str
    times: Times


class Found(NamedTuple):
    patterns: tuple[str, ...]
    covered: int  # the edits that change nothing outside these patterns, apart from clocks
    checked: int


class _Span(NamedTuple):
    text: str
    start: int
    end: int


class _Stretch(NamedTuple):
    """What changed between two lasting lines."""

    old: _Span
    new: _Span
    before: list[str]  # lasting lines, nearest first
    after: list[str]


def find_patterns(edits: Sequence[Edit], known: Sequence[str] = ()) -> Found:
    """Patterns to add to the `known` ones. A part must have had several texts: one new release is no pattern."""
    distinct = {(edit.old, edit.new): edit for edit in edits}.values()
    unexplained = [*islice((edit for edit in distinct if not _is_covered(edit, compile_patterns(known))), _MOST_EDITS)]
    lines = [[BOUNDARY_LINE.split(text, maxsplit=1)[0].split("\n") for text in edit[:2]] for edit in unexplained]
    changing = {line for old, new in lines for line in set(old) ^ set(new)}
    stretches = [
        stretch
        for edit, (old, new) in zip(unexplained, lines, strict=True)
        for stretch in _stretches(old, new, changing)
        if ticks(_lines_of(stretch.old), _lines_of(stretch.new), edit.times) is None
    ]
    patterns = _fewest_that_cover(stretches)
    compiled = compile_patterns([*known, *patterns])
    return Found(patterns, sum(_is_covered(edit, compiled) for edit in unexplained), len(unexplained))


def _is_covered(edit: Edit, patterns: tuple[Pattern, ...]) -> bool:
    """By the planner's own reading of the patterns."""
    old, new = ("".join(outline(text, patterns).lasting) for text in (edit.old, edit.new))
    return ticks(old, new, edit.times) is not None


def _stretches(old: list[str], new: list[str], changing: set[str]) -> Iterator[_Stretch]:
    counts, hunks = Counter(new), diff(old, new)
    lists_change = any(_LIST_ITEM.match(new[index]) for hunk in hunks for index in hunk.new)

    def lasts(line: str) -> bool:
        """An item of a list that changes may have stayed only by chance."""
        is_doubtful = line in changing or (lists_change and _LIST_ITEM.match(line))
        return bool(line.strip()) and counts[line] == 1 and not is_doubtful

    merged = hunks[:1]
    for hunk in hunks[1:]:
        last = merged[-1]
        if any(map(lasts, new[last.new.stop : hunk.new.start])):
            merged.append(hunk)
        else:
            merged[-1] = hunk._replace(
                old=range(last.old.start, hunk.old.stop), new=range(last.new.start, hunk.new.stop)
            )
    texts = "\n".join(old), "\n".join(new)
    for hunk in merged[:_MOST_PATTERNS]:
        was, now = "\n".join(old[hunk.old.start : hunk.old.stop]), "\n".join(new[hunk.new.start : hunk.new.stop])
        same_start = shared_length(was, now)
        same_end = shared_length(was[same_start:][::-1], now[same_start:][::-1])
        starts = (
            sum(len(line) + 1 for line in side[: span.start]) for side, span in zip((old, new), hunk, strict=True)
        )
        spans = [
            _Span(text, start + same_start, start + len(part) - same_end)
            for text, start, part in zip(texts, starts, (was, now), strict=True)
        ]
        sides = reversed(new[: hunk.new.start]), new[hunk.new.stop :]
        before, after = ([*islice(filter(lasts, side), _LANDMARKS)] for side in sides)
        yield _Stretch(spans[0], spans[1], before, after)


def _lines_of(span: _Span) -> str:
    """The whole lines that it touches."""
    end = span.text.find("\n", span.end)
    return span.text[span.text.rfind("\n", 0, span.start) + 1 : end if end >= 0 else None]


def _candidates(stretch: _Stretch) -> Iterator[str]:
    """The narrowest and plainest first: an enclosing tag, a labelled line, and then a section."""
    text, start, end = stretch.new
    for tag in reversed([*_OPENING_TAG.finditer(text, 0, max(start, text.find(">", start) + 1))][-20:]):
        if text.find(f"</{tag[1]}>", tag.start()) + len(tag[1]) + 3 >= end:
            yield rf"(?s)<{_escaped(tag[1])}\b.*?</{_escaped(tag[1])}>"
    lead = text[text.rfind("\n", 0, start) + 1 : start]
    label = lead[: (max(lead.rfind(": "), lead.rfind("=")) + 1) or (lead.rfind(" ") + 1)].rstrip()
    openings = []
    if any(character.isalpha() for character in label):
        openings.append(f"^{_escaped(label)}" if len(label) <= _QUOTE_LENGTH else _escaped(_last_words(label)))
        yield f"{openings[0]}.*"
    openings += [_section_after(line) for line in stretch.before] or [r"\A"]
    endings = [rf".*?(?=\s+{_line_start(line)})" for line in stretch.after] or [".*"]
    sections = (f"(?s){opening}{ending}" for opening in openings for ending in endings)
    yield from (section for section in sections if section != _EVERYTHING)


def _section_after(line: str) -> str:
    """A heading is part of its section, and gives keepwarm a name for it. A long line belongs to the text before."""
    if len(line) <= _QUOTE_LENGTH and not line.rstrip().endswith("."):
        return _line_start(line)
    return rf"(?<={_escaped(_last_words(line))}\n)"


def _line_start(line: str) -> str:
    """Without what follows a label, since that may be one user's."""
    label, colon, _ = line.rstrip()[:_QUOTE_LENGTH].partition(":")
    return f"^{_escaped(label + colon)}"


def _last_words(text: str) -> str:
    ending = text[-_QUOTE_LENGTH // 2 :]
    return re.split(r"(?<=[.!?])\s+(?=\S)", ending)[-1] if ending.endswith(":") else ending


def _escaped(text: str) -> str:
    """Easier to read than `re.escape`, which also escapes spaces, and safe to print."""
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in _SPECIAL.sub(r"\\\g<0>", text))


def _fewest_that_cover(stretches: list[_Stretch]) -> tuple[str, ...]:
    votes = Counter(pattern for stretch in stretches for pattern in dict.fromkeys(_candidates(stretch)))
    popular = {pattern for pattern, _ in votes.most_common(_MOST_CANDIDATES)}
    covers = {pattern: _covered_by(pattern, stretches) for pattern in votes if pattern in popular}
    # A pattern that also matches lasting text declares rules to be volatile, and has them restated with every change.
    spills = {pattern: _spill(pattern, stretches[min(held)]) if held else 0 for pattern, held in covers.items()}
    chosen: list[str] = []
    left = set(range(len(stretches)))
    while covers and len(chosen) < _MOST_PATTERNS:
        best = max(covers, key=lambda pattern: len(covers[pattern] & left) / (1 + spills[pattern] // _SLIGHT_SPILL))
        gained = covers.pop(best) & left
        if len({_lines_of(stretches[index].new) for index in gained}) >= 2:
            chosen.append(best)
            left -= gained
    return tuple(chosen)


def _spill(pattern: str, stretch: _Stretch) -> int:
    """How many characters of what it matches are in lines that the edit left alone."""
    earlier = set(stretch.old.text.split("\n"))
    parts = outline(stretch.new.text, compile_patterns([pattern])).parts
    return sum(len(line) for part in parts for line in part.split("\n") if line in earlier)


def _covered_by(pattern: str, stretches: list[_Stretch]) -> set[int]:
    compiled = compile_patterns([pattern])

    def holds(span: _Span) -> bool:
        parts, at = outline(span.text, compiled), 0
        for lasting, part in zip(parts.lasting, parts.parts, strict=False):
            at += len(lasting) + len(part)
            if at - len(part) <= span.start and span.end <= at:
                return True
        return not span.text[span.start : span.end].strip()

    return {index for index, stretch in enumerate(stretches) if holds(stretch.old) and holds(stretch.new)}
