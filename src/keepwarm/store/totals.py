"""Sums of the ledger by day and by conversation, so that no report has to read every request.

Requests do not write them. Any process may add the requests that have finished since the bookmark, and moves the
bookmark in the same transaction, so each request is added once.
"""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

from keepwarm.api.codec import encode
from keepwarm.labels import stored_labels, write_labels
from keepwarm.store.base import Connection, Database, numbers, slots

LOCK = "totals"  # held to add to a conversation's sums, and to delete them


class Sums(NamedTuple):
    """Of any set of finished requests. A keep-alive refresh adds its tokens and dollars, but is not a request."""

    requests: int = 0
    failed: int = 0
    billed: int = 0  # rows with a `usage`
    unpriced: int = 0  # of those, the ones whose cost is not known
    unestimated: int = 0  # and the ones whose saving is not known
    input_tokens: float = 0
    read_tokens: float = 0
    written_tokens: float = 0
    output_tokens: float = 0
    cost_usd: float = 0
    saved_usd: float = 0  # in keepwarm's own arm
    would_save_usd: float = 0  # in the others
    misses: int = 0
    lost_tokens: float = 0
    lost_usd: float = 0

    @classmethod
    def of(cls, parts: Iterable[Sequence[Any]]) -> "Sums":
        return cls(*map(sum, zip(*parts, strict=True)))

    @property
    def read_share(self) -> float | None:
        prompt = self.input_tokens + self.read_tokens + self.written_tokens
        return self.read_tokens / prompt if prompt else None

    @property
    def known_cost_usd(self) -> float | None:
        return None if self.unpriced == self.billed > 0 else self.cost_usd

    @property
    def known_lost_usd(self) -> float | None:
        return None if self.unpriced == self.billed > 0 and self.misses else self.lost_usd

    @property
    def known_saved_usd(self) -> float | None:
        return None if self.unestimated == self.billed > 0 else self.saved_usd


class Kind(NamedTuple):
    """What the requests of one sum have in common."""

    day: int  # since 1970, in UTC
    labels: str
    model: str
    arm: str
    cause: str  # of their miss, or empty


class Loss(NamedTuple):
    cause: str
    lost_tokens: int
    lost_usd: float


class Entries(NamedTuple):
    """What one batch of requests adds."""

    daily: Mapping[Kind, Sums]
    by_conversation: Mapping[tuple[str, Kind], tuple[float, Sums]]  # with the start of its latest request
    losses: Mapping[int, Loss]  # by request


def _one_if(condition: str) -> str:
    return f"CASE WHEN {condition} THEN 1 ELSE 0 END"


# What one row of `requests` adds to each field of Sums, up to `misses`. A row without a model went as it came.
OF_A_REQUEST = (
    _one_if("kind <> 'refresh'"),
    _one_if("kind <> 'refresh' AND (status >= 300 OR error IS NOT NULL)"),
    _one_if("input_tokens IS NOT NULL"),
    _one_if("input_tokens IS NOT NULL AND cost_usd IS NULL"),
    _one_if("input_tokens IS NOT NULL AND saved_usd IS NULL AND model <> ''"),
    "COALESCE(input_tokens, 0)",
    "COALESCE(read_tokens, 0)",
    "COALESCE(write_5m_tokens + write_1h_tokens, 0)",
    "COALESCE(output_tokens, 0)",
    "COALESCE(cost_usd, 0)",
    "CASE WHEN arm = 'keepwarm' THEN COALESCE(saved_usd, 0) ELSE 0 END",
    "CASE WHEN arm <> 'keepwarm' THEN COALESCE(saved_usd, 0) ELSE 0 END",
)


def _upsert(table: str, key: str, first_columns: Sequence[str], more_updates: str = "") -> str:
    columns = [*first_columns, "day", "kind", *Kind._fields[1:], *Sums._fields]
    sums = ", ".join(f"{name} = {table}.{name} + excluded.{name}" for name in Sums._fields)
    return f"""INSERT INTO {table} ({", ".join(columns)}) VALUES ({slots(columns)})
        ON CONFLICT ({key}) DO UPDATE SET {more_updates}{sums}"""


_ADD_DAILY = _upsert("daily_totals", "day, kind", ())
_LATER = """CASE WHEN excluded.latest > conversation_totals.latest THEN excluded.latest
    ELSE conversation_totals.latest END"""
_ADD_CONVERSATION = _upsert(
    "conversation_totals", "conversation, day, kind", ("conversation", "latest"), f"latest = {_LATER}, "
)


def revision(database: Database) -> int:
    return database.number("SELECT revision FROM bookmark")


def bookmark(database: Database) -> tuple[int, bytes | None]:
    number, state = database.rows("SELECT revision, state FROM bookmark")[0]
    return number, state


def amounts(database: Database, ids: Iterable[int]) -> dict[int, tuple[Any, ...]]:
    """By request, the fields of Sums up to `misses`."""
    rows = database.rows(f"SELECT id, {', '.join(OF_A_REQUEST)} FROM requests WHERE id IN ({numbers(ids)})")
    return {row[0]: row[1:] for row in rows}


def add(database: Database, after_revision: int, state: bytes, entries: Entries, ids: Iterable[int] = ()) -> bool:
    """Add the requests with these ids. False, with nothing added, if another process has moved the bookmark first."""
    daily = [(*_columns(kind), *sums) for kind, sums in entries.daily.items()]
    own = [(name, latest, *_columns(kind), *sums) for (name, kind), (latest, sums) in entries.by_conversation.items()]
    with database.transaction() as connection:
        database.lock(connection, LOCK)
        move = "UPDATE bookmark SET revision = revision + 1, state = ? WHERE revision = ?"
        if not connection.execute(move, (state, after_revision)).rowcount:
            return False
        connection.executemany(_ADD_DAILY, daily)
        # A conversation may have been forgotten since it was read.
        still_stored = f"SELECT id, conversation FROM requests WHERE id IN ({numbers(ids)})"
        kept = dict(connection.execute(still_stored).fetchall())
        conversations = set(kept.values())
        connection.executemany(_ADD_CONVERSATION, [row for row in own if row[0] in conversations])
        misses = [(request, *loss) for request, loss in entries.losses.items() if request in kept]
        connection.executemany(
            "INSERT INTO misses (request, cause, lost_tokens, lost_usd) VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
            misses,
        )
    return True


def drop_conversations(database: Database, connection: Connection, conversations: Sequence[str]) -> None:
    """Call it before their requests are deleted, in the same transaction."""
    database.lock(connection, LOCK)
    theirs = f"SELECT id FROM requests WHERE conversation IN ({slots(conversations)})"
    connection.execute(f"DELETE FROM misses WHERE request IN ({theirs})", conversations)
    connection.execute(f"DELETE FROM conversation_totals WHERE conversation IN ({slots(conversations)})", conversations)


def _without_value(labels: str, value: str) -> str:
    return write_labels({name: "(forgotten)" if was == value else was for name, was in stored_labels(labels).items()})


def erase_label_value(database: Database, value: str) -> None:
    """For a user's id that an application has sent as a label too. The sums stay."""
    query = "SELECT day, kind, labels FROM daily_totals WHERE REPLACE(labels, ?, '') <> labels"
    found = database.rows(query, (f":{encode(value).decode()}",))
    rows = [(_without_value(labels, value), secrets.randbits(63), day, kind) for day, kind, labels in found]
    with database.transaction() as connection:
        database.lock(connection, LOCK)
        connection.executemany("UPDATE daily_totals SET labels = ?, kind = ? WHERE day = ? AND kind = ?", rows)


@lru_cache(1024)
def _columns(kind: Kind) -> tuple[Any, ...]:
    return kind.day, int.from_bytes(blake2b(encode(kind[1:]), digest_size=8).digest()) >> 1, *kind[1:]
