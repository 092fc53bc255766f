"""Guessing where a store that is lost had cut a system prompt. Thinking is signed over its blocks, so only those do."""

import re
from collections.abc import Iterator
from itertools import combinations, islice

from keepwarm.api.tokens import text_tokens
from keepwarm.rewrite.inputs import Inputs

Offsets = tuple[int, ...]

LEAST_GAIN_TOKENS, MOST_CUTS = 200, 3
_SHORT_LINE = 200  # characters
_LAST_LINES = 10
# A year or an id, a time, an address, a home folder, or words that introduce a person.
_PERSONAL_LINE = re.compile(
    r"^.*?(?:\d{4}|\d:\d\d|\w@\w|[/\\](?:home|Users)[/\\]"
    r"|\b(?i:name|user|customer|tenant)(?::| is )|\b(?:talking|speaking) (?:to|with) [A-Z])",
    re.MULTILINE,
)
_PERSONAL_LINES, _VERY_LAST_LINES = 2, 3
_MOST_GUESSES = 14  # A wrong guess is refused free of charge, but takes a round trip.


def next_guess(inputs: Inputs, refused: frozenset[Offsets]) -> Offsets | None:
    """Among the `refused` are the cuts that the prompt's neighbours in this store suggest, which were tried first."""
    text = inputs.request.system.text
    guesses = safe_cuts(text) if inputs.options.store_is_fleeting else _guesses(text, refused)
    return next((cuts for cuts in guesses if cuts not in refused), None) if len(refused) < _MOST_GUESSES else None


def safe_cuts(text: str) -> list[Offsets]:
    """All that a serverless host makes under thinking, since it may have to guess them again on every request."""
    return [(), *((offset,) for offset in _own_lines(text)[:1])]


def _guesses(text: str, refused: frozenset[Offsets]) -> Iterator[Offsets]:
    """The lost store met the neighbours in another order, so it may have made any of their cuts, and one of its own."""
    own = _own_lines(text)
    suggested = sorted({offset for cuts in refused for offset in cuts}.difference(own))
    fronts = [cuts for count in range(MOST_CUTS, -1, -1) for cuts in combinations(suggested, count)]
    yield from fronts
    for offset in own:
        yield from ((*cuts, offset) for cuts in fronts if len(cuts) < MOST_CUTS and max(cuts, default=0) < offset)


def _own_lines(text: str) -> list[int]:
    """Where a user's own lines may begin, the likeliest first."""
    text = text.rstrip()
    front, *last_lines = text.rsplit("\n", _LAST_LINES)
    ending, elsewhere = [text.rfind("\n") + 1], []
    while last_lines and len(last_lines.pop()) <= _SHORT_LINE:
        ending.append(len("\n".join([front, *last_lines, ""])))
    if (blank_line := text.rfind("\n\n")) >= 0:
        elsewhere += [text.find("\n", blank_line + 2) + 1, blank_line + 2]  # The last section's heading may be shared.
    elsewhere += [line.start() for line in islice(_PERSONAL_LINE.finditer(text), _PERSONAL_LINES)]
    starts = [*ending[: 1 + _VERY_LAST_LINES], *elsewhere, *ending]
    return [start for start in dict.fromkeys(starts) if text_tokens(text[:start].encode()) >= LEAST_GAIN_TOKENS]
