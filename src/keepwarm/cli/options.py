"""Options that several commands share. None means "not given", so that variables and the file can apply."""

import click

state = click.option("--state", metavar="PATH_OR_URL", help="SQLite file or postgresql:// URL. [default: user data]")
config = click.option("--config", metavar="FILE", help="Settings file. [default: ./keepwarm.toml]")
upstream = click.option("--upstream", metavar="URL", help="The API to call. [default: https://api.anthropic.com]")
platform = click.option(
    "--platform", metavar="NAME", help="anthropic, aws, foundry, google, vertex or bedrock. A known host implies it."
)
instructions = click.option(
    "--instructions",
    type=click.Choice(["safe", "supersede", "off"]),
    help="Which system prompt changes are carried. [default: safe]",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
