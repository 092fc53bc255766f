"""Spend, saving and loss over time, laid out as columns between two axes."""

import math
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from keepwarm.api.limits import DAY_SECONDS
from keepwarm.store.totals import Sums

HOUR_SECONDS = 3600
_MOST_COLUMNS = 92
_MOST_STEPS = 5  # of the vertical axis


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
    def of(cls, timed: Iterable[tuple[int, Sums]], seconds: int = DAY_SECONDS) -> "Chart | None":
        """From sums by their day or hour since 1970. Days go together if there are too many."""
        if not (periods := [each for each in timed if each[0] > 0]):
            return None
        first, last = min(period for period, _ in periods), max(period for period, _ in periods)
        step, parts = math.ceil((last - first + 1) / _MOST_COLUMNS), defaultdict[int, list[Sums]](list)
        for period, sums in periods:
            parts[period - (period - first) % step].append(sums)
        columns = [_column(period, step, seconds, Sums.of(parts[period])) for period in range(first, last + 1, step)]
        amounts = [each for *_, sums in columns for each in (sums.cost_usd, sums.saved_usd, sums.would_save_usd)]
        unit = "hour" if seconds == HOUR_SECONDS else "day" if step == 1 else f"{step} days"
        return cls(unit, columns, round_ticks(min(0, *amounts), max(amounts))) if max(amounts) > 0 else None

    def span(self, dollars: float) -> tuple[float, float]:
        """Where a bar for this amount begins, from the top, and how long it is, in percent."""
        return self.level(max(dollars, 0)), round(abs(dollars) * 100 / (self.ticks[-1] - self.ticks[0]), 2)

    def level(self, dollars: float) -> float:
        """In percent, from the top."""
        return round((self.ticks[-1] - dollars) * 100 / (self.ticks[-1] - self.ticks[0]), 2)

    def tick_label(self, dollars: float) -> str:
        step = self.ticks[1] - self.ticks[0]
        decimals = 0 if step >= 1 else max(2, -math.floor(round(math.log10(step), 6)))
        return f"{'-' * (dollars < 0)}${abs(dollars):,.{decimals}f}"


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
    return Column(name, f"{day} {begins:%H:%M}", name, f"{at(period + step):%Y-%m-%d %H:%M}", sums)
