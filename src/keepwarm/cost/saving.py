"""The one estimate of what a request would have cost without keepwarm, and so of what keepwarm saved.

Both worlds are billed from the cache map, with the same estimates of size, so that errors in those cancel. The real
`usage` then gives the scale, and overrules the map where the two disagree.
"""

from typing import NamedTuple

from msgspec import structs

from keepwarm.api.layout import Layout
from keepwarm.api.markers import Marker
from keepwarm.api.profiles import Model
from keepwarm.api.usage import Terms, Usage, prices_for
from keepwarm.cost.server_passes import NO_PASSES, LaterPasses

_TOLERANCE = 0.15  # of the prompt, within which the map and `usage` are taken to agree


class Bill(NamedTuple):
    """One world's request, and how much of it the map says is read."""

    layout: Layout
    markers: list[Marker]
    read: float
    usage: Usage
    warm: float = 0  # which may be more than its markers reach
    cleared: int = 0  # by the server

    @classmethod
    def of(cls, layout: Layout, markers: list[Marker], read: float, warm: float = 0, cleared: int = 0) -> "Bill":
        return cls(layout, markers, read, layout.bill(markers, read, cleared), warm, cleared)

    def reading(self, tokens: float) -> "Bill":
        return Bill.of(self.layout, self.markers, tokens, self.warm, self.cleared)


def saved_usd(
    sent: Bill,
    other: Bill,
    real: Usage,
    model: Model,
    terms: Terms,
    *,
    alike: bool,
    as_billed: bool = False,
    later: LaterPasses = NO_PASSES,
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
        other = other._replace(markers=[]).reading(0)
    elif is_surprised and alike:
        most = other.reading(0).usage.cached
        other = other.reading(min(real.read / scale, most if surprise > 0 else other.read))
    theirs = other.usage.scaled(scale)
    ours = real if is_surprised or as_billed else expected.scaled(scale)
    if expected.write_1h and real.written and not real.write_1h:  # The upstream does not honour one hour.
        theirs, ours = (Usage(each.input, each.read, each.written) for each in (theirs, ours))

    def usd(first: Usage, world: Bill) -> float | None:
        prices, has_markers = prices_for(model, first.prompt, terms), bool(world.markers) and not caches_nothing
        usage = first + later.after(first, world.warm * scale, has_markers=has_markers) if later.passes else first
        return usage.usd(prices) if prices else None

    their_usd, our_usd = usd(theirs, other), usd(ours, sent)
    return None if their_usd is None or our_usd is None else their_usd - our_usd
