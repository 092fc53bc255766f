import click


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
    demo_task.show(*demo_task.run_both(), console)
    console.print()
    demo_fleet.show(demo_fleet.run_both(), console)
