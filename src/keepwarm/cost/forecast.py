"""Will this prefix be sent again, and how soon? And so, what is a cache entry of it worth?

Values are per token, in units of an uncached token.
"""

from bisect import bisect_right
from typing import NamedTuple

from keepwarm.api.limits import LONG, SHORT
from keepwarm.api.profiles import Model
from keepwarm.cost.classes import New, PrefixClass, after_a_return
from keepwarm.cost.counts import Cohort, Counts
from keepwarm.cost.tuning import (
    AFTER_A_PAUSE,
    INTERVAL_ENDS,
    LIKELY,
    MEMORY_SENDINGS,
    MOST_RETURNS,
    PATIENCE,
    PRIOR_PAUSES,
    PRIOR_SENDINGS,
    UNLIKELY,
)

REFRESH_LEAD_SECONDS = 30  # how long before expiry a refresh is due
MOST_REFRESHES = 48  # in one idle spell


class Rates(NamedTuple):
    """What the cache costs, against an uncached token."""

    read: float = 0.1
    write_short: float = 1.25
    write_long: float = 2
    refreshes: int = 0  # how many keep-alive would allow in one idle spell

    @classmethod
    def of(cls, model: Model) -> "Rates":
        prices = model.prices
        if prices is None or not prices.input:
            return cls()
        unit = prices.input
        return cls(prices.cache_read / unit, prices.cache_write_5m / unit, prices.cache_write_1h / unit)

    def write(self, lifetime: int) -> float:
        return self.write_long if lifetime > SHORT else self.write_short

    def miss(self, lifetime: int) -> float:
        """What it costs to write a token again instead of reading it."""
        return self.write(lifetime) - self.read


class Chances(NamedTuple):
    hazards: tuple[float, ...]  # of a return in each interval, given none before

    def still_away(self, seconds: float) -> float:
        """The chance that it has not come again after so long."""
        away, start = 1.0, 0
        for end, hazard in zip(INTERVAL_ENDS, self.hazards, strict=False):
            if seconds <= end:
                return float(away * (1 - hazard) ** ((seconds - start) / (end - start)))
            away, start = away * (1 - hazard), end
        return away


class Watch(NamedTuple):
    """Keeping an entry until some time."""

    chance: float  # that it is read by then
    cost: float  # of the refreshes, as expected
    refreshes: int = 0


def best_watch(chances: Chances, lifetime: int, expiry: float, gain: float, refresh: float, most: int) -> Watch:
    """With the number of refreshes that pays best, if a read gains so much. `expiry` counts from the sending."""
    away = chances.still_away(expiry)
    best = Watch(1 - away, 0)
    cost = 0.0
    for count in range(1, most + 1):
        cost += away * refresh
        away = chances.still_away(expiry + count * (lifetime - REFRESH_LEAD_SECONDS))
        if (1 - away) * gain - cost > best.chance * gain - best.cost:
            best = Watch(1 - away, cost, count)
    return best


class Worth(NamedTuple):
    """What an entry of each lifetime is expected to save on later requests."""

    short: float = 0
    long: float = 0

    def _net(self, rates: Rates) -> tuple[float, float]:
        """What each gains on cold text, after paying for its write."""
        return self.short - rates.write_short + 1, self.long - rates.write_long + 1

    def best_net(self, rates: Rates) -> float:
        return max(0, *self._net(rates))

    def best_lifetime(self, rates: Rates) -> int:
        """For cold text. It is 0 where no write pays."""
        short, long = self._net(rates)
        if max(short, long) <= 0:
            return 0
        return LONG if long > short else SHORT


class Forecast:
    """For one application. Its account's counts are the prior for its own."""

    def __init__(self, account: Counts | None = None, own: Counts | None = None, now: float = 0) -> None:
        self._account, self._own, self._now = account or Counts(), own or Counts(), now
        self._evidence: dict[tuple[bool, PrefixClass, int], _Evidence] = {}
        self._returns: dict[tuple[PrefixClass, int], float] = {}
        self._worth: dict[tuple[PrefixClass, int, Rates], Worth] = {}

    def chances(self, kind: PrefixClass, tokens: float = 0, horizon: float = LONG) -> Chances:
        """Small stretches say little about a large one, so the prior weighs more the more `tokens` are at stake."""
        is_unlikely = isinstance(kind, New) and kind.belief == "unlikely"
        usual = (UNLIKELY if is_unlikely else LIKELY, *AFTER_A_PAUSE)[: bisect_right(INTERVAL_ENDS, horizon)]
        of_account = [self._update(self._account, kind, index, prior, tokens) for index, prior in enumerate(usual)]
        soon = self._update(self._own, kind, 0, of_account[0], tokens)
        # An application that pauses less often than the rest of its account is that much less like it after a pause.
        likeness = min(1, (1 - soon) / max(1 - of_account[0], 1e-9))
        priors = [base + likeness * (theirs - base) for base, theirs in zip(usual, of_account, strict=True)]
        later = [self._update(self._own, kind, index, priors[index], tokens) for index in range(1, len(priors))]
        return Chances((soon, *later))

    def _update(self, counts: Counts, kind: PrefixClass, interval: int, prior: float, tokens: float) -> float:
        if not (cohorts := counts.cohorts.get(kind)):
            return prior
        key = counts is self._own, kind, interval
        if (evidence := self._evidence.get(key)) is None:
            evidence = self._evidence[key] = _weigh(cohorts, interval, self._now)
        weight = max(tokens, evidence.usual_tokens) * (PRIOR_PAUSES if interval else PRIOR_SENDINGS)
        return (evidence.returned + weight * prior) / (evidence.at_risk + weight)

    @property
    def price_of_any_marker(self) -> float:
        """With any marker the server also writes the results of its own tools, whether or not it reads them again."""
        return max(0, -self._own.later_passes_gain)

    def returns_to_come(self, kind: PrefixClass, lifetime: int) -> float:
        """How many more times it is expected to be sent while an entry of it stays warm."""
        if (returns := self._returns.get((kind, lifetime))) is None:
            chance, successor = 1 - self.chances(kind).still_away(lifetime), after_a_return(kind)
            if successor == kind:
                returns = chance / max(1 - chance, 1 / MOST_RETURNS)
            else:
                returns = chance * (1 + self.returns_to_come(successor, lifetime))
            self._returns[kind, lifetime] = returns
        return returns

    def worth(self, kind: PrefixClass, rates: Rates, tokens: float = 0) -> Worth:
        size = int(tokens).bit_length()  # Stretches of about one size share the answer.
        if (worth := self._worth.get((kind, size, rates))) is None:
            chances = self.chances(kind, 2**size * 0.75, INTERVAL_ENDS[-1] if rates.refreshes else LONG)
            successor = after_a_return(kind)
            is_steady = successor == kind and not size
            worth = _steady_worth(chances, rates) if is_steady else _worth(chances, self.worth(successor, rates), rates)
            self._worth[kind, size, rates] = worth
        return worth


def _watch(chances: Chances, lifetime: int, gain: float, rates: Rates) -> Watch:
    return best_watch(chances, lifetime, lifetime, gain, rates.read, rates.refreshes)


def _worth(chances: Chances, next_time: Worth, rates: Rates) -> Worth:
    """A return that finds the entry pays for a read and keeps it. One that does not makes its own best choice."""
    values = []
    for lifetime, kept in zip((SHORT, LONG), next_time, strict=True):
        gain = 1 - rates.read + kept - next_time.best_net(rates)
        watch = _watch(chances, lifetime, gain, rates)
        values.append(watch.chance * gain - watch.cost)
    return Worth(*values)


def _steady_worth(chances: Chances, rates: Rates) -> Worth:
    """The same for a class that returns as itself, where the equation has `next_time` on both sides."""
    gains = {lifetime: rates.miss(lifetime) for lifetime in (SHORT, LONG)}
    watches = [_watch(chances, lifetime, gain, rates) for lifetime, gain in gains.items()]
    if_always_written = [watch.chance * gain - watch.cost for watch, gain in zip(watches, gains.values(), strict=True)]
    saved_by_a_read = 1 - rates.read - Worth(*if_always_written).best_net(rates)
    return Worth(*(max(0, w.chance * saved_by_a_read - w.cost) / max(1 - w.chance, 1e-9) for w in watches))


class _Evidence(NamedTuple):
    returned: float  # tokens, within one interval
    at_risk: float  # those that had not returned before it
    usual_tokens: float  # of one sending


def _weigh(cohorts: list[Cohort], interval: int, now: float) -> _Evidence:
    start, end = (0, *INTERVAL_ENDS)[interval : interval + 2]
    usual_tokens = max(1, sum([c.sent for c in cohorts]) / max(1, sum([c.sendings for c in cohorts])))
    # The newest cohorts whose interval is over come first. The unfinished ones lean towards a return.
    finished = bisect_right(cohorts, now - end, key=lambda cohort: cohort.last)
    returned = at_risk = 0.0
    for cohort in (*reversed(cohorts[:finished]), *cohorts[finished:]):
        age = now - (cohort.first + cohort.last) / 2
        passed = min(max(age - start, 0) / (end - start), 1) ** PATIENCE
        away = max(0, cohort.sent - sum(cohort.returned))
        dropped = min(cohort.dropped, away)
        returned += cohort.returned[interval]
        at_risk += sum(cohort.returned[interval:]) + dropped + (away - dropped) * passed
        if at_risk >= MEMORY_SENDINGS * usual_tokens:
            break
    return _Evidence(returned, at_risk, usual_tokens)
