import time
from typing import TYPE_CHECKING

import click

from keepwarm.cli import options
from keepwarm.errors import KeepwarmError, StoreError

if TYPE_CHECKING:
    from keepwarm.analysis.spend.usage import Usage

_LONG_BACKLOG = 100_000  # requests


@click.command("usage")
@click.option("--by", multiple=True, metavar="LABEL|model|day", help="Group by this; also arm or cause. Repeatable.")
@click.option("--since", metavar="T", help="From a date, an ISO 8601 time (UTC by default), or an age such as 7d.")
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
    with existing_ledger(settings.state) as ledger:
        bookkeeper = Bookkeeper(ledger, settings.profiles)
        if (backlog := bookkeeper.backlog()) > _LONG_BACKLOG:
            click.echo(f"Adding up to {backlog:,} requests to the totals. This is needed only once.", err=True)
        try:
            bookkeeper.catch_up()
        except StoreError as error:  # A role that may only read still gets what the gateway has counted.
            click.echo(f"{error}\nSo up to {bookkeeper.backlog():,} of the newest requests are left out.", err=True)
        usage = read_usage(ledger.database, by, selection, start, end)
    if as_json:
        options.print_json(usage.records())
    elif as_csv:
        click.echo(usage.as_csv().encode(), nl=False)
    else:
        _show(usage)
    # JSON and CSV have columns for what is unpriced or unknown.
    for note in usage.gaps if as_json or as_csv else usage.gaps + usage.caveats:
        click.echo(note, err=True)


def _show(usage: "Usage") -> None:
    from rich.console import Console
    from rich.table import Column
    from rich.text import Text

    from keepwarm.analysis.figures import figure, money_format
    from keepwarm.analysis.terminal import grid, numbers
    from keepwarm.store.totals import Sums
    from keepwarm.text import printable

    if not usage.groups:
        click.echo("No requests match.")
        return
    total = Sums.of(sums for _, sums in usage.groups)
    usd, untouched = money_format(total.cost_usd), ["would have saved"] * bool(total.would_save_usd)
    headings = numbers("requests", "spent", "saved", *untouched, "lost", "read from cache", no_wrap=True)
    table = grid(*(Column(name, overflow="fold") for name in usage.by), *headings)
    lines = [([value or "(none)" for value in key], sums) for key, sums in usage.groups]
    lines += [(["total", *[""] * (len(usage.by) - 1)], total)] * (len(lines) > 1)
    for names, sums in lines:
        saved = "unknown" if sums.known_saved_usd is None else usd(sums.saved_usd)
        amounts = [usd(sums.known_cost_usd), saved, *[usd(sums.would_save_usd)] * len(untouched)]
        cells = *names, figure(sums.requests), *amounts, usd(sums.known_lost_usd), figure(sums.read_share, "share")
        table.add_row(*(Text(printable(cell)) for cell in cells))
    console = Console(highlight=False)
    (console if console.is_terminal else Console(highlight=False, width=300)).print(table)
