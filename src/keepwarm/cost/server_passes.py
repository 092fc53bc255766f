"""The passes that follow a server tool's results within one reply, and what they cost with and without markers.

Each holds the whole prompt again. If the request has any marker, the server caches up to each result by itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

from keepwarm.api.bill import Pass
from keepwarm.api.usage import Usage
from keepwarm.cost.forecast import Rates

_OF_THE_MODEL = ("message", "sum")


class LaterPasses(NamedTuple):
    passes: int = 0
    added: int = 0  # tokens beyond the request's own, over all of them
    added_to_the_last: int = 0

    def after(self, first: Usage, warm: float = 0, *, has_markers: bool) -> Usage:
        """Their usage, in a world where the first pass was billed so. They reach `warm` tokens even if it did not."""
        tokens = self.passes * first.prompt + self.added
        if not (self.passes and has_markers):
            return Usage(input=tokens)
        written = min(tokens, _left_to_write(first, warm) + self.added_to_the_last)
        return Usage(read=tokens - written, write_5m=written)

    def gain_from_a_marker(self, prompt_tokens: int, rates: Rates) -> float:
        """In uncached tokens. It is negative where one large result is written and never read."""
        marked = self.after(Usage(read=prompt_tokens), has_markers=True)
        return marked.prompt - rates.read * marked.read - rates.write_short * marked.written


NO_PASSES = LaterPasses()


def split(passes: Sequence[Pass], expected: Usage, warm: float) -> tuple[Usage, LaterPasses]:
    """The pass over the request itself, and the rest. Where only their sum is known, the first is as `expected`."""
    first = passes[0].average
    if passes[0].kind not in _OF_THE_MODEL:
        return first, NO_PASSES
    if passes[0].count > 1:
        scale = min(1, first.prompt / (expected.prompt or 1))
        first = (expected if first.cached else Usage(input=expected.prompt)).scaled(scale)
    own = [each for each in passes if each.kind in _OF_THE_MODEL and each.model == passes[0].model]
    total, count = sum((each.usage for each in own), Usage()), sum(each.count for each in own) - 1
    added = max(0, total.prompt - (count + 1) * first.prompt)
    # What the server wrote shows how long the last one was. Otherwise they are taken to have grown evenly.
    last = total.written - first.written - _left_to_write(first, warm) if total.cached else 2 * added // (count + 1)
    return first, LaterPasses(count, added, min(max(0, last), added))


def _left_to_write(first: Usage, warm: float) -> int:
    return max(0, first.prompt - max(first.cached, round(warm)))
