"""One agent task, run twice against the emulator by the real SDK: directly, and through the gateway."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import anthropic
from rich.console import Console
from rich.table import Column

from keepwarm.analysis.terminal import grid, numbers
from keepwarm.api.usage import Usage, read_usage
from keepwarm.cli.demo_setup import MODEL, WORDS, connect, dollars, prose, rules
from keepwarm.emulator import Emulator, Reply

REQUESTS = 24


class Billed(NamedTuple):
    event: str
    usage: Usage
    refused: bool


def _tool(name: str, version: int = 1) -> dict[str, Any]:
    query = {"type": "string", "description": prose(name, 30)}
    schema = {"type": "object", "properties": {"query": query}}
    return {"name": name, "description": prose((name, version), 120), "input_schema": schema}


def _task() -> Iterator[tuple[str, list[dict[str, Any]], str]]:
    """What the application wants on each request: its tools and its system prompt."""
    tools = {f"lookup_{word}": _tool(f"lookup_{word}") for word in WORDS}
    server = {f"billing_{n}": _tool(f"billing_{n}") for n in range(25)}
    date, memory = "2026-12-30", ["- The customer writes in English."]
    for number in range(REQUESTS):
        event = ""
        if number == 3:
            event, tools["issue_refund"] = "tool added", _tool("issue_refund")
        elif number == 6:
            event, tools = "MCP server joins", tools | server
        elif number == 9:
            event, tools["issue_refund"] = "tool redefined", _tool("issue_refund", 2)
        elif number == 12:
            event, date = "midnight", "2026-12-31"
        elif number == 15:
            event, tools = "MCP server leaves", {name: tool for name, tool in tools.items() if name not in server}
        elif number == 18:
            event, memory = "memory edited", [*memory, "- Refunds go to the original card."]
        elif number == 21:
            event, tools = "tools reordered", dict(reversed(tools.items()))
        yield event, [*tools.values()], f"{rules(60)}\n\nToday is {date}.\n\n# Memory\n" + "\n".join(memory)


def _run_agent(client: anthropic.Anthropic) -> list[Billed]:
    messages: list[Any] = [{"role": "user", "content": "Work through this month's disputed orders."}]
    steps = []
    for number, (event, tools, system) in enumerate(_task()):
        request: Any = {"model": MODEL, "max_tokens": 1000, "tools": tools, "system": system, "messages": messages}
        request |= {"thinking": {"type": "adaptive"}, "cache_control": {"type": "ephemeral"}}
        refused = False
        try:
            reply = client.messages.create(**request)
        except anthropic.BadRequestError as error:
            if "bound to a different conversation" not in error.message:
                raise
            # All that an agent can do about it is to give up its reasoning so far.
            refused = True
            for message in messages[1::2]:
                message["content"] = [block for block in message["content"] if block.type != "thinking"]
            reply = client.messages.create(**request)
        result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": prose(number, 2000)}
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
        steps.append(Billed(event, read_usage(reply.usage.model_dump()), refused))
    return steps


def _emulator() -> Emulator:
    emulator, calls = Emulator(log_limit=0), itertools.count()
    emulator.responder = lambda _: Reply.tool_use("lookup_order", {"query": str(next(calls))}, thinking=prose(0, 40))
    return emulator


def run_both() -> tuple[list[Billed], list[Billed]]:
    with connect(_emulator(), through_keepwarm=False) as client:
        direct = _run_agent(client)
    with connect(_emulator(), through_keepwarm=True) as client:
        return direct, _run_agent(client)


def _cost(steps: list[Billed]) -> float:
    return dollars(step.usage for step in steps)


def show(direct: list[Billed], kept: list[Billed], console: Console) -> None:
    def cells(steps: list[Billed]) -> list[str]:
        usage = sum((step.usage for step in steps), Usage())
        note = "[red]*[/]" if len(steps) == 1 and steps[0].refused else " "
        return [f"{usage.read:,}", f"{usage.written:,}", f"{_cost(steps):.3f}{note}"]

    columns = [*numbers("\n#"), Column("\nchange", no_wrap=True)]
    for side, style in (("direct", "yellow"), ("keepwarm", "green")):
        columns += numbers(f"{side}\nread", "\nwritten", "\n$ ", style=style, no_wrap=True, min_width=7)
    table = grid(*columns, title=f"One agent task on {MODEL} (emulated)", tight=True)
    for number, (one, other) in enumerate(zip(direct, kept, strict=True), start=1):
        table.add_row(str(number), one.event, *cells([one]), *cells([other]))
    table.add_row("", "total", *cells(direct), *cells(kept), style="bold")
    console.print(table)
    refusals = [sum(step.refused for step in steps) for steps in (direct, kept)]
    console.print(
        f"\nEmulated totals: direct ${_cost(direct):.2f}, with keepwarm ${_cost(kept):.2f} "
        f"({1 - _cost(kept) / _cost(direct):.0%} less).\n"
        f"[red]*[/] A 400 for replayed thinking, which the agent then had to drop: "
        f"{refusals[0]} direct, {refusals[1]} with keepwarm.",
        highlight=False,
    )
