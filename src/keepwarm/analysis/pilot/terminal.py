"""Comparisons and tables, for a terminal and as JSON."""

from typing import Any

from rich.console import Console
from rich.table import Column
from rich.text import Text

from keepwarm.analysis.figures import figure, span
from keepwarm.analysis.pilot.compare import Comparison
from keepwarm.analysis.pilot.tables import Table
from keepwarm.analysis.terminal import grid, numbers
from keepwarm.text import printable, shorten

_STYLES = {"better": "green", "worse": "red", "too little data": "yellow"}


def show_comparison(comparison: Comparison, console: Console) -> None:
    first, second = comparison.first, comparison.second
    headings = (Text(printable(each)) for each in (first.name, second.name, "difference", "95% interval"))
    title = Text(printable(f"{second.name} against {first.name}"), "bold")
    shown = grid("", *numbers(*headings, overflow="fold"), "", title=title, title_justify="left")
    shown.add_row("conversations", figure(first.conversations), figure(second.conversations))
    shown.add_row("requests", figure(first.requests), figure(second.requests))
    for measure, unit, one, other, gap, verdict in comparison.lines:
        values = figure(one.value, unit), figure(other.value, unit), figure(gap.value, unit, signed=True)
        shown.add_row(
            measure, *values, span(gap.low, gap.high, unit, signed=True), Text(verdict, _STYLES.get(verdict, ""))
        )
    console.print(shown)
    for note in comparison.notes:
        console.print(Text(printable(note), "yellow"))


def show_table(table: Table, console: Console, prefix: str = "") -> None:
    columns = (Column(c.heading, justify="right" if c.unit else "left", overflow="fold") for c in table.columns)
    shown = grid(*columns, title=Text(printable(prefix + table.title), "bold"), title_justify="left")
    for cells in table.cells():
        shown.add_row(*(Text(shorten(printable(cell), 100)) for cell in cells))
    if table.rows:
        console.print("", shown)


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
