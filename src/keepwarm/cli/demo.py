import click

from keepwarm.cli.progress import progress


@click.command("demo")
def command() -> None:
    """Run one agent, and then a fleet, on the emulator, with and without keepwarm. It needs no key and no network.

    \b
    Example:
      keepwarm demo
    """
    from rich.console import Console

    from keepwarm.cli import demo_fleet, demo_task

    console = Console()
    with progress("Running one agent"):
        task = demo_task.run_both()
    demo_task.show(*task, console)
    console.print()
    with progress("Running a fleet"):
        fleet = demo_fleet.run_both()
    demo_fleet.show(fleet, console)
