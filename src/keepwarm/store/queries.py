"""What reports ask of the ledger. Nothing here writes."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from keepwarm.store.database import Database, open_database
from keepwarm.store.ledger import Ledger, Row

# Measures read plain tuples of these columns, since making a `Row` of each request would take most of their time.
_MEASURED = """SELECT id, parent, started, new_input, results, tools, conversation, kind, arm, model, action, status,
    error, stop_reason, input_tokens, read_tokens, write_5m_tokens + write_1h_tokens, output_tokens, cost_usd,
    saved_usd, first_output_ms, total_ms, deferred_tools, searches, empty_searches, search_ms FROM requests"""


@contextmanager
def existing_ledger(location: str) -> Iterator[Ledger]:
    with closing(open_database(location, create=False)) as database:
        yield Ledger(database)


def rows_of(ledger: Ledger, *conversations: str) -> list[Row]:
    """Oldest first, with keep-alive refreshes."""
    return [*ledger.rows(f"conversation IN ({_slots(conversations)})", conversations)]


def conversations_starting(database: Database, start: str) -> list[str]:
    """At most two, which is enough to tell whether `start` is ambiguous."""
    query = "SELECT DISTINCT conversation FROM requests WHERE conversation >= ? ORDER BY conversation LIMIT 2"
    return [name for (name,) in database.rows(query, (start,)) if name.startswith(start)]


def conversations_between(database: Database, after: int, last: int) -> set[str]:
    query = "SELECT DISTINCT conversation FROM requests WHERE id > ? AND id <= ?"
    return {name for (name,) in database.rows(query, (after, last))}


def count_between(database: Database, after: int, last: int) -> int:
    return int(database.rows("SELECT COUNT(*) FROM requests WHERE id > ? AND id <= ?", (after, last))[0][0])


def id_range(database: Database) -> tuple[int, int]:
    first, last = database.rows("SELECT (SELECT MIN(id) FROM requests), (SELECT MAX(id) FROM requests)")[0]
    return first or 0, last or 0


def last_id_before(database: Database, moment: float) -> int:
    found = database.rows("SELECT id FROM requests WHERE started < ? ORDER BY id DESC LIMIT 1", (moment,))
    return found[0][0] if found else 0


def measured(database: Database, ids: Sequence[int]) -> list[Any]:
    return database.rows(f"{_MEASURED} WHERE id IN ({_slots(ids)}) ORDER BY id", ids)


def measured_after(database: Database, after: int, limit: int) -> list[Any]:
    return database.rows(f"{_MEASURED} WHERE id > ? ORDER BY id LIMIT {limit}", (after,))


def _slots(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))


def decisions_in_order(database: Database) -> Sequence[Any]:
    """When an operator decided on which definition, and how."""
    outcomes = "'approved', 'restored', 'rejected', 'rolled back'"
    return database.rows(f"SELECT at, digest, outcome FROM tool_log WHERE outcome IN ({outcomes}) ORDER BY id")
