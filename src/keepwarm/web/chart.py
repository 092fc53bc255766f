"""Spend, saving and loss over time, laid out as columns."""

import math
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from keepwarm.api.limits import DAY_SECONDS
from keepwarm.store.totals import Sums

HOUR_SECONDS = 3600
_MOST_COLUMNS = 92


class Column(NamedTuple):
    name: str
    first_day: str
    last_day: str
    sums: Sums


class Chart(NamedTuple):
    unit: str
    columns: list[Column]
    top: float  # dollars, as is the next
    bottom: float  # below zero where keepwarm cost more than it saved

    @classmethod
    def of(cls, timed: Iterable[tuple[int, Sums]], seconds: int = DAY_SECONDS) -> "Chart | None":
        """From sums by their day or hour since 1970. Days go together if there are too many."""
        if not (periods := [each for each in timed if each[0] > 0]):
            return None
        first, last = min(period for period, _ in periods), max(period for period, _ in periods)
        step, parts = math.ceil((last - first + 1) / _MOST_COLUMNS), defaultdict[int, list[Sums]](list)
        for period, sums in periods:
            parts[period - (period - first) % step].append(sums)
        columns = []
        for period in range(first, last + 1, step):
            begins, ends = (datetime.fromtimestamp(each * seconds, UTC) for each in (period, period + step - 1))
            name = f"{begins:%Y-%m-%d}" if seconds == DAY_SECONDS else f"{begins:%Y-%m-%d %H:%M}"
            columns.append(Column(name, f"{begins:%Y-%m-%d}", f"{ends:%Y-%m-%d}", Sums.of(parts[period])))
        savings = [(each.sums.saved_usd, each.sums.would_save_usd) for each in columns]
        top = max([*(each.sums.cost_usd for each in columns), *(amount for pair in savings for amount in pair)])
        unit = "hour" if seconds == HOUR_SECONDS else "day" if step == 1 else f"{step} days"
        return cls(unit, columns, top, min([0.0, *(amount for pair in savings for amount in pair)])) if top else None

    def span(self, dollars: float) -> tuple[float, float]:
        """Where a bar for this amount begins, from the top, and how long it is, in percent."""
        scale = 100 / (self.top - self.bottom)
        return round((self.top - max(dollars, 0)) * scale, 2), round(abs(dollars) * scale, 2)
