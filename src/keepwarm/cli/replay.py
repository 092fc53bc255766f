import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from keepwarm.cli import options
from keepwarm.cli.progress import progress
from keepwarm.errors import KeepwarmError

if TYPE_CHECKING:
    from keepwarm.store.ledger import Arm, Row


@click.command("replay")
@click.argument("conversation")
@options.state
@options.config
@options.instructions
@click.option("--ttl", type=click.Choice(["auto", "5m", "1h"]), help="The cache lifetime.")
@click.option("--observe/--no-observe", default=None, help="Without keepwarm's changes, or with. [default: as it ran]")
@click.option("--tool", "choices", multiple=True, metavar="NAME=VERSION", help="Use this version throughout.")
@click.option("--upstream", metavar="URL", help="Send it here with ANTHROPIC_API_KEY. [default: the emulator]")
@click.option("--yes", "-y", is_flag=True, help="Do not ask before sending to --upstream.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Also write each wire request here.")
@options.as_json
def command(
    conversation: str,
    observe: bool | None,
    choices: tuple[str, ...],
    yes: bool,
    out: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Run a conversation that was recorded with --record again, offline unless you name an upstream.

    \b
    Example:
      keepwarm replay 3fa85f64
      keepwarm replay 3fa85f64 --instructions supersede --tool search=1
    """
    from rich.console import Console

    from keepwarm.analysis.replay import recorded, run, summary
    from keepwarm.analysis.replay.targets import Emulated, Named
    from keepwarm.settings import Settings, load_settings
    from keepwarm.store.queries import existing_ledger

    def settings_over(recorded_under: dict[str, Any]) -> Settings:
        return load_settings(defaults=recorded_under, **flags)

    state = load_settings(**flags).state
    arm: Arm | None = None if observe is None else "observe" if observe else "keepwarm"
    with ExitStack() as stack:
        ledger = stack.enter_context(existing_ledger(state))
        rows = recorded.find_rows(ledger, conversation)
        settings = settings_over(recorded.settings_of(ledger, rows))
        tools = run.chosen_tools(ledger, rows, choices)
        if flags["upstream"]:
            named = Named(settings, _confirmed_key(settings.upstream, [*filter(run.is_sent, rows)], yes))
            stack.callback(named.client.close)
            changed = arm or tools or flags["instructions"] or flags["ttl"] or flags["config"]
            # Only one of the two goes, since the second would read what the first had cached.
            plan = run.ReplayPlan(
                settings_over, None if changed else named, named if changed else None, arm, tools, out
            )
        else:
            plan = run.ReplayPlan(settings_over, Emulated(settings), Emulated(settings), arm, tools, out)
        results, count = [], sum(row.kind != "refresh" for row in rows)
        with progress("Replaying") as say:
            for result in run.replay(ledger, rows, plan):
                results.append(result)
                say(f"Replayed {len(results):,} of {count:,} requests")
    totals = summary.summary(rows[0].conversation, flags["upstream"] or "emulator", results, plan)
    if as_json:
        options.print_json(totals)
    else:
        summary.show(totals, results, Console(highlight=False))
    if failures := summary.new_failures(results):
        raise KeepwarmError(f"{failures} requests that were accepted at the time failed now. Their errors are above.")


def _confirmed_key(upstream: str, rows: "list[Row]", yes: bool) -> str:
    from keepwarm.api.usage import total_usd

    key = os.environ.get("ANTHROPIC_API_KEY", "").strip()
    if not (key and key.isascii() and key.isprintable()):
        raise KeepwarmError(f"Set ANTHROPIC_API_KEY to the key for {upstream}, or leave --upstream out to run offline.")
    total = total_usd([row.cost_usd for row in rows if row.usage])
    cost = "an unknown amount" if total is None else f"${total:,.2f}"
    question = (
        f"This sends {len(rows)} recorded requests, with their message text, to {upstream}. They cost {cost} at the "
        "time and may cost more now, and server tools and MCP servers in them will run again. Go on?"
    )
    if not yes:
        click.confirm(question, abort=True, err=True)
    return key
