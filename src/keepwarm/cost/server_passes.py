"""The passes that follow a server tool's results within one reply, and what they cost with and without markers.

Each holds the whole prompt again. If the request has any marker, the server caches up to each result by itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

from keepwarm.api.bill import Pass
from keepwarm.api.limits import DAY_SECONDS, SHORT
from keepwarm.api.usage import Usage
from keepwarm.cost.cache_map import Entry, key_in
from keepwarm.cost.prices import price_ratios
from keepwarm.rewrite.inputs import Inputs

_NEWEST_WEIGHT = 0.2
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


def may_come(inputs: Inputs) -> bool:
    """keepwarm's own searches for deferred tools are priced apart."""
    return inputs.deferral is None and any(tool.runs_on_the_server for tool in inputs.request.tools.built_in)


def expected_gain(inputs: Inputs) -> int:
    """What any marker lately saved on the later passes of a request with these tools, in uncached tokens.

    It is negative where one large result is written and never read.
    """
    entry = inputs.cache.find([key := _gain_key(inputs)]).get(key)
    return entry.note if entry and entry.expires > inputs.now else 0


def lesson(inputs: Inputs, prompt_tokens: int, later: LaterPasses) -> dict[int, Entry]:
    """`expected_gain`, brought up to date with one reply."""
    read, write = price_ratios(inputs.profile, SHORT)
    marked = later.after(Usage(read=prompt_tokens), has_markers=True)
    gain = marked.prompt - read * marked.read - write * marked.written
    average = _NEWEST_WEIGHT * gain + (1 - _NEWEST_WEIGHT) * expected_gain(inputs)
    return {_gain_key(inputs): Entry(inputs.now + DAY_SECONDS, inputs.now, round(average))}


def _gain_key(inputs: Inputs) -> int:
    return key_in("passes", inputs.request.tools.content)
