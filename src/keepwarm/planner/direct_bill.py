"""The one estimate of what a request would have cost without keepwarm, and so of what keepwarm saved.

Both worlds are billed from the cache map, with the same estimates of size, so that errors in those cancel. The real
`usage` then gives the scale, and overrules the map where the two disagree.
"""

from typing import NamedTuple

from msgspec import structs

from keepwarm.api.layout import Layout
from keepwarm.api.markers import Marker
from keepwarm.api.profiles import Model
from keepwarm.api.usage import Terms, Usage, cost_usd

_TOLERANCE = 0.15  # of the prompt, within which the map and `usage` are taken to agree


class Bill(NamedTuple):
    """One world's request, and how much of it the map says is read."""

    layout: Layout
    markers: list[Marker]
    read: float
    usage: Usage

    @classmethod
    def of(cls, layout: Layout, markers: list[Marker], read: float) -> "Bill":
        return cls(layout, markers, read, layout.bill(markers, read))

    def reading(self, tokens: float) -> "Bill":
        return Bill.of(self.layout, self.markers, tokens)


def saved_usd(
    sent: Bill, other: Bill, real: Usage, model: Model, terms: Terms, *, alike: bool, as_billed: bool = False
) -> float | None:
    """The other world's bill less that of the one that was `sent`, whose prompt was billed as `real`.

    `alike` says that whatever surprised the map in one world would have happened in the other too.
    `as_billed` takes `real` at its word, for a wire whose reads the map knows only roughly.
    """
    real, expected = structs.replace(real, output=0), sent.usage
    if not (real.prompt and expected.prompt):
        return 0
    scale = real.prompt / expected.prompt
    surprise = real.read / scale - expected.read
    caches_nothing = expected.cached > 0 and not real.cached
    is_surprised = caches_nothing or abs(surprise) > _TOLERANCE * expected.prompt
    if caches_nothing:
        other = Bill.of(other.layout, [], 0)
    elif is_surprised and alike:
        most = other.layout.bill(other.markers, 0).cached
        other = other.reading(min(real.read / scale, most if surprise > 0 else other.read))
    bills = [_scaled(other.usage, scale), real if is_surprised or as_billed else _scaled(expected, scale)]
    if expected.write_1h and real.written and not real.write_1h:  # The upstream does not honour one hour.
        bills = [Usage(each.input, each.read, each.written) for each in bills]
    theirs, ours = (cost_usd(each, model, terms) for each in bills)
    return None if theirs is None or ours is None else theirs - ours


def _scaled(usage: Usage, scale: float) -> Usage:
    return Usage(*[round(tokens * scale) for tokens in structs.astuple(usage)])
