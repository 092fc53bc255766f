import click


@click.command("demo")
def command() -> None:
    """Run one agent task against the emulator, with and without keepwarm. It needs no key and no network.

    \b
    Example:
      keepwarm demo
    """
    from rich.console import Console

    from keepwarm.cli.demo_task import run_both, show

    show(*run_both(), Console())
