"""Choosing a request's markers and their lifetimes: the set with the lowest expected price that the rules allow."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from keepwarm.api.layout import At, Layout
from keepwarm.api.lifetimes import for_an_hour, is_open
from keepwarm.api.limits import LONG, MAX_MARKERS, SHORT
from keepwarm.api.markers import MESSAGES, Marker, control_for, is_misplaced
from keepwarm.cost.cache_map import View
from keepwarm.cost.forecast import Rates, Worth
from keepwarm.cost.pricing import Chosen, Pricing
from keepwarm.cost.tuning import GAIN_TO_ADD, GAIN_TO_DROP, NEAR_THE_MINIMUM
from keepwarm.rewrite.inputs import Inputs


class Marking(NamedTuple):
    markers: list[Marker]
    price: float = 0


class Slot(NamedTuple):
    """What may stand at one point."""

    theirs: list[Marker]
    is_possible: bool
    is_required: bool

    @property
    def size(self) -> int:
        return len(self.theirs) or 1


def choose_markers(inputs: Inputs, layout: Layout, pricing: Pricing, theirs: Sequence[Marker], scale: float) -> Marking:
    slots = [_slot(inputs, layout, point.at, theirs, scale) for point in pricing.points]
    options = [_cheapest(pricing, slots, hour) for hour in _ends_of_the_hour(inputs, pricing, slots)]
    price, chosen = min(options, key=lambda option: option[0])
    markers: list[Marker] = []
    for index, lifetime in sorted(chosen.items()):
        if slots[index].theirs:
            may_last = lifetime == LONG and inputs.options.ttl == "auto"
            markers += [for_an_hour(marker) if may_last else marker for marker in slots[index].theirs]
        else:
            markers.append(layout.marker_at(pricing.points[index].at, control_for(lifetime)))
    return Marking(markers, price)


def as_before(
    inputs: Inputs, view: View, theirs: Sequence[Marker], end: At, worths: Iterable[Worth], rates: Rates
) -> list[Marker] | None:
    """The parent's choice again, moved on to the `end` of a request that only adds to it. None if it no longer holds.

    `worths` are those of the new text. Nearly every request of an agent takes this path, which prices nothing else.
    """
    layout, warm = view.layout, view.deepest()
    lifetime = inputs.parent.turn.trace.lifetime if inputs.parent else 0
    if warm.at[0] != MESSAGES or warm.lifetime != lifetime:
        return None
    if any(worth.best_lifetime(rates) < lifetime for worth in worths):
        return None
    markers = list(theirs)
    if lifetime == LONG and inputs.options.ttl == "auto":
        markers = [for_an_hour(marker) for marker in markers]
    places = [*map(layout.place_of, markers)]
    if end not in places:
        markers.append(layout.marker_at(end, control_for(lifetime)))
    is_legal = len(markers) <= MAX_MARKERS and all(map(layout.can_take_a_marker, places))
    is_legal &= not any(is_misplaced(layout.request, marker) for marker in theirs)
    is_alike = all(marker.is_long == (lifetime == LONG) for marker in markers)
    return markers if is_legal and is_alike and layout.reaches(end, warm.at) else None


def asks_for_an_hour(inputs: Inputs, theirs: Iterable[Marker]) -> bool:
    """Whether the client has a one-hour marker on its newest turn."""
    newest = (MESSAGES, inputs.request.end - 1)
    return any(marker.is_long and (marker.section, marker.entry) >= newest for marker in theirs)


def _slot(inputs: Inputs, layout: Layout, at: At, markers: Sequence[Marker], scale: float) -> Slot:
    if not layout.can_take_a_marker(at):
        return Slot([], is_possible=False, is_required=False)
    theirs = [
        marker for marker in markers if layout.place_of(marker) == at and not is_misplaced(layout.request, marker)
    ]
    if theirs and inputs.options.markers == "keep":
        return Slot(theirs, is_possible=True, is_required=True)
    # With any marker, the server also caches between the passes of its own tools, which can be far longer.
    is_long_enough = layout.is_cacheable(at, NEAR_THE_MINIMUM / scale) or inputs.may_run_server_tools
    does_no_harm = bool(theirs) and not is_long_enough and len(markers) <= MAX_MARKERS
    return Slot(theirs, is_possible=is_long_enough or bool(theirs), is_required=does_no_harm)


def _ends_of_the_hour(inputs: Inputs, pricing: Pricing, slots: Sequence[Slot]) -> Iterator[int]:
    """The API wants all one-hour markers first. These are the points through which they are worth trying."""
    ttl = inputs.options.ttl
    least, most = _bounds_of_the_hour(inputs, slots)
    yield max(least, most) if ttl == "1h" else least
    if ttl != "auto" or "hour" in inputs.rejected:
        return
    pays = [point.worth.best_lifetime(pricing.rates) == LONG for point in pricing.points[: most + 1]]
    for index in range(least + 1, len(pays)):
        next_pays = index + 1 < len(pays) and pays[index + 1]
        if pays[index] and not next_pays:
            yield index
    if any(pays) and not pays[-1] and most > least:
        yield most


def _bounds_of_the_hour(inputs: Inputs, slots: Sequence[Slot]) -> tuple[int, int]:
    """The point that the client's one-hour markers reach, and the last before one of its markers that must be short."""

    def stays_short(marker: Marker) -> bool:
        return not marker.is_long and not (inputs.options.ttl == "auto" and is_open(marker))

    least = max((index for index, slot in enumerate(slots) if any(m.is_long for m in slot.theirs)), default=-1)
    if any(marker.is_long and marker.entry >= inputs.request.end - 1 for slot in slots[-2:] for marker in slot.theirs):
        least = len(slots) - 1  # The client will ask for an hour again, which cannot be built on a shorter entry.
    first_short = next((index for index, slot in enumerate(slots) if any(map(stays_short, slot.theirs))), len(slots))
    return least, first_short - 1


def _cheapest(pricing: Pricing, slots: Sequence[Slot], hour_through: int) -> tuple[float, Chosen]:
    """Adds the marker that gains most until none gains, and then takes out any that later ones made needless."""

    def with_lifetimes(indexes: set[int]) -> Chosen:
        return {index: LONG if index <= hour_through else SHORT for index in indexes}

    def price(indexes: set[int]) -> float:
        fees = sum([-GAIN_TO_DROP if slots[index].theirs else GAIN_TO_ADD for index in indexes])
        return pricing.price(with_lifetimes(indexes)) + fees

    required = {index for index, slot in enumerate(slots) if slot.is_required}
    optional = [index for index, slot in enumerate(slots) if slot.is_possible and not slot.is_required]
    chosen, lowest = required, price(required)
    while True:
        room = MAX_MARKERS - sum([slots[index].size for index in chosen])
        additions = [chosen | {index} for index in optional if index not in chosen and slots[index].size <= room]
        removals = [chosen - {index} for index in chosen - required] if len(chosen) > 1 else []
        steps = [(price(step), step) for step in additions + removals]
        step_price, step = min(steps, key=lambda priced: priced[0], default=(lowest, chosen))
        if step_price >= lowest:
            return lowest, with_lifetimes(chosen)
        chosen, lowest = step, step_price
