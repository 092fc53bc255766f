"""The command line. Each command is `command` in the module of its name, and is imported only when it runs."""

from importlib import import_module
from typing import Any

import click

from keepwarm.errors import KeepwarmError
from keepwarm.version import __version__

_COMMANDS = {
    "demo": "Run one agent task with and without keepwarm, offline.",
    "serve": "Start the gateway.",
    "run": "Run one command behind a private gateway.",
    "emulate": "Start an offline Messages API.",
    "doctor": "Test keepwarm's assumptions on your own account.",
    "explain": "Explain every cache miss, in dollars.",
    "advise": "Say what to change next, ranked by what it would save.",
    "usage": "Say who spent what, by label, model or day.",
    "dashboard": "Browse the ledger in a web page.",
    "compare": "Set two arms or two ledgers side by side.",
    "replay": "Run a recorded conversation again.",
    "tools": "List, approve and roll back tool versions.",
    "forget": "Delete a conversation or a user from the store.",
    "migrate": "Upgrade the store's format, even while it is in use.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"keepwarm.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeepwarmError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, message="keepwarm %(version)s")
def main() -> None:
    """Change a Claude agent's tools and context mid-conversation, and keep the prompt cache.

    \b
    Example:
      keepwarm run -- python agent.py
    """
