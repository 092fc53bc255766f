from typing import TYPE_CHECKING

import click

from keepwarm.cli import options

if TYPE_CHECKING:
    from keepwarm.store.base import Database

_INTERRUPTED = 130


@click.command("migrate")
@options.state
@options.config
def command(state: str | None, config: str | None) -> None:
    """Upgrade the store to this release's format, or create it. Run it before you roll out a new release.

    Processes of the previous release keep running, unless that is 0.1.0. No other command upgrades a store that is in
    use. If you interrupt it, the store stays as it was.

    \b
    Example:
      keepwarm migrate --state postgresql://keepwarm@db/keepwarm
    """
    import signal
    from contextlib import closing

    from keepwarm.settings import load_settings
    from keepwarm.store import upgrading
    from keepwarm.store.base import MIGRATIONS
    from keepwarm.store.database import connect_to

    with closing(connect_to(load_settings(config, state=state).state)) as database:
        before = database.stored_version()
        if before >= len(MIGRATIONS):
            click.echo(f"The store {database.name} has format {before}. There is nothing to do.")
            return
        if not before:
            upgrading.make_ready(database)
            click.echo(f"Created the store {database.name}, with format {len(MIGRATIONS)}.")
            return
        # If the process simply died, a database server would go on with the statement, and keep its locks.
        usual_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            _upgrade(database, before)
        except KeyboardInterrupt:
            click.echo(f"Interrupted. The store has format {database.stored_version()}.", err=True)
            raise click.exceptions.Exit(_INTERRUPTED) from None
        finally:
            signal.signal(signal.SIGTERM, usual_handler)


def _upgrade(database: "Database", before: int) -> None:
    import time

    from keepwarm.store import upgrading
    from keepwarm.store.base import MIGRATIONS

    def show(step: upgrading.Step, done: int, total: int) -> None:
        click.echo(
            f"{time.monotonic() - began:7.1f} s  step {done + 1} of {total}, for format {step.version}", err=True
        )

    click.echo(f"Upgrading the store {database.name} from format {before} to {len(MIGRATIONS)}.", err=True)
    if before < upgrading.OLDEST_COMPATIBLE_FORMAT:
        click.echo("keepwarm 0.1.0 cannot use it afterwards, so replace any process that still runs that.", err=True)
    began = time.monotonic()
    upgrading.upgrade(database, show)
    click.echo(f"Upgraded the store to format {len(MIGRATIONS)} in {time.monotonic() - began:.1f} s.")
