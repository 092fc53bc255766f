"""Reports for a terminal. Everything from a log goes through `plain`, so it is neither markup nor control codes."""

from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from keepwarm.analysis.explain.report import Damage, Miss, PauseCosts, Report
from keepwarm.analysis.figures import dollars
from keepwarm.analysis.terminal import grid, numbers
from keepwarm.text import counted, printable, shorten

if TYPE_CHECKING:
    from keepwarm.analysis.explain.what_if import WhatIf

_MOST_NOTES = 10


def plain(text: str, style: str = "") -> Text:
    return Text(shorten(printable(text), 600), style)


def diff_lines(diff: str) -> list[Text]:
    return [plain(line, "red" if line.startswith("-") else "green") for line in diff.split("\n") if line]


def print_report(report: Report, top: int, advice: str = "", on_the_saving: str = "") -> None:
    console, usage = Console(highlight=False, soft_wrap=True), report.usage
    if advice:
        console.print(plain(f"First: {advice}", "bold cyan"))
        console.print("`keepwarm advise` has the rest.\n")
    sizes = f"{counted(report.requests, 'request')} in {counted(len(report.conversations), 'conversation')}"
    console.print(plain(f"{sizes}: {dollars(report.cost_usd)}", "bold"))
    share = f" ({usage.read / usage.prompt:.1%})" if usage.prompt else ""
    console.print(
        f"Of the input tokens, {usage.read:,}{share} were read from the cache, {usage.written:,} were written to it "
        f"and {usage.input:,} were not cached. The output was {counted(usage.output, 'token')}."
    )
    if report.emulated_requests:
        unbilled = counted(report.emulated_requests, "request")
        console.print(f"No usage was logged for {unbilled}, so those figures are emulated.")
    console.print()
    if report.misses:
        table = grid("cause", *numbers("misses", "tokens lost", "cost"))
        for total in report.causes:
            table.add_row(total.cause, f"{total.misses:,}", f"{total.lost_tokens:,}", dollars(total.cost_usd))
        console.print(table)
        console.print()
    elif any(warning.kind == "unread" for warning in report.warnings):
        console.print("No cache misses are known, but some requests could not be read.\n")
    else:
        console.print("No cache misses.\n")
    if report.labels:
        _print_labels(console, report)
    for miss in report.misses[:top]:
        _print_miss(console, miss)
    if len(report.misses) > top:
        console.print(f"That is {top:,} of the {len(report.misses):,} misses. --top N or --json shows more.\n")
    if report.pauses and (report.pauses.pauses or report.pauses.lost_usd):
        _print_pauses(console, report.pauses)
    _print_savings(console, report)
    if on_the_saving:
        console.print(on_the_saving)
    if (altered := report.altered_conversations) is not None:
        console.print(
            f"keepwarm has altered {counted(altered, 'conversation')} of the last day. "
            "Any thinking in an altered conversation stays valid only through keepwarm."
        )
    notes = [f"Warning: {warning.detail.rstrip('.')}. {warning.fix}" for warning in report.warnings]
    damage = [*map(_skipped_lines, report.damaged)]
    skipped = [f"Skipped {path}: it holds no API calls in a known format." for path in report.skipped_files]
    for group in (notes, damage, skipped):
        for note in group[:_MOST_NOTES]:
            console.print(plain(note, "yellow"))
        if len(group) > _MOST_NOTES:
            console.print(f"... and {len(group) - _MOST_NOTES:,} more like these. --json lists them all.")


def _skipped_lines(damage: Damage) -> str:
    lines = counted(damage.count, "line" if damage.reason else "damaged line")
    return (
        f"Skipped {lines} in {damage.path}, first at line {damage.first_line}{damage.reason and ': '}{damage.reason}."
    )


def _print_labels(console: Console, report: Report) -> None:
    table = grid("label", *numbers("requests", "cost", "lost"))
    for total in report.labels[:_MOST_NOTES]:
        table.add_row(plain(total.label), f"{total.requests:,}", dollars(total.cost_usd), dollars(total.lost_usd))
    console.print(table)
    if len(report.labels) > _MOST_NOTES:
        console.print(f"... and {len(report.labels) - _MOST_NOTES:,} more. --json lists them all.")
    console.print()


def _print_miss(console: Console, miss: Miss) -> None:
    title = f"{dollars(miss.cost_usd)}  {miss.cause}{' (inferred)' * miss.inferred}"
    where = f"  {miss.lost_tokens:,} tokens, request {miss.request} of {miss.conversation}"
    labels = "".join(f" {name}={value}" for name, value in miss.labels.items())
    console.print(plain(title, "bold") + plain(where) + plain(labels, "dim"))
    for line in (plain(miss.detail), *diff_lines(miss.diff), plain(f"Fix: {miss.fix}", "cyan")):
        console.print(Text("  ") + line)
    console.print()


def _print_pauses(console: Console, costs: PauseCosts) -> None:
    pauses = f"{counted(costs.pauses, 'pause')} of 5 minutes or more ({costs.over_an_hour:,} over an hour)"
    console.print(f"{pauses} cost {dollars(costs.lost_usd)} in expired entries and refreshes.")
    how = f"up to {costs.refreshes} a pause" if costs.refreshes else "no refresh would have paid"
    table = grid("the whole bill, estimated in hindsight", *numbers("cost"))
    table.add_row("as it was", dollars(costs.actual_usd))
    table.add_row("with 5-minute entries", dollars(costs.five_minutes_usd))
    table.add_row("with 1-hour entries", dollars(costs.one_hour_usd))
    table.add_row(f"with keep-alive ({how})", dollars(costs.keep_alive_usd))
    console.print(table)
    console.print()


def _print_savings(console: Console, report: Report) -> None:
    for mood, saving in (("", report.saved_usd), ("would have ", report.would_save_usd)):
        if saving is not None:
            console.print(f"keepwarm {mood}{'saved' if saving >= 0 else 'added'} an estimated {dollars(abs(saving))}.")


def print_what_if(what_if: "WhatIf") -> None:
    console = Console(highlight=False, soft_wrap=True)
    sizes = f"{what_if.tokens:,} tokens of context, {what_if.tool_tokens:,} of them tools, {what_if.ttl} lifetime"
    console.print(plain(f"{what_if.model}: {sizes}", "bold"), end="\n\n")
    table = grid("event", *numbers("without", "over a hit", "with keepwarm"))
    for event in what_if.events:
        table.add_row(event.event, *map(dollars, (event.without_usd, event.extra_usd, event.with_keepwarm_usd)))
    console.print(table)
    console.print("\nEach price is the input of the one request that follows the event.")
    for event in what_if.events:
        if event.note:
            console.print(plain(f"{event.event}: {event.note}."))
