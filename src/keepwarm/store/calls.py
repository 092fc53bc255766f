"""Finding tool calls in the ledger. A call's outcome is in the request that brings its result."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keepwarm.api.codec import encode
from keepwarm.store.base import Database, slots
from keepwarm.store.spending import Selection, conditions

_BATCH = 200


class Results(NamedTuple):
    """A request that brought tool results."""

    id: int
    conversation: str
    started: float
    labels: str
    results: str  # JSON: the tool's name, and whether it failed, for each
    parent: int | None  # the request whose reply made the calls
    tools: bytes | None  # in force at that one


class Place(NamedTuple):
    conversation: str
    number: int  # in the conversation, from 0


def results_newest_first(
    database: Database, selection: Selection, conversations: Sequence[str], name: str | None, *, failed: bool
) -> Iterator[Results]:
    """Each has at least one result that is of the tool `name`, and that failed if that is asked for."""
    where, values = conditions(selection._replace(cause=""), of_requests=True)
    if conversations:
        where, values = f"{where} AND conversation IN ({slots(conversations)})", [*values, *conversations]
    part = ("" if name is None else f"[{encode(name).decode()}") + (",true]" if failed else "")
    if part:
        where, values = f"{where} AND REPLACE(results, ?, '') <> results", [*values, part]
    query = f"""SELECT id, conversation, started, labels, results, parent,
            (SELECT tools FROM requests earlier WHERE earlier.id = requests.parent)
        FROM requests WHERE results <> '[]' AND kind <> 'refresh' AND {where} AND id < ?
        ORDER BY id DESC LIMIT {_BATCH}"""
    before = 2**63 - 1
    while rows := database.rows(query, (*values, before)):
        yield from map(Results._make, rows)
        before = rows[-1][0]


def place_of(database: Database, request: int) -> Place | None:
    query = """SELECT conversation, (SELECT COUNT(*) FROM requests earlier WHERE earlier.conversation = r.conversation
        AND earlier.id < r.id AND earlier.kind <> 'refresh') FROM requests r WHERE id = ?"""
    return next(map(Place._make, database.rows(query, (request,))), None)


def conversations_with_clues(database: Database, keys: Sequence[int]) -> list[str]:
    """Oldest first."""
    query = f"""SELECT conversation FROM marks JOIN requests ON id = request WHERE mark IN ({slots(keys)})
        GROUP BY conversation ORDER BY MIN(id)"""
    return database.column(query, keys) if keys else []


def has_conversation(database: Database, conversation: str) -> bool:
    return bool(database.rows("SELECT 1 FROM requests WHERE conversation = ? LIMIT 1", (conversation,)))
