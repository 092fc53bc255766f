"""Spend, saving and loss over time, laid out as columns between two axes."""

import math
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from keepwarm.api.limits import DAY_SECONDS
from keepwarm.store.totals import Sums

MINUTE_SECONDS, HOUR_SECONDS = 60, 3600
_UNITS = {MINUTE_SECONDS: "minute", HOUR_SECONDS: "hour", DAY_SECONDS: "day"}
_MOST_COLUMNS = 92
_MOST_STEPS = 5  # of the vertical axis
_TRIFLE = 0.02  # of the highest bar. One that dips less than this below zero gets no room of its own.


class Column(NamedTuple):
    name: str
    label: str  # for the axis
    first: str  # These two are the filters `from` and `to` that select it.
    last: str
    sums: Sums


class Chart(NamedTuple):
    unit: str
    columns: list[Column]
    ticks: list[float]  # dollars, from the lowest, which is below zero where keepwarm cost more than it saved

    @classmethod
    def of(
        cls, timed: Iterable[tuple[int, Sums]], seconds: int = DAY_SECONDS, moments: Iterable[float] = ()
    ) -> "Chart | None":
        """From sums by their day, hour or minute since 1970. These go together if there are too many.

        The axis also takes in the `moments`, so that a quiet start or end of the period can be seen.
        """
        if not (periods := [each for each in timed if each[0] > 0]):
            return None
        first, last = extent(periods, seconds, moments)
        step = math.ceil((last - first + 1) / _MOST_COLUMNS)
        parts = defaultdict[int, list[Sums]](list)
        for period, sums in periods:
            parts[period - (period - first) % step].append(sums)
        columns = [_column(period, step, seconds, Sums.of(parts[period])) for period in range(first, last + 1, step)]
        amounts = [each for *_, sums in columns for each in (sums.cost_usd, sums.saved_usd, sums.would_save_usd)]
        unit = _UNITS[seconds] if step == 1 else f"{step} {_UNITS[seconds]}s"
        if (highest := max(amounts)) <= 0:
            return None
        lowest = min(amounts) if min(amounts) < -_TRIFLE * highest else 0
        return cls(unit, columns, round_ticks(lowest, highest))

    def span(self, dollars: float) -> tuple[float, float]:
        """Where a bar for this amount begins, from the top, and how long it is, in percent."""
        return self.level(max(dollars, 0)), round(abs(dollars) * 100 / (self.ticks[-1] - self.ticks[0]), 2)

    def level(self, dollars: float) -> float:
        """In percent, from the top."""
        return round((self.ticks[-1] - dollars) * 100 / (self.ticks[-1] - self.ticks[0]), 2)

    @property
    def axis(self) -> list[tuple[float, str, bool]]:
        """The level and the label of each tick, and whether it is zero."""
        return [(self.level(tick), self.tick_label(tick), not tick) for tick in self.ticks]

    def tick_label(self, dollars: float) -> str:
        step = self.ticks[1] - self.ticks[0]
        decimals = 0 if step >= 1 else max(2, -math.floor(round(math.log10(step), 6)))
        return f"{'-' * (dollars < 0)}${abs(dollars):,.{decimals}f}"


def extent(timed: Iterable[tuple[int, Sums]], seconds: int, moments: Iterable[float]) -> tuple[int, int]:
    """The first and the last period that an axis needs."""
    periods = [*(period for period, _ in timed), *(int(moment // seconds) for moment in moments)]
    return min(periods), max(periods)


def round_ticks(low: float, high: float) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten, that take in both ends."""
    least = (high - low) / _MOST_STEPS
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    return [count * step for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _column(period: int, step: int, seconds: int, sums: Sums) -> Column:
    def at(number: int) -> datetime:
        return datetime.fromtimestamp(number * seconds, UTC)

    begins = at(period)
    day = f"{begins:%b} {begins.day}"
    if seconds == DAY_SECONDS:
        return Column(f"{begins:%Y-%m-%d}", day, f"{begins:%Y-%m-%d}", f"{at(period + step - 1):%Y-%m-%d}", sums)
    name = f"{begins:%Y-%m-%d %H:%M}"
    label = f"{day} {begins:%H:%M}" if seconds == HOUR_SECONDS else f"{begins:%H:%M}"
    return Column(name, label, name, f"{at(period + step):%Y-%m-%d %H:%M}", sums)
