"""The expected price of a request with some set of markers: what it pays now, less what its entries will save later."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from keepwarm.api.layout import At, is_inside_a_block
from keepwarm.api.limits import LONG, SHORT
from keepwarm.cost.cache_map import View
from keepwarm.cost.classes import between
from keepwarm.cost.forecast import Forecast, Rates, Worth
from keepwarm.cost.sightings import Sighting
from keepwarm.cost.tuning import PAST_A_POINT

Chosen = Mapping[int, int]  # the lifetime of the marker at each point, by the point's index


class Point(NamedTuple):
    """A place where a marker may go, with the text between it and the point before."""

    at: At
    tokens: float
    worth: Worth  # of that text, on average
    worth_at_end: Worth  # An entry here is read only if its last token comes again.
    others: float  # how many requests are expected to read an entry here, if conversations share it
    warm: int  # the lifetime of the entry that it has, or 0


def points_of(view: View, places: Sequence[At], sighting: Sighting, forecast: Forecast, rates: Rates) -> list[Point]:
    if not sighting.stretches:  # A request without any text has nothing to mark.
        return []
    worths = {each.kind: forecast.worth(each.kind, rates, sighting.real_tokens(each)) for each in sighting.stretches}
    points, start = [], 0
    for at in places:
        end = round(view.layout.tokens_at(at))
        stretches = [*between(sighting.stretches, min(start, end - 1), end)] or sighting.stretches[-1:]
        total, last = sum([stretch.tokens for stretch in stretches]), stretches[-1].kind
        short = sum([worths[stretch.kind].short * stretch.tokens for stretch in stretches]) / total
        long = sum([worths[stretch.kind].long * stretch.tokens for stretch in stretches]) / total
        others = forecast.returns_to_come(last, SHORT) if last.is_shared else 0
        warm = view.warm[at].lifetime if at in view.warm else 0
        tokens = (end - start) * sighting.scale
        points.append(Point(at, tokens, Worth(short, long), worths[last], others, warm))
        start = end
    return points


class Pricing:
    """In uncached tokens."""

    def __init__(self, view: View, points: Sequence[Point], rates: Rates, price_of_any: float) -> None:
        self.points, self.rates, self._price_of_any = points, rates, price_of_any
        # Text is split on evidence and never as a hedge, so a worker that knows nothing sends it as it came.
        self._hedges = [1 if is_inside_a_block(point.at) else PAST_A_POINT for point in points]
        self._warm = [index for index in reversed(range(len(points))) if points[index].warm]
        self._reaches = cache(lambda marker, entry: view.layout.reaches(points[marker].at, points[entry].at))

    def _read_by(self, chosen: Chosen, last_long: int) -> int:
        """The last point that is read from the cache, or -1."""
        for index in self._warm:
            nearest = min([marker for marker in chosen if marker >= index], default=None)
            can_be_built_on = index >= last_long or self.points[index].warm == LONG
            if nearest is not None and can_be_built_on and self._reaches(nearest, index):
                return index
        return -1

    def price(self, chosen: Chosen) -> float:
        rates, points = self.rates, self.points
        last = max(chosen, default=-1)
        last_long = max([index for index, lifetime in chosen.items() if lifetime == LONG], default=-1)
        read = self._read_by(chosen, last_long)
        total = sum([point.tokens for point in points[last + 1 :]]) + (self._price_of_any if chosen else 0)
        # Going backwards, these describe the entries that hold the text of the current point.
        best_short = best_long = others = nearness = 0.0
        for index in range(last, -1, -1):
            point, lifetime = points[index], chosen.get(index, 0)
            if index <= read:
                rate = rates.read
                lifetime = point.warm or min(lifetime, points[read].warm)
            else:
                rate = rates.write_long if index <= last_long else rates.write_short
            if lifetime == LONG:
                best_long, others = max(best_long, point.worth_at_end.long), point.others
            elif lifetime:
                best_short, others = max(best_short, point.worth_at_end.short), point.others
            nearness = 1 if lifetime else nearness * self._hedges[index]
            saving = nearness * max(min(point.worth.short, best_short), min(point.worth.long, best_long))
            # A shared entry is written once for all who will read it, so each bears a part of what it costs extra.
            as_a_read = rates.read - point.worth.short
            total += point.tokens * (as_a_read + (rate - saving - as_a_read) / (1 + others))
        return total
