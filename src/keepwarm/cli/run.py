from typing import Any

import click

from keepwarm.cli import options
from keepwarm.cli.progress import progress


@click.command("run", context_settings={"allow_interspersed_args": False})
@options.gateway
@click.argument("program", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def command(program: tuple[str, ...], **flags: Any) -> None:
    """Run COMMAND behind a private gateway, and print a summary when it ends.

    The command gets ANTHROPIC_BASE_URL, and its exit status becomes keepwarm's. If ANTHROPIC_BASE_URL is set
    already, that address is the default upstream. In front of Bedrock it also gets AWS_ENDPOINT_URL_BEDROCK_RUNTIME.

    \b
    Example:
      keepwarm run -- python agent.py
    """
    import os

    from keepwarm.gateway.private import run_behind_gateway
    from keepwarm.settings import load_settings

    base_url = os.environ.get("ANTHROPIC_BASE_URL")
    defaults = {"upstream": base_url} if base_url else {}
    flags["port"] = flags["port"] or 0
    settings = load_settings(defaults=defaults, **flags)
    status, summary = run_behind_gateway(settings, program, progress("keepwarm: looking for advice; Ctrl-C skips it"))
    click.echo(summary, err=True)
    raise SystemExit(status)
