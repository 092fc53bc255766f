"""A replay's results, for a terminal and as JSON."""

from collections.abc import Iterable
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from keepwarm.analysis.figures import dollars, figure
from keepwarm.analysis.replay.run import ReplayPlan, Result
from keepwarm.analysis.replay.targets import Answer, Target
from keepwarm.analysis.terminal import grid, numbers
from keepwarm.api.usage import total_usd
from keepwarm.text import printable

_MAX_DIFFS = 5
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def _cost(answers: Iterable[Answer | None], target: Target | None) -> float | None:
    total = total_usd([answer.cost_usd for answer in answers if answer and answer.usage])
    return None if target is None or total is None else total + target.refreshes_usd


def summary(conversation: str, target: str, results: list[Result], plan: ReplayPlan) -> dict[str, Any]:
    return {
        "conversation": conversation,
        "target": target,
        "rebuilt": sum(result.sha256 is not None for result in results),
        "identical": sum(result.identical for result in results),
        "as_recorded_usd": _cost((result.as_recorded for result in results), plan.as_recorded),
        "as_changed_usd": _cost((result.as_changed for result in results), plan.as_changed),
        "requests": msgspec.to_builtins(results),
    }


def new_failures(results: list[Result]) -> int:
    return sum(
        any(answer and answer.status >= 300 for answer in (result.as_recorded, result.as_changed))
        for result in results
        if result.billed.status < 300
    )


def show(totals: dict[str, Any], results: list[Result], console: Console) -> None:
    differs, emulated = totals["identical"] < totals["rebuilt"], totals["target"] == "emulator"
    sides = {"billed": "billed then", "as_recorded": "replayed"}
    if not emulated and any(result.as_changed for result in results):
        sides = {"billed": "billed then", "as_changed": "replayed"}
    elif emulated and differs:
        sides = {"as_recorded": "as recorded", "as_changed": "as changed"}
    console.print(_table(results, sides))
    for result in results:
        for note in dict.fromkeys(a.note for a in (result.as_recorded, result.as_changed) if a and a.note):
            console.print(Text(f"Request {result.request}: {printable(note)}", "yellow"))
    for result in [each for each in results if each.diff][:_MAX_DIFFS]:
        console.print(Text(f"\nRequest {result.request} is now {result.new_action}: {printable(result.new_reason)}"))
        for line in result.diff:
            console.print(Text(f"  {line}", _DIFF_STYLES.get(line[:1], "")), soft_wrap=True)

    rebuilt = totals["rebuilt"]
    lines = [f"\nRebuilt {rebuilt} of {len(results)} wire requests byte for byte; each matches its stored digest."]
    if differs:
        lines.append(f"With these settings and tool versions, {rebuilt - totals['identical']} of them would differ.")
    else:
        lines.append("The client's requests, put through keepwarm again, give the same bytes.")
    for side in [*sides][1:] if "billed" in sides else sides:
        label = f"Emulated cost, {side.replace('_', ' ')}" if emulated else f"Cost at {totals['target']}"
        lines.append(f"{label}: {dollars(totals[f'{side}_usd'])}")
    console.print(Text("\n".join(lines)), soft_wrap=True)


def _table(results: list[Result], sides: dict[str, str]) -> Table:
    headings = [heading for title in sides.values() for heading in (f"{title}\nread", "\nwritten", "\ncost")]
    table = grid(*numbers("\n#"), "\naction", *numbers(*headings, no_wrap=True), tight=True)
    for result in results:
        action = result.action if result.sha256 else "not recorded"
        if result.sha256 and not result.identical:
            action += " (differs)" if result.new_action == result.action else f" > {result.new_action}"
        table.add_row(str(result.request), action, *(c for side in sides for c in _cells(getattr(result, side))))
    return table


def _cells(answer: Answer | None) -> list[str]:
    if answer is None or answer.usage is None:
        return [f"status {answer.status}" if answer and answer.status else "not sent", "", ""]
    return [figure(answer.usage.read), figure(answer.usage.written), dollars(answer.cost_usd)]
