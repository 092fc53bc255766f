import sys

import click

from keepwarm.cli import options


@click.command("dashboard")
@click.option("--port", type=click.IntRange(0, 65535), default=8789, show_default=True, help="0 takes any free port.")
@options.state
@options.config
def command(port: int, state: str | None, config: str | None) -> None:
    """Browse the ledger in a web page: who spent what, what broke the cache, and what to change next.

    Nothing can be changed from it, and only this machine can reach it.

    \b
    Example:
      keepwarm dashboard --state pilot.db
    """
    from keepwarm.connection import listen_on_loopback
    from keepwarm.gateway.server import run, until_signalled, url_of
    from keepwarm.settings import load_settings
    from keepwarm.store.queries import existing_ledger
    from keepwarm.web.dashboard import serving

    settings = load_settings(config, state=state)
    sys.setswitchinterval(0.0005)  # A page would wait long at each row that it reads, while a job is at work.
    with existing_ledger(settings.state) as ledger, listen_on_loopback(port) as listener:

        async def main() -> None:
            async with serving(ledger, settings, listener):
                await until_signalled(lambda: click.echo(f"The dashboard is at {url_of(listener)}"))

        run(main())
