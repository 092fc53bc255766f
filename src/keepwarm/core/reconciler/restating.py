"""Putting a change of the system prompt into words: fixed lead-ins, and otherwise only the client's own text."""

import re
from bisect import bisect_right
from functools import cached_property

from keepwarm.core.reconciler.text_diff import Hunk, sentences
from keepwarm.core.system import BOUNDARY

ADDED = "The system prompt now also says:"
UPDATED = "These parts of the system prompt have changed. Each replaces its earlier version:"
WITHDRAWN = "These lines of the system prompt no longer apply:"

_STRUCTURE = re.compile(rf"(#{{1,6}})\s|\s*<(/?)([\w:-]+)(?:\s[^<>]*)?(?<!/)>\s*$|\s*(```|~~~)|\s*{BOUNDARY}")
_BULLET = re.compile(r"\s*[-*+•]\s")
_MAX_PARAGRAPH = 1500  # characters; more is not restated for the sake of one line
_MAX_SECTION = 4000


class Outline:
    """The headings and tags of a prompt, as ranges of lines."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines

    @cached_property
    def _sections(self) -> tuple[list[int], list[tuple[int, ...]], dict[int, int]]:
        """Where the open titles change, what they are from there on, and where each title's section ends."""
        starts, chains, ends = [0], [tuple[int, ...]()], dict[int, int]()
        stack: list[tuple[int, int | str]] = []  # a line, with its heading level or its tag
        fenced = False
        for index, line in enumerate(self.lines):
            if not (found := _STRUCTURE.match(line)):
                continue
            hashes, closing, tag, fence = found.groups()
            fenced ^= bool(fence)
            if fenced or fence:
                continue
            keep = len(stack)
            if hashes:
                while keep and isinstance(level := stack[keep - 1][1], int) and level >= len(hashes):
                    keep -= 1
            elif closing:
                keep = next((i for i in reversed(range(keep)) if stack[i][1] == tag), keep)
            elif not tag:
                keep = 0
            ends |= {title: index + (bool(closing) and kind == tag) for title, kind in stack[keep:]}
            del stack[keep:]
            if hashes or (tag and not closing and len(stack) < 20):
                stack.append((index, len(hashes) if hashes else tag))
            starts.append(index)
            chains.append(tuple(title for title, _ in stack))
        return starts, chains, ends

    def titles(self, index: int) -> tuple[int, ...]:
        starts, chains, _ = self._sections
        return chains[bisect_right(starts, index) - 1]

    def section(self, title: int) -> range:
        return range(title, self._sections[2].get(title, len(self.lines)))

    def framed(self, lines: range) -> set[int]:
        """The lines with the headings above them, the tags around them and the label that introduces them."""
        return {*lines, *self._frame(next((index for index in lines if self.lines[index].strip()), lines.start))}

    def _frame(self, first: int) -> set[int]:
        frame = set()
        for title in self.titles(first):
            last = self.section(title)[-1]
            closed = self.lines[title].lstrip().startswith("<") and self.lines[last].lstrip().startswith("</")
            frame |= {title, last} if closed else {title}
        label = next((i for i in (first - 1, first - 2) if i >= 0 and self.lines[i].strip()), None)
        if label is not None and self.lines[label].rstrip(" *\r").endswith(":"):
            frame.add(label)
        return frame

    def in_context(self, lines: range) -> set[int]:
        """A list item needs its lead-in and its parents; prose needs its paragraph."""
        written = [index for index in lines if self._is_text(index)]
        if not written:
            return set()
        first, last = written[0], written[-1]
        start, stop = first, last + 1
        while start and self._is_text(start - 1):
            start -= 1
        while stop < len(self.lines) and self._is_text(stop):
            stop += 1
        if _BULLET.match(self.lines[first]):
            context = self._above_item(start, first)
        elif self.size(range(start, stop)) - self.size(lines) <= _MAX_PARAGRAPH:
            context = set(range(start, stop))
        else:
            context = {max(start, first - 1), min(stop - 1, last + 1)}
        return context | set(range(first, last + 1)) | self._frame(start) | self._frame(first)

    def _above_item(self, start: int, item: int) -> set[int]:
        above, depth = set(), _indent(self.lines[item])
        for index in range(item - 1, start - 1, -1):
            line = self.lines[index]
            if _indent(line) < depth or not (_BULLET.match(line) or _indent(line)):
                above.add(index)
                depth = _indent(line)
                if not _BULLET.match(line) and line.rstrip(" *\r").endswith(":") and not depth:
                    break
        return above if self.size(sorted(above)) <= _MAX_PARAGRAPH else {max(above), start}

    def _is_text(self, index: int) -> bool:
        line = self.lines[index].strip()
        return bool(line) and line != BOUNDARY

    def size(self, indexes: range | list[int]) -> int:
        return sum(len(self.lines[index]) for index in indexes)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def restate(old: list[str], new: list[str], hunks: list[Hunk], volatile: list[range]) -> str:
    """`volatile` holds the lines of `new` that each match of a volatile pattern covers."""
    before, after = Outline(old), Outline(new)
    added, updated, withdrawn = set[int](), set[int](), set[int]()
    for hunk in hunks:
        region = next((r for r in volatile if r.start <= hunk.new.start and hunk.new.stop <= r.stop), None)
        if hunk.kind == "blank":
            continue
        if region and (hunk.kind == "replaced" or hunk.new.start > region.start) and (len(region) > 1 or hunk.new):
            updated |= after.framed(region)
        elif hunk.kind == "added":
            added |= after.in_context(hunk.new)
        elif hunk.kind == "clock":
            updated |= after.framed(hunk.new) if len(hunk.new) == len(hunk.old) else after.in_context(hunk.new)
        elif section := _surviving_section(before, after, hunk):
            updated |= after.framed(section) | set(hunk.new)
        else:
            withdrawn.update(hunk.old)
            updated |= after.in_context(hunk.new)
    changed = {index for hunk in hunks for index in hunk.new}
    said = set(sentences(old[index] for hunk in hunks for index in hunk.old))
    still_said = set(sentences(new[index] for index in changed))
    parts = [
        (WITHDRAWN, _excerpt(old, withdrawn, withdrawn, still_said)),
        (UPDATED, _excerpt(new, updated, changed, said)),
        (ADDED, _excerpt(new, added, changed, said) if (added - updated) & changed else ""),
    ]
    return "\n\n".join(f"{lead_in}\n\n{text}" for lead_in, text in parts if text)


def _surviving_section(before: Outline, after: Outline, hunk: Hunk) -> range | None:
    """The section to restate whole, if the change lies under one title that is still there."""
    old_titles = before.titles(hunk.old.start)
    new_titles = after.titles(hunk.new.start - 1) if hunk.new.start else ()
    if not (old_titles and new_titles) or old_titles != before.titles(hunk.old[-1]) or old_titles[-1] in hunk.old:
        return None
    title = after.lines[new_titles[-1]]
    section = after.section(new_titles[-1])
    has_body = any(after.lines[index].strip() for index in section[1:])
    unique = title == before.lines[old_titles[-1]] and after.lines.count(title) == 1
    return section if has_body and unique and after.size(section) <= _MAX_SECTION else None


def _excerpt(lines: list[str], indexes: set[int], changed: set[int], other_side: set[str]) -> str:
    out: list[str] = []
    previous = -1
    for index in sorted(indexes):
        line = lines[index].rstrip()
        if line.strip() == BOUNDARY:
            continue
        if len(line) > _MAX_PARAGRAPH:
            # A prompt written as one long line is cut to the sentences that differ, each with the one before it.
            parts = sentences([line])
            fresh = [i for i, part in enumerate(parts) if index in changed and part not in other_side] or [len(parts)]
            line = " ".join(parts[i] for i in sorted({*fresh, *(i - 1 for i in fresh)}) if 0 <= i < len(parts))
        if index > previous + 1 and not lines[index - 1].strip():
            out.append("")
        out.append(line)
        previous = index
    return "\n".join(out).strip("\n")
