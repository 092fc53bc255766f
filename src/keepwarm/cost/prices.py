"""Whether to carry or to rebase, where both are faithful. Prices are in uncached tokens."""

from typing import NamedTuple

from keepwarm.api.layout import At, Layout
from keepwarm.api.limits import SHORT
from keepwarm.api.profiles import Profile
from keepwarm.cost.cache_map import Entry, Warm, key_in
from keepwarm.rewrite.inputs import Inputs

# A rebase must gain more than this, since sizes are estimates and a rebase may cost the model its earlier thinking.
LEAST_GAIN = 250
COLD_ANYWAY = "the cache is cold, so dropping what was carried is free"


class Priced(NamedTuple):
    layout: Layout
    warm: Warm


class Verdict(NamedTuple):
    rebase: str = ""  # the reason, if a rebase is cheaper
    carrying_cost: float = 0  # what carrying has cost this conversation since its last rebase
    sightings: dict[int, Entry] = {}  # noqa: RUF012


def price_ratios(profile: Profile, lifetime: int) -> tuple[float, float]:
    """A read and a write, each against an uncached token."""
    prices = profile.model.prices
    if prices is None or not prices.input:
        return 0.1, 2 if lifetime > SHORT else 1.25
    write = prices.cache_write_1h if lifetime > SHORT else prices.cache_write_5m
    return prices.cache_read / prices.input, write / prices.input


class _Costs(NamedTuple):
    carrying: float  # this request, carried
    rebasing: float  # this request, rebased
    each_request: float  # what carrying adds to every later one
    to_come: float  # and to all that are expected

    @property
    def excess(self) -> float:
        return self.carrying + self.to_come - self.rebasing

    def is_outspent_by(self, paid: float) -> bool:
        """Going on until carrying has cost as much as a rebase is at worst twice the best in hindsight."""
        return paid > max(0, self.rebasing - self.carrying) + 4 * LEAST_GAIN


def _head(form: Priced) -> float:
    return form.layout.tokens_at(form.layout.end_of_head)


def _costs(inputs: Inputs, carried: Priced, rebased: Priced, caches_messages: bool) -> _Costs:
    read, write = price_ratios(inputs.profile, carried.warm.lifetime)

    def now(form: Priced) -> float:
        warm = form.layout.tokens_at(form.warm.at)
        return warm * read + (form.layout.tokens - warm) * write

    in_head = _head(carried) - _head(rebased)
    in_messages = carried.layout.tokens - rebased.layout.tokens - in_head
    each_request = max(0, in_head * read + in_messages * (read if caches_messages else 1))
    to_come = each_request * inputs.outlook.requests_to_come(inputs.depth)
    return _Costs(now(carried), now(rebased), each_request, to_come)


def rule_out(inputs: Inputs, carried: Priced, at_best: Priced, *, paid: float, caches_messages: bool) -> Verdict | None:
    """The verdict, if carrying wins even against the warmest that a rebase could be. It needs no look at the map."""
    costs = _costs(inputs, carried, at_best, caches_messages)
    return None if costs.excess > 0 or costs.is_outspent_by(paid) else Verdict("", paid + costs.each_request)


def compare(
    inputs: Inputs, carried: Priced, rebased: Priced, fronts: set[At], *, paid: float, caches_messages: bool
) -> Verdict:
    """`paid` is what carrying has cost so far. Without `caches_messages`, insertions are paid in full every time.

    `fronts` are the prefixes of the rebased head that other conversations may have too.
    """
    lifetime = carried.warm.lifetime or SHORT
    read, write = price_ratios(inputs.profile, lifetime)
    costs, rebased_warm = _costs(inputs, carried, rebased, caches_messages), rebased.layout.tokens_at(rebased.warm.at)
    if costs.excess > LEAST_GAIN:
        if not carried.warm.lifetime:
            return Verdict(COLD_ANYWAY)
        if rebased_warm >= _head(rebased):
            return Verdict("the new head is already cached, so a rebase costs less than carrying")
        return Verdict("carrying this for the rest of the conversation would cost more than a rebase")
    if costs.is_outspent_by(paid):
        return Verdict("what is carried has cost more than one rebase")
    # The same holds across conversations, which can all read the new head once one of them has written it.
    writing = {
        key_in("carried", rebased.layout.key(at)): (rebased.layout.tokens_at(at) - rebased_warm) * (write - read)
        for at in fronts
        if at > rebased.warm.at
    }
    wasted = {key: costs.excess + price for key, price in writing.items() if costs.excess + price > LEAST_GAIN}
    spreads = key_in("spreads", inputs.app)  # This application has lately made one change in many conversations.
    found = {key: e.note for key, e in inputs.cache.find([*wasted, spreads]).items() if e.expires > inputs.now}
    by_others = {key: note for key, note in found.items() if key != spreads}
    reason = "other conversations have carried the same change, so its head is written once for all"
    if any(note + wasted[key] >= writing[key] for key, note in by_others.items()):
        return Verdict(reason, sightings={spreads: Entry(inputs.now + lifetime, inputs.now, 0)})
    if by_others and spreads in found:
        return Verdict(reason)
    totals = {key: by_others.get(key, 0) + round(mine) for key, mine in wasted.items()}
    sightings = {key: Entry(inputs.now + lifetime, inputs.now, total) for key, total in totals.items()}
    return Verdict("", paid + costs.each_request, sightings)
