"""Reading what the planner stored with a row of the ledger."""

from collections.abc import Callable
from functools import lru_cache

from keepwarm.api.tools import Tool
from keepwarm.lineage.parents import Candidate
from keepwarm.rewrite.state import Trace, Turn, read_trace
from keepwarm.store.ledger import Ledger, Row

_OUTLINE_BYTES = 3


def trace_of(row: Row) -> Trace:
    return read_trace(row.trace) if row.trace else Trace()


def outlines_of(trace: Trace) -> dict[int, bytes]:
    """Of its newest messages, by index. Each tells a message's kind, and whether it is the same as another."""
    parts = [trace.outline[at : at + _OUTLINE_BYTES] for at in range(0, len(trace.outline), _OUTLINE_BYTES)]
    return dict(enumerate(parts, trace.end - len(parts)))


def differing_messages(before: Trace, after: Trace) -> list[int]:
    """The indexes of the outlined messages that both requests have, in different forms."""
    old, new = outlines_of(before), outlines_of(after)
    return [index for index in old if new.get(index, old[index]) != old[index]]


def own_deferred_tools(turn: Turn) -> list[Tool]:
    """Those that the client deferred itself."""
    deferred = {tool.name: tool for tool in (*turn.state.deferred, *turn.declared) if tool.deferred}
    return [] if turn.state.deferral else [*deferred.values()]


def turn_reader(ledger: Ledger) -> Callable[[Row], Turn | None]:
    """Gives a row's state and tools. Most rows share them with the one before, so a few are kept."""

    @lru_cache(maxsize=256)
    def load(state: bytes, tools: bytes) -> Turn:
        return ledger.turn(Candidate(0, "", 0, 0, "", 0, Trace(), state, tools, None, None, True, True))

    return lambda row: load(row.state, row.tools) if row.state and row.tools else None
