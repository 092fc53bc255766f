"""The order of a page's tables. It is in the address, as `order=cost` or `order=-cost`, since no script runs."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from keepwarm.analysis.pilot.tables import Table

# Each row begins with its name and ends with its sums.
_FIGURES: dict[str, Callable[[Sequence[Any]], float]] = {
    "cost": lambda row: row[-1].cost_usd,
    "lost": lambda row: row[-1].lost_usd,
    "saved": lambda row: row[-1].saved_usd,
    "would_save": lambda row: row[-1].would_save_usd,
    "misses": lambda row: row[-1].misses,
    "lost_tokens": lambda row: row[-1].lost_tokens,
    "requests": lambda row: row[-1].requests,
    "read": lambda row: row[-1].read_share or 0,
}


class Sorting(NamedTuple):
    """Figures run from the largest and names from A, unless that is reversed."""

    key: str = ""
    is_reversed: bool = False

    @classmethod
    def read(cls, text: str) -> "Sorting":
        key = text.removeprefix("-")
        return cls(key, key != text) if key.isidentifier() else cls()

    @property
    def text(self) -> str:
        return "-" * self.is_reversed + self.key

    def after_a_click_on(self, key: str) -> "Sorting":
        return Sorting(key, key == self.key and not self.is_reversed)

    def of_sums(self, rows: Iterable[Sequence[Any]]) -> list[Sequence[Any]]:
        if self.key == "name":
            return sorted(rows, key=lambda row: row[0], reverse=self.is_reversed)
        return sorted(rows, key=_FIGURES[self.key], reverse=not self.is_reversed) if self.key in _FIGURES else [*rows]

    def of_records(self, records: Iterable[Any], **attributes: str) -> list[Any]:
        """For each key that applies, `attributes` has the path of what to sort by."""
        if self.key not in attributes:
            return [*records]
        value_of = attrgetter(attributes[self.key])
        found = sorted(records, key=value_of)
        are_names = all(isinstance(value_of(each), str) for each in found)
        return found if are_names != self.is_reversed else found[::-1]

    def of_table(self, table: Table) -> Table:
        """Empty cells count as the smallest."""
        place = next((place for place, column in enumerate(table.columns) if column.key == self.key), None)
        if place is None:
            return table
        descends = bool(table.columns[place].unit) != self.is_reversed
        rows = sorted(table.rows, key=lambda row: (row[place] is not None, row[place]), reverse=descends)
        return table._replace(rows=rows)
