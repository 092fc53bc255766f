import logging
import signal
import socket
import sys

import click

from keepwarm.cli import options
from keepwarm.errors import KeepwarmError


@click.command("dashboard")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs an operator's token.")
@click.option("--port", type=click.IntRange(0, 65535), default=8789, show_default=True, help="0 takes any free port.")
@options.state
@options.config
def command(host: str, port: int, state: str | None, config: str | None) -> None:
    """Browse the ledger in a web page: who spent what, what broke the cache, and what to change next.

    If keepwarm.toml has an operator's token, it asks for a login, and operators can approve, reject and roll back
    tools. Otherwise nothing can be changed from it, and only this machine can reach it.

    \b
    Example:
      keepwarm dashboard --state pilot.db
    """
    from keepwarm.gateway.server import run, until_signalled, url_of
    from keepwarm.settings import load_settings, settings_file
    from keepwarm.store.queries import existing_ledger
    from keepwarm.web.access import check_exposure
    from keepwarm.web.dashboard import Dashboard, serving

    settings = load_settings(config, state=state)
    check_exposure(host, settings)
    sys.setswitchinterval(0.0005)  # A page would wait long at each row that it reads, while a job is at work.
    with existing_ledger(settings.state) as ledger, _listen(host, port) as listener:
        dashboard, log = Dashboard(ledger, settings, settings_file(config)), logging.getLogger("keepwarm")

        def reload(*_: object) -> None:
            try:
                dashboard.reload(load_settings(config, state=state))
                log.warning("Read the settings again.")
            except KeepwarmError as error:
                log.error("The settings stay as they were. %s", error)

        async def main() -> None:
            async with serving(dashboard, listener):
                await until_signalled(lambda: click.echo(f"The dashboard is at {url_of(listener)}"))

        if sys.platform != "win32":
            signal.signal(signal.SIGHUP, reload)
        run(main())


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        advice = "Choose another --port, or 0 for any, or another --host."
        raise KeepwarmError(f"Cannot listen on {host}:{port}: {error.strerror}. {advice}") from error
