from typing import TYPE_CHECKING, Any

import click

from keepwarm.cli import options

if TYPE_CHECKING:
    from keepwarm.settings import Settings


@click.command("serve")
@options.gateway
def command(**flags: Any) -> None:
    """Start the gateway, then point any client at it. SIGHUP reloads the settings.

    \b
    Example:
      keepwarm serve
      ANTHROPIC_BASE_URL=http://127.0.0.1:8787 python agent.py
    """
    from keepwarm.gateway.workers import serve
    from keepwarm.settings import load_settings, settings_file

    def load() -> "Settings":
        # Once a file has been read, its absence is an error. Otherwise a reload would drop the policy with it.
        flags["config"] = settings_file(flags["config"])
        return load_settings(**flags)

    serve(load)
