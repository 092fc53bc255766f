"""Options that several commands share. None means "not given", so that variables and the file can apply."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import click

_F = TypeVar("_F", bound=Callable[..., Any])

state = click.option("--state", metavar="PATH_OR_URL", help="SQLite file or postgresql:// URL. [default: user data]")
config = click.option("--config", metavar="FILE", help="Settings file. [default: ./keepwarm.toml]")
upstream = click.option("--upstream", metavar="URL", help="The API to call. [default: https://api.anthropic.com]")
platform = click.option(
    "--platform",
    metavar="NAME",
    help="anthropic, aws, foundry, foundry-azure, google, vertex, bedrock or bedrock-invoke. A known host implies it.",
)
sign = click.option("--sign", type=click.Choice(["aws"]), help="Sign model calls with this machine's AWS credentials.")
instructions = click.option(
    "--instructions",
    type=click.Choice(["safe", "supersede", "off"]),
    help="Which system prompt changes are carried. [default: safe]",
)
label = click.option("--label", "only", multiple=True, metavar="NAME=VALUE", help="Only requests with this label.")
since = click.option(
    "--since", metavar="T", help="From a date, an ISO 8601 time (UTC by default), or an age such as 7d."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(value: object) -> None:
    """What `--json` prints is ASCII, so that no control character in a log reaches the terminal."""
    import msgspec

    click.echo(msgspec.json.format(json.dumps(msgspec.to_builtins(value)), indent=2))


def wanted_labels(given: tuple[str, ...]) -> dict[str, str]:
    from keepwarm.labels import BadLabels, read_labels

    try:
        return read_labels(",".join(given))
    except BadLabels as error:
        raise click.UsageError(f"Bad --label: {error}. Write it as team=pay.") from error


def flag(name: str, help: str) -> Callable[[_F], _F]:
    return click.option(name, is_flag=True, default=None, help=help)


def gateway(command: _F) -> _F:
    """What `serve` and `run` share."""
    options = [
        upstream,
        platform,
        sign,
        click.option("--host", help="The address to listen on. [default: 127.0.0.1]"),
        click.option("--port", type=int, help="0 takes any free port. [default: 8787; for run, any free port]"),
        state,
        config,
        click.option("--labels", metavar="NAME=VALUE,...", help="Default labels. `app` names the application."),
        instructions,
        click.option("--ttl", type=click.Choice(["auto", "5m", "1h"]), help="Cache lifetime. [default: auto]"),
        click.option(
            "--defer",
            multiple=True,
            metavar="PATTERN|auto",
            callback=lambda _, __, given: "auto" if given == ("auto",) else given or None,
            help="Load these tools only when the model searches for them. May be repeated.",
        ),
        flag("--workarounds", "Carry added tools and system text on models that lack the API's own forms."),
        flag("--observe", "Change nothing; record what would have been carried and saved."),
        click.option("--holdout", type=float, metavar="PERCENT", help="Leave this share of conversations untouched."),
        flag("--record", "Also store message bodies and replies, for `keepwarm replay`."),
        flag("--keep-alive", "Refresh idle conversations before their cache expires. This spends money."),
        click.option("--workers", type=int, help="Processes that share the port and the store. [default: 1]"),
        click.option("--log-format", type=click.Choice(["text", "json"]), help="[default: text]"),
        flag("--allow-unauthenticated", "Listen beyond loopback without KEEPWARM_TOKEN."),
    ]
    for option in reversed(options):
        command = option(command)
    return command
