import click

from keepwarm.cli import options


@click.command("advise")
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@options.state
@options.config
@options.platform
@options.label
@options.as_json
@click.option("--toml", "as_toml", is_flag=True, help="Print your keepwarm.toml, with the advice in it.")
def command(paths: tuple[str, ...], only: tuple[str, ...], as_json: bool, as_toml: bool, **flags: str | None) -> None:
    """Say what to change next, ranked by what it would have saved.

    A PATH is anything that `keepwarm explain` reads. With none, keepwarm's ledger is read.

    \b
    Examples:
      keepwarm run --observe -- python agent.py && keepwarm advise
      keepwarm advise requests.jsonl --toml > advised.toml
    """
    from keepwarm.analysis.advise import THOROUGH, printing
    from keepwarm.cli.explain import advised, explained
    from keepwarm.settings import load_settings, settings_file

    if as_json and as_toml:
        raise click.UsageError("Give either --json or --toml.")
    if paths and flags["state"]:
        raise click.UsageError("Give either PATH or --state. A SQLite store can also be named as a PATH.")
    config = flags.pop("config")
    settings = load_settings(config, None, **flags)
    with explained(paths, settings, options.wanted_labels(only)) as (report, sources):
        advice = advised(report, sources, settings, THOROUGH)
    if as_json:
        options.print_json(advice)
    elif as_toml:
        existing = file.read_text(encoding="utf-8-sig") if (file := settings_file(config)) else ""
        click.echo(printing.as_toml(advice, existing, flags["platform"]).encode(), nl=False)
    else:
        printing.print_advice(advice)
