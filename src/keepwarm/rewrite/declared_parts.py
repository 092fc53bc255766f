"""The parts of a system prompt that the application has declared to be changing."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import regex

from keepwarm.api.system import BOUNDARY, BOUNDARY_LINE

_COMMITS = r"(?:\n[0-9a-f]{7,40} .*)*"
# Claude Code's git status section, by its labels or else by its layout: branches, status, recent commits.
_GIT_STATUS = re.compile(
    r"^gitStatus:.*(?:\n+(?:Current branch|Main branch|Git user)\b.*)*"
    rf"(?:\n+Status:.*(?:\n(?!Recent commits:).+)*)?(?:\n+Recent commits:{_COMMITS})?"
    rf"|^\w+: .*\n\w+ \w+: \S+\n\n\w+ \w+ \(.*\): \S+\n\n\w+:\n(?:.+\n)*\n\w+ \w+:(?=\n[0-9a-f]{{7}}){_COMMITS}",
    re.MULTILINE,
)
# A pattern of the user's can take quadratic time or worse. One that runs past this declares nothing.
_PATTERN_SECONDS, _PATTERN_SECONDS_PER_MB = 0.05, 0.2

Pattern = regex.Pattern[str]


class Outline(NamedTuple):
    """A prompt as lasting text and declared parts in turn. It begins and ends with lasting text, which may be empty."""

    lasting: list[str]
    parts: list[str]
    has_boundary: bool  # If so, the last part is what follows the boundary line.


def compile_patterns(patterns: Iterable[str]) -> tuple[Pattern, ...]:
    return tuple(regex.compile(pattern, regex.MULTILINE) for pattern in patterns)


def outline(text: str, volatile: tuple[Pattern, ...]) -> Outline:
    static, *dynamic = BOUNDARY_LINE.split(text) if BOUNDARY in text else [text]
    lasting: list[str] = []
    parts: list[str] = []
    done = 0
    for start, end in sorted(_spans(static, volatile)):
        if parts and start <= done:  # Matches that touch or overlap are one part.
            parts[-1] += static[done:end]
        else:
            lasting.append(static[done:start])
            parts.append(static[start:end])
        done = max(done, end)
    lasting.append(static[done:])
    if dynamic:
        return Outline([*lasting, ""], [*parts, "".join(dynamic).strip("\r\n")], True)
    return Outline(lasting, parts, False)


def _spans(text: str, volatile: tuple[Pattern, ...]) -> list[tuple[int, int]]:
    spans = [match.span() for match in _GIT_STATUS.finditer(text)]
    seconds = _PATTERN_SECONDS + _PATTERN_SECONDS_PER_MB * len(text) / 2**20
    for pattern in volatile:
        try:
            spans += [match.span() for match in pattern.finditer(text, concurrent=True, timeout=seconds) if match[0]]
        except TimeoutError:
            continue
    return spans
