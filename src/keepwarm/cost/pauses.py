"""How long an application's prompts stay idle, learnt from the spells that outlasted a five-minute entry."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import log
from typing import NamedTuple

from msgspec import Struct

from keepwarm.api.limits import DAY_SECONDS, LONG, SHORT

LEAD_SECONDS = 30  # how long before expiry a refresh is due
MOST_REFRESHES = 48  # in one spell
SMALLEST_STAKE_TOKENS = 2000  # a prompt with less to lose is not worth a request

# Time is cut into the intervals that one more refresh would cover: of a five-minute entry, then of a one-hour one.
_EDGES = (*range(SHORT, LONG - SHORT, SHORT - LEAD_SECONDS), *range(LONG, DAY_SECONDS, LONG - LEAD_SECONDS))
# The chance of a return in each interval, until there is evidence. It is about that of people who code.
_USUAL = (0.25, 0.2, 0.1, 0.09, 0.04, 0.03, 0.03, 0.02, 0.02, 0.01, 0.01, 0.01)
_FIRST_HOUR = len(_USUAL)
_USUAL_WEIGHT, _LIKE_WEIGHT = 4, 16  # in spells
_HALF_LIFE = 150  # in spells, counted for each interval apart, since the late ones are seldom reached
_FADING = 0.5 ** (1 / _HALF_LIFE)
_FORGOTTEN = 1 / 8
_SURPRISE = 12  # the log of the odds at which a change of habits is no longer put down to chance


class Spell(NamedTuple):
    """A prompt that nobody continued for five minutes."""

    seconds: float  # until the return, or so far
    returned: bool
    tokens: float  # that expiry would lose
    fresh: float = 0  # tokens that were written for the first time, by any request, since the spell before


class Pauses(Struct, frozen=True):
    """Shares of the idle tokens."""

    # Those that are still idle when an entry runs out after 0, 1, 2... refreshes.
    idle_after_short: tuple[float, ...]
    idle_after_long: tuple[float, ...]
    never: float  # those that do not return within a day
    fresh: float  # written for the first time, for each that goes idle
    returns: int  # that were seen, after five minutes or more
    chances: tuple[float, ...]  # of a return in each interval, given none before

    def idle_after(self, lifetime: int) -> tuple[float, ...]:
        return self.idle_after_long if lifetime > SHORT else self.idle_after_short


def pauses_of(spells: Sequence[Spell], like: Pauses | None = None) -> Pauses:
    """`spells` are newest first. Where they say little, the result is as `like`, or else as is usual."""
    return _estimate(_since_habits_changed(spells), like) if spells else like or UNKNOWN


def _estimate(spells: Sequence[Spell], like: Pauses | None) -> Pauses:
    typical = sum(spell.tokens for spell in spells) / len(spells) if spells else 1
    came_back, at_risk = _counts(spells, typical)
    usual = like.chances if like else _USUAL + (0,) * (len(at_risk) - _FIRST_HOUR)
    # Where fewer return early than is usual, fewer are expected late, and what is usual counts for less.
    expected = sum(chance * count for chance, count in zip(usual[:_FIRST_HOUR], at_risk, strict=False))
    surprise = (sum(came_back[:_FIRST_HOUR]) + 2) / (expected + 2)
    weight = (_LIKE_WEIGHT if like else _USUAL_WEIGHT) * min(surprise, 1 / surprise)
    chances = tuple(
        (returns + weight * min(surprise, 1) * chance) / (count + weight)
        for returns, count, chance in zip(came_back, at_risk, usual, strict=True)
    )
    idle = [*accumulate(chances, lambda share, chance: share * (1 - chance), initial=1.0)]
    return Pauses(
        _at_each_expiry(idle, SHORT),
        _at_each_expiry(idle, LONG),
        never=idle[-1],
        fresh=_fresh(spells, like.fresh if like else 1, typical * (weight if like else 1)),
        # Its own spells are usually among those that it is `like`, and must not count twice.
        returns=max(sum(spell.returned for spell in spells), like.returns if like else 0),
        chances=chances,
    )


def _fresh(spells: Sequence[Spell], usual: float, usual_tokens: float) -> float:
    fresh, tokens = usual * usual_tokens, usual_tokens
    for age, spell in enumerate(spells[: 3 * _HALF_LIFE]):
        fresh, tokens = fresh + spell.fresh * _FADING**age, tokens + spell.tokens * _FADING**age
    return fresh / tokens


def _counts(spells: Sequence[Spell], typical: float) -> tuple[list[float], list[float]]:
    """For each interval, the spells that ended in it and those that reached it, weighted by size and by how new."""
    count = len(_EDGES) - 1
    came_back, at_risk, weights = [0.0] * count, [0.0] * count, [1.0] * count
    first = 0  # The intervals before this one have seen enough.
    for seconds, returned, tokens, _ in spells:
        last, size = bisect_right(_EDGES, seconds) - 1, tokens / typical
        for index in range(first, min(last + 1, count)):
            seen = 1.0
            if index == last and returned:
                came_back[index] += weights[index] * size
            elif index == last:
                seen = (seconds - _EDGES[index]) / (_EDGES[index + 1] - _EDGES[index])
            at_risk[index] += weights[index] * size * seen
            weights[index] *= _FADING**seen
        while first < count and weights[first] < _FORGOTTEN:
            first += 1
    return came_back, at_risk


def _since_habits_changed(spells: Sequence[Spell]) -> Sequence[Spell]:
    """Drops the spells from before a plain change in how many return within the hour."""
    settled = [(at, s.returned and s.seconds < LONG) for at, s in enumerate(spells) if s.returned or s.seconds >= LONG]
    del settled[3 * _HALF_LIFE :]
    total, returns = len(settled), sum(returned for _, returned in settled)
    best, cut, newer = _fit(returns, total) + _SURPRISE, len(spells), 0
    for count, ((_, returned), (at, _)) in enumerate(pairwise(settled), 1):
        newer += returned
        if (fit := _fit(newer, count) + _fit(returns - newer, total - count)) > best:
            best, cut = fit, at
    return spells[:cut]


def _fit(returns: int, total: int) -> float:
    """The log-likelihood of so many returns, at the rate that suits them best."""
    return sum(part * log(part / total) for part in (returns, total - returns) if part)


def _at_each_expiry(idle: list[float], lifetime: int) -> tuple[float, ...]:
    shares = []
    for seconds in range(lifetime, _EDGES[-1], lifetime - LEAD_SECONDS)[: MOST_REFRESHES + 1]:
        index = bisect_right(_EDGES, seconds) - 1
        part = (seconds - _EDGES[index]) / (_EDGES[index + 1] - _EDGES[index])
        shares.append(idle[index] + part * (idle[index + 1] - idle[index]))
    return tuple(shares)


UNKNOWN = _estimate((), None)
