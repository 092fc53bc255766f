"""The pilot measures as rows, for the terminal, JSON and the pages alike."""

from typing import Any, NamedTuple

from keepwarm.analysis.figures import Money, Unit, figure
from keepwarm.analysis.pilot.measures import PERCENTILES, Calls, Measures, Tally, ToolVersion

MAX_CHANGES = 25
MAX_TOOLS = 50


class Column(NamedTuple):
    key: str
    heading: str
    unit: Unit | None = None  # None for text


class Table(NamedTuple):
    key: str
    title: str
    columns: list[Column]
    rows: list[tuple[Any, ...]]

    def records(self) -> list[dict[str, Any]]:
        return [{column.key: value for column, value in zip(self.columns, row, strict=True)} for row in self.rows]

    def cells(self, usd: Money | None = None) -> list[list[str]]:
        return [
            [_cell(value, column.unit, usd) for column, value in zip(self.columns, r, strict=True)] for r in self.rows
        ]


def _cell(value: Any, unit: Unit | None, usd: Money | None) -> str:
    if unit is None:
        return str(value)
    return " / ".join(figure(each, unit) for each in value) if isinstance(value, list) else figure(value, unit, usd=usd)


_GROUP = [Column("arm", "arm"), Column("model", "model")]
_TALLY = [
    Column("requests", "requests", "count"),
    Column("read_share", "read from cache", "share"),
    Column("first_output_ms", "first output p50 / p95 / p99", "ms"),
    Column("task_ms", "task time p50 / p95 / p99", "ms"),
]
_CALLS = [
    Column("calls", "calls", "count"),
    Column("errors", "errors", "count"),
    Column("error_rate", "error rate", "share"),
    Column("retries", "retries", "count"),
]


def _tally(tally: Tally) -> tuple[Any, ...]:
    both = (tally.first_output, tally.task)
    return (
        tally.requests,
        tally.read_share,
        *([t.percentile(p) for p in PERCENTILES] if t.counts else None for t in both),
    )


def _calls(seen: Calls) -> tuple[Any, ...]:
    return seen.calls, seen.errors, seen.error_rate, seen.retries


def by_arm(measures: Measures) -> Table:
    rows = [
        (*group, *_tally(tally), tally.tools.error_rate, None if tally.unpriced else tally.cost_usd)
        for group, tally in measures.groups().items()
    ]
    columns = [*_GROUP, *_TALLY, Column("error_rate", "tool errors", "share"), Column("cost_usd", "cost", "usd")]
    return Table("arms", "By arm and model", columns, rows)


def by_tool(measures: Measures) -> Table:
    worst = sorted(measures.calls.items(), key=lambda item: (-item[1].errors, -item[1].calls, item[0][1].name))
    rows = [(version.name, version.label, *group, *_calls(seen)) for (group, version), seen in worst[:MAX_TOOLS]]
    columns = [Column("tool", "tool"), Column("version", "version"), *_GROUP, *_CALLS]
    return Table("tools", "Calls, by the version that was loaded", columns, rows)


def _name(old: ToolVersion | None, new: ToolVersion | None) -> str:
    if old and new:
        return f"{old.name} v{old.label} to v{new.label}"
    return next(f"{tool.name} v{tool.label} {verb}" for tool, verb in ((old, "removed"), (new, "added")) if tool)


def by_change(measures: Measures) -> Table:
    """For a redefinition, the calls are that tool's. For a tool that came or went, they are those of all tools."""
    rows = []
    for old, new, before, after in measures.changes(MAX_CHANGES):
        sides = ("before", old, measures.groups(before)), ("after", new, measures.groups(after))
        for group in sorted(sides[0][2] | sides[1][2]):
            for side, tool, tallies in sides:
                tally = tallies.get(group, Tally())
                calls = measures.calls.get((group, tool), Calls()) if old and new and tool else tally.tools
                rows.append((_name(old, new), *group, side, *_calls(calls), *_tally(tally)))
    columns = [Column("change", "change"), *_GROUP, Column("side", ""), *_CALLS, *_TALLY]
    return Table("changes", "Before and after each tool change", columns, rows)


def tables(measures: Measures) -> list[Table]:
    return [by_arm(measures), by_change(measures), by_tool(measures)]
