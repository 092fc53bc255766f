"""What reports ask of the ledger. Nothing here writes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

from keepwarm.api.limits import DAY_SECONDS
from keepwarm.store.base import Database, numbers, slots
from keepwarm.store.database import open_database
from keepwarm.store.ledger import Ledger, Row

# Measures read plain tuples of these columns, since making a `Row` of each request would take most of their time.
_MEASURED = """SELECT id, parent, started, new_input, results, tools, conversation, kind, arm, model, action, status,
    error, stop_reason, input_tokens, read_tokens, write_5m_tokens + write_1h_tokens, output_tokens, cost_usd,
    saved_usd, first_output_ms, total_ms, deferred_tools, searches, empty_searches, search_ms, labels FROM requests"""
_BEFORE = """SELECT id FROM requests b WHERE b.conversation = r.conversation AND b.id < r.id AND b.kind <> 'refresh'
    AND b.input_tokens IS NOT NULL ORDER BY b.id DESC LIMIT 1"""


@contextmanager
def existing_ledger(location: str) -> Iterator[Ledger]:
    with closing(open_database(location, create=False)) as database:
        yield Ledger(database)


def rows_of(ledger: Ledger, *conversations: str) -> list[Row]:
    """Oldest first, with keep-alive refreshes."""
    return [*ledger.rows(f"conversation IN ({slots(conversations)})", conversations)]


def first_rows_of(ledger: Ledger, conversation: str, count: int) -> list[Row]:
    return [*islice(ledger.rows("conversation = ?", (conversation,), count), count)]


def rows_by_id(ledger: Ledger, ids: Iterable[int]) -> dict[int, Row]:
    return {row.id: row for row in ledger.rows(f"id IN ({numbers(ids)})")}


def number_of(database: Database, row: Row) -> int:
    """Its place in its conversation, from 0."""
    query = "SELECT COUNT(*) FROM requests WHERE conversation = ? AND id < ? AND kind <> 'refresh'"
    return database.number(query, (row.conversation, row.id))


def live_altered_conversations(database: Database, now: float) -> int:
    """How many conversations were sent in an altered form within the last day, and so may still need keepwarm."""
    query = "SELECT COUNT(DISTINCT conversation) FROM requests WHERE altered = 1 AND started > ?"
    return database.number(query, (now - DAY_SECONDS,))


def last_forgetting(database: Database) -> float:
    found = database.rows("SELECT began FROM chores WHERE name = 'forget'")
    return found[0][0] if found else 0


def conversations_starting(database: Database, start: str) -> list[str]:
    """At most two, which is enough to tell whether `start` is ambiguous."""
    query = "SELECT DISTINCT conversation FROM requests WHERE conversation >= ? ORDER BY conversation LIMIT 2"
    return [name for name in database.column(query, (start,)) if name.startswith(start)]


def worth_explaining(database: Database, ids: Iterable[int], worth_a_marker: int) -> list[int]:
    """All but those that follow the request before them, and read all that it had to offer."""
    query = f"""
        SELECT r.id FROM requests r LEFT JOIN requests p ON p.id = r.parent
        WHERE r.id IN ({numbers(ids)}) AND r.kind <> 'refresh' AND NOT COALESCE(
            r.read_tokens >= p.read_tokens + p.write_5m_tokens + p.write_1h_tokens AND p.input_tokens < ?
            AND r.passes IS NULL AND p.passes IS NULL AND p.id = ({_BEFORE}), FALSE)"""
    return database.column(query, (worth_a_marker,))


def rows_with_their_past(ledger: Ledger, ids: Iterable[int]) -> list[Row]:
    """Oldest first, with the parent of each, the answered request before it, and the refreshes of those."""
    query = f"SELECT id, parent, ({_BEFORE}), conversation FROM requests r WHERE id IN ({numbers(ids)})"
    found = ledger.database.rows(query)
    past = {each for row in found for each in row[1:3] if each}
    conversations = [*{row[3] for row in found if row[1]}] or [""]
    query = f"""SELECT id FROM requests WHERE conversation IN ({slots(conversations)}) AND id > ?
        AND kind = 'refresh' AND parent IN ({numbers(past)})"""
    refreshes = ledger.database.rows(query, (*conversations, min(past, default=0)))
    return [*rows_by_id(ledger, [*past, *(row[0] for row in found + refreshes)]).values()]


def tool_names(database: Database) -> set[str]:
    """Of the tools whose text the store holds."""
    return set(database.column("SELECT DISTINCT name FROM tool_versions WHERE definition <> ''"))


def count_between(database: Database, after: int, last: int) -> int:
    return database.number("SELECT COUNT(*) FROM requests WHERE id > ? AND id <= ?", (after, last))


def id_range(database: Database) -> tuple[int, int]:
    first, last = database.rows("SELECT (SELECT MIN(id) FROM requests), (SELECT MAX(id) FROM requests)")[0]
    return first or 0, last or 0


def last_id_before(database: Database, moment: float) -> int:
    found = database.rows("SELECT id FROM requests WHERE started < ? ORDER BY id DESC LIMIT 1", (moment,))
    return found[0][0] if found else 0


def measured(database: Database, ids: Sequence[int]) -> list[Any]:
    return database.rows(f"{_MEASURED} WHERE id IN ({slots(ids)}) ORDER BY id", ids)


def finished_among(database: Database, ids: Sequence[int]) -> list[Any]:
    return database.rows(f"{_MEASURED} WHERE id IN ({numbers(ids)}) AND status IS NOT NULL ORDER BY id") if ids else []


def measured_after(database: Database, after: int, limit: int) -> list[Any]:
    return database.rows(f"{_MEASURED} WHERE id > ? ORDER BY id LIMIT {limit}", (after,))


def decisions_in_order(database: Database) -> Sequence[Any]:
    """When an operator decided on which definition, and how."""
    outcomes = "'approved', 'restored', 'rejected', 'rolled back'"
    return database.rows(f"SELECT at, digest, outcome FROM tool_log WHERE outcome IN ({outcomes}) ORDER BY id")
