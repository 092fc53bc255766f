import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from keepwarm.cli import options
from keepwarm.cli.progress import progress
from keepwarm.errors import KeepwarmError, StoreError

if TYPE_CHECKING:
    from keepwarm.analysis.spend.usage import Usage

_BUILT_IN = ("day", "model", "arm", "cause")
_NEVER_TOTALLED = ("user", "user_id", "conversation")


@click.command("usage")
@click.option("--by", multiple=True, metavar="LABEL|model|day", help="Group by this; also arm or cause. Repeatable.")
@options.since
@click.option("--until", metavar="T", help="Up to, and not including, this moment.")
@options.label
@options.state
@options.config
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV that is safe to open in a spreadsheet.")
def command(
    by: tuple[str, ...],
    since: str | None,
    until: str | None,
    only: tuple[str, ...],
    state: str | None,
    config: str | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Say who spent what, what keepwarm saved, and what cache misses lost.

    The totals of each day outlive retention and `keepwarm forget`.

    \b
    Example:
      keepwarm usage --by team --by day --since 7d
      keepwarm usage --by team --since 2027-01-01 --until 2027-02-01 --csv
    """
    from keepwarm.analysis.spend.bookkeeper import Bookkeeper
    from keepwarm.analysis.spend.usage import read_moment, read_usage
    from keepwarm.settings import load_settings
    from keepwarm.store.queries import existing_ledger
    from keepwarm.store.spending import Selection

    if as_json and as_csv:
        raise click.UsageError("Choose either --json or --csv.")
    start, end = (None if text is None else read_moment(text, time.time()) for text in (since, until))
    if start is not None and end is not None and start >= end:
        raise KeepwarmError("--since must be before --until, which is not included. For one day, end at the next.")
    settings, selection = load_settings(config, state=state), Selection(options.wanted_labels(only))
    notes = []
    with progress("Opening the ledger") as say, existing_ledger(settings.state) as ledger:
        bookkeeper = Bookkeeper(ledger, settings.profiles)
        try:
            say(f"Adding up to {bookkeeper.backlog():,} new requests to the totals, which is needed only once")
            bookkeeper.catch_up()
        except StoreError as error:  # A role that may only read still gets what the gateway has counted.
            notes.append(f"{error}\nSo up to {bookkeeper.backlog():,} of the newest requests are left out.")
        say("Summing the totals")
        usage = read_usage(ledger.database, by, selection, start, end)
    if as_json:
        options.print_json(usage.records())
    elif as_csv:
        click.echo(usage.as_csv().encode(), nl=False)
    else:
        click.echo(_as_text(usage))
    notes += [*usage.gaps, *_why_ungrouped(usage)]
    # JSON and CSV have columns for what is unpriced or unknown.
    for note in notes if as_json or as_csv else notes + usage.caveats:
        click.echo(note, err=True)


def _why_ungrouped(usage: "Usage") -> Iterator[str]:
    """For each label in `--by` that no request has."""
    for place, name in enumerate(usage.by):
        if name in _BUILT_IN or not usage.groups or any(key[place] for key, _ in usage.groups):
            continue
        if name in _NEVER_TOTALLED:
            yield (
                f"keepwarm keeps no totals by {name}, because totals are kept for good and must not identify a person. "
                "Label requests with a group instead, as in `keepwarm-labels: team=pay`, and use `--by team`."
            )
        else:
            label = name.removeprefix("label:")
            yield f"None of these requests has the label {label}. Send the header `keepwarm-labels: {label}=VALUE`."


def _as_text(usage: "Usage") -> str:
    from keepwarm.analysis.figures import figure, money_format
    from keepwarm.store.totals import Sums
    from keepwarm.text import printable

    if not usage.groups:
        return "No requests match."
    total = Sums.of(sums for _, sums in usage.groups)
    usd, untouched = money_format(total.cost_usd), ["would have saved"] * bool(total.would_save_usd)
    lines = [([printable(value or "(none)") for value in key], sums) for key, sums in usage.groups]
    lines += [(["total", *[""] * (len(usage.by) - 1)], total)] * (len(lines) > 1)
    rows = [[*usage.by, "requests", "spent", "saved", *untouched, "lost", "read from cache"]]
    for names, sums in lines:
        saved = "unknown" if sums.known_saved_usd is None else usd(sums.saved_usd)
        amounts = [usd(sums.known_cost_usd), saved, *[usd(sums.would_save_usd)] * len(untouched)]
        rows.append(
            [*names, figure(sums.requests), *amounts, usd(sums.known_lost_usd), figure(sums.read_share, "share")]
        )
    return _aligned(rows, names=len(usage.by))


def _aligned(rows: list[list[str]], names: int) -> str:
    """The first columns hold names, and the rest numbers. There can be too many rows for one of rich's tables."""
    from rich.cells import cell_len, set_cell_size

    columns = []
    for place, cells in enumerate(zip(*rows, strict=True)):
        width = max(map(cell_len, cells))
        columns.append([set_cell_size(cell, width) if place < names else cell.rjust(width) for cell in cells])
    return "\n".join(map("  ".join, zip(*columns, strict=True)))
