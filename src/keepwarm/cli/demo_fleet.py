"""Many users on one key, run twice against the emulator by the real SDK: directly, and through the gateway."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import anthropic
from rich.console import Console
from rich.table import Column

from keepwarm.analysis.terminal import grid, numbers
from keepwarm.api.usage import Usage, read_usage
from keepwarm.cli.demo_setup import MODEL, connect, dollars, prose, rules
from keepwarm.emulator import Emulator

USERS, WORKERS = 24, 12
_MARKER = {"type": "ephemeral"}
_RULES = rules(60)


class Workload(NamedTuple):
    name: str
    send: Callable[[anthropic.Anthropic], list[Usage]]
    latency_seconds: float = 0


class Compared(NamedTuple):
    name: str
    direct: list[Usage]
    kept: list[Usage]


def _ask(client: anthropic.Anthropic, user: int, **request: Any) -> Usage:
    question: Any = [{"role": "user", "content": prose(f"question {user}", 30)}]
    with client.messages.stream(
        model=MODEL, max_tokens=100, metadata={"user_id": f"user-{user}"}, messages=question, **request
    ) as stream:
        return read_usage(stream.get_final_message().usage.model_dump())


def _unmarked_calls(client: anthropic.Anthropic) -> list[Usage]:
    return [_ask(client, user, system=_RULES) for user in range(USERS)]


def _name_in_the_prompt(client: anthropic.Anthropic) -> list[Usage]:
    return [
        _ask(client, user, system=f"{_RULES}\nThe customer is number {user}.", cache_control=_MARKER)
        for user in range(USERS)
    ]


def _workers_start_together(client: anthropic.Anthropic) -> list[Usage]:
    system = [{"type": "text", "text": _RULES, "cache_control": _MARKER}]
    with ThreadPoolExecutor(WORKERS) as pool:
        return list(pool.map(lambda worker: _ask(client, worker, system=system), range(WORKERS)))


FLEET = (
    Workload("one prompt for all, with no marker", _unmarked_calls),
    Workload("each user's name ends the prompt", _name_in_the_prompt),
    # Requests overlap only if the upstream takes a moment to answer.
    Workload("workers start on a cold prompt", _workers_start_together, latency_seconds=0.3),
)


def _bill(workload: Workload, *, through_keepwarm: bool) -> list[Usage]:
    emulator = Emulator(log_limit=0, latency_seconds=workload.latency_seconds)
    with connect(emulator, through_keepwarm=through_keepwarm) as client:
        return workload.send(client)


def run_both() -> list[Compared]:
    return [Compared(w.name, _bill(w, through_keepwarm=False), _bill(w, through_keepwarm=True)) for w in FLEET]


def show(rows: list[Compared], console: Console) -> None:
    table = grid(
        Column("workload", no_wrap=True),
        *numbers("requests"),
        *numbers("direct $", style="yellow"),
        *numbers("keepwarm $", "of direct", style="green"),
        title=f"A fleet on one key, on {MODEL} (emulated)",
        tight=True,
    )
    for row in rows:
        direct, kept = dollars(row.direct), dollars(row.kept)
        table.add_row(row.name, str(len(row.kept)), f"{direct:.3f}", f"{kept:.3f}", f"{kept / direct:.2f}x")
    console.print(table)
