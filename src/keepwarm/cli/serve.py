from typing import Any

import click

from keepwarm.cli import options


@click.command("serve")
@options.gateway
def command(**flags: Any) -> None:
    """Start the gateway, then point any client at it.

    \b
    Example:
      keepwarm serve
      ANTHROPIC_BASE_URL=http://127.0.0.1:8787 python agent.py
    """
    from keepwarm.gateway.workers import serve
    from keepwarm.settings import load_settings

    serve(load_settings(**flags))
