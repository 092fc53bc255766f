"""Comparisons and tables, for a terminal and as JSON."""

from typing import Any

from rich import table as rich_table
from rich.console import Console
from rich.text import Text

from keepwarm.analysis.figures import figure, span
from keepwarm.analysis.pilot.compare import Comparison
from keepwarm.analysis.pilot.tables import Table
from keepwarm.text import printable, shorten

_STYLES = {"better": "green", "worse": "red", "too little data": "yellow"}


def _grid(title: str) -> rich_table.Table:
    return rich_table.Table(title=Text(printable(title), "bold"), title_justify="left", box=None, pad_edge=False)


def show_comparison(comparison: Comparison, console: Console) -> None:
    first, second = comparison.first, comparison.second
    grid = _grid(f"{second.name} against {first.name}")
    grid.add_column("")
    for heading in (first.name, second.name, "difference", "95% interval"):
        grid.add_column(Text(printable(heading)), justify="right", overflow="fold")
    grid.add_column("")
    grid.add_row("conversations", figure(first.conversations), figure(second.conversations))
    grid.add_row("requests", figure(first.requests), figure(second.requests))
    for measure, unit, one, other, gap, verdict in comparison.lines:
        values = figure(one.value, unit), figure(other.value, unit), figure(gap.value, unit, signed=True)
        grid.add_row(
            measure, *values, span(gap.low, gap.high, unit, signed=True), Text(verdict, _STYLES.get(verdict, ""))
        )
    console.print(grid)
    for note in comparison.notes:
        console.print(Text(printable(note), "yellow"))


def show_table(table: Table, console: Console, prefix: str = "") -> None:
    grid = _grid(prefix + table.title)
    for column in table.columns:
        grid.add_column(column.heading, justify="right" if column.unit else "left", overflow="fold")
    for cells in table.cells():
        grid.add_row(*(Text(shorten(printable(cell), 100)) for cell in cells))
    if table.rows:
        console.print("", grid)


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    estimates = ("first", "second", "difference")
    return {
        "first": comparison.first._asdict(),
        "second": comparison.second._asdict(),
        "measures": [
            line._asdict() | {name: getattr(line, name)._asdict() for name in estimates} for line in comparison.lines
        ],
        "notes": comparison.notes,
    }
