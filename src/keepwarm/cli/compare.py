import time
from functools import partial
from itertools import product

import click

from keepwarm.cli import options
from keepwarm.cli.progress import progress
from keepwarm.errors import KeepwarmError

_ARM = click.Choice(["keepwarm", "holdout", "observe"])


@click.command("compare")
@click.argument("ledgers", nargs=-1, metavar="[LEDGER [LEDGER]]")
@click.option("--arms", type=(_ARM, _ARM), metavar="ARM ARM", help="Two of keepwarm, holdout and observe.")
@click.option("--model", help="Only this model's requests.")
@click.option("--days", type=click.FloatRange(0, min_open=True), metavar="N", help="Only the last N days.")
@options.label
@click.option("--sides", nargs=2, metavar="NAME=VALUE NAME=VALUE", help="Two labels to compare, in place of two arms.")
@click.option("--details", is_flag=True, help="Also show each tool, and the time before and after each tool change.")
@options.state
@options.config
@options.as_json
def command(
    ledgers: tuple[str, ...],
    arms: tuple[str, str] | None,
    model: str | None,
    days: float | None,
    only: tuple[str, ...],
    sides: tuple[str, str] | None,
    details: bool,
    state: str | None,
    config: str | None,
    as_json: bool,
) -> None:
    """Set keepwarm beside the holdout, or one ledger beside another: cost, cache, speed and tool errors.

    \b
    Example:
      keepwarm serve --holdout 20
      keepwarm compare
      keepwarm compare before.db after.db
      keepwarm compare --label team=pay --sides release=41 release=42
    """
    from rich.console import Console

    from keepwarm.analysis.pilot import terminal
    from keepwarm.analysis.pilot.compare import compare
    from keepwarm.analysis.pilot.reading import Pilot, has_labels
    from keepwarm.analysis.pilot.steps import Finished
    from keepwarm.analysis.pilot.tables import by_arm, tables
    from keepwarm.api.limits import DAY_SECONDS
    from keepwarm.settings import load_settings
    from keepwarm.store.queries import existing_ledger

    _check_what_is_compared(ledgers, arms, sides, state)
    settings = load_settings(config, state=state)
    since = time.time() - days * DAY_SECONDS if days else 0
    pilots = []

    def wants(labels: dict[str, str], step: Finished) -> bool:
        is_model = not model or settings.profiles.get(step.model).model_id == settings.profiles.get(model).model_id
        return is_model and has_labels(step, labels)

    for location, side in product(ledgers or [settings.state], sides or [""]):
        with progress("Opening the ledger") as say, existing_ledger(location) as ledger:
            pilot = Pilot(ledger, by_arm=len(ledgers) < 2 and not sides)
            pilot.read(
                since, partial(wants, options.wanted_labels((*only, side))), lambda n: say(f"Read {n:,} requests")
            )
            pilots.append((side or ledger.database.name, pilot))
    with progress("Comparing"):
        if len(pilots) == 2:
            comparison = compare(*((name, pilot.samples[""]) for name, pilot in pilots))
        else:
            comparison = pilots[0][1].arms(arms or ())
        shown = [
            (name, tables(each.measures) if details or as_json else [by_arm(each.measures)]) for name, each in pilots
        ]

    if as_json:
        each_ledger = [
            {"name": name} | {table.key: table.records() for table in its_tables} for name, its_tables in shown
        ]
        options.print_json(terminal.comparison_json(comparison) | {"ledgers": each_ledger})
        return
    console = Console(highlight=False)
    terminal.show_comparison(comparison, console)
    for name, its_tables in shown:
        for table in its_tables:
            terminal.show_table(table, console, f"{name}: " if len(pilots) == 2 else "")


def _check_what_is_compared(
    ledgers: tuple[str, ...], arms: tuple[str, str] | None, sides: tuple[str, str] | None, state: str | None
) -> None:
    most_ledgers = 1 if arms or sides else 2
    if len(ledgers) > most_ledgers or (ledgers and state):
        raise KeepwarmError("Name either two ledgers, or one whose arms are compared.")
    if arms and arms[0] == arms[1]:
        raise KeepwarmError("Name two different arms, such as `--arms holdout keepwarm`.")
    if sides and (arms or options.wanted_labels(sides[:1]) == options.wanted_labels(sides[1:])):
        raise KeepwarmError("Name two different labels and no --arms, such as `--sides release=41 release=42`.")
