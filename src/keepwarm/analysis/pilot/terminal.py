"""Comparisons and tables, for a terminal of 80 columns and as JSON."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Column
from rich.text import Text

from keepwarm.analysis.figures import Unit, figure, span
from keepwarm.analysis.pilot.compare import Comparison
from keepwarm.analysis.pilot.tables import Table
from keepwarm.analysis.terminal import grid, numbers
from keepwarm.text import printable, shorten

_STYLES = {"better": "green", "worse": "red", "too little data": "yellow", "not comparable": "yellow"}
_LONGEST_HEADING = 10
# For each table, the columns that become the title of a group of rows, and then those that are shown.
_LAYOUTS = {
    "arms": ((), ("arm", "model", "requests", "read_share", "error_rate", "cost_usd")),
    "changes": (
        ("change", "model"),
        ("arm", "side", "calls", "errors", "retries", "requests", "read_share", "first_output_ms", "task_ms"),
    ),
    "tools": (("model",), ("tool", "version", "arm", "calls", "errors", "error_rate", "retries")),
}
_SHORT_HEADINGS = {"read_share": "cached", "first_output_ms": "first output", "task_ms": "task time"}


def show_comparison(comparison: Comparison, console: Console) -> None:
    first, second = comparison.first, comparison.second
    console.print(Text(printable(comparison.summary), "bold"))
    for note in comparison.notes:
        console.print(Text(printable(note), "yellow"))
    console.print()
    names = [first.name, second.name]
    if max(map(len, names)) > _LONGEST_HEADING:
        console.print(Text(f"A is {printable(first.name)}\nB is {printable(second.name)}\n"))
        names = ["A", "B"]
    headings = (Text(printable(each)) for each in (*names, "difference (95%)"))
    shown = grid("", *numbers(*headings, no_wrap=True), Column("", no_wrap=True), tight=True)
    shown.add_row("conversations", figure(first.conversations), figure(second.conversations))
    shown.add_row("requests", figure(first.requests), figure(second.requests))
    for measure, unit, one, other, gap, verdict in comparison.lines:
        if one.value is None and other.value is None:
            continue
        difference = span(gap.low, gap.high, unit, signed=True) or figure(gap.value, unit, signed=True)
        values = figure(one.value, unit), figure(other.value, unit), difference
        shown.add_row(measure, *values, Text(verdict, _STYLES.get(verdict, "")))
    console.print(shown)


def show_table(table: Table, console: Console, prefix: str = "") -> None:
    """The JSON has the columns for which a terminal has no room."""
    title_keys, keys = _LAYOUTS[table.key]
    columns = {column.key: column for column in table.columns}
    groups: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
    for record in table.records():
        groups[", ".join(record[key] for key in title_keys)].append(record)
    if groups:
        console.print()
        console.print(Text(printable(prefix + table.title), "bold"))
    for title, records in groups.items():
        shown = grid(tight=True)
        for key, heading, unit in (columns[key] for key in keys):
            shown.add_column(_SHORT_HEADINGS.get(key, heading), justify="right" if unit else "left", overflow="fold")
        for record in records:
            shown.add_row(*(_cell(record[key], columns[key].unit) for key in keys))
        if title:
            console.print()
            console.print(Text(printable(title), "italic"))
        console.print(shown)


def _cell(value: Any, unit: Unit | None) -> Text:
    if unit is None:
        return Text(shorten(printable(str(value)), 100))
    is_percentiles = isinstance(value, Sequence)
    return Text(figure(value[0] if is_percentiles else value, unit))


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    estimates = ("first", "second", "difference")
    return {
        "summary": comparison.summary,
        "first": comparison.first._asdict(),
        "second": comparison.second._asdict(),
        "measures": [
            line._asdict() | {name: getattr(line, name)._asdict() for name in estimates} for line in comparison.lines
        ],
        "notes": comparison.notes,
    }
