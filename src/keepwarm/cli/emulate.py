import click

from keepwarm.cli import options

_LOGGED_REQUESTS = 1000


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=8788, show_default=True, help="0 picks a free port.")
@click.option(
    "--platform", metavar="NAME", help="Whose rules to follow, such as vertex or bedrock. [default: anthropic]"
)
@click.option(
    "--latency", type=click.FloatRange(0, 3600), default=0, metavar="SECONDS", help="Wait before each response begins."
)
@options.config
def command(port: int, platform: str | None, latency: float, config: str | None) -> None:
    """Start an offline Messages API that enforces the API's rules and bills the prompt cache.

    It takes any key. Script its replies and move its clock under /_emulator/.

    \b
    Example:
      keepwarm emulate --port 8788
      ANTHROPIC_BASE_URL=http://127.0.0.1:8788 ANTHROPIC_API_KEY=dummy python agent.py
    """
    import contextlib
    import threading
    import time

    from keepwarm.emulator import Emulator
    from keepwarm.settings import load_settings

    settings = load_settings(config, platform=platform)
    name = settings.platform or "anthropic"
    emulator = Emulator(
        name, settings.profiles, log_limit=_LOGGED_REQUESTS, clock=time.monotonic, latency_seconds=latency
    )
    with emulator.serve(port) as url, contextlib.suppress(KeyboardInterrupt):
        click.echo(f"Emulating the Messages API ({name}) at {url}")
        threading.Event().wait()
