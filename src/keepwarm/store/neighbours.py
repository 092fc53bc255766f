"""Rows that explaining a request calls for: those just before it in its workspace, and others by their ids."""

from collections.abc import Sequence

from keepwarm.api.limits import LIFETIME_SECONDS
from keepwarm.store.database import Database
from keepwarm.store.ledger import COLUMNS, Row

_BEFORE = f"""
    SELECT {", ".join(COLUMNS)} FROM requests
    WHERE credential = ? AND started <= ? AND started > ? AND id < ? AND model = ?
        AND state IS NOT NULL AND (input_tokens IS NOT NULL OR status IS NULL)
    ORDER BY started DESC, id DESC LIMIT ?"""


def just_before(database: Database, row: Row, count: int) -> list[Row]:
    """Newest first. Only those that were answered or still run, and that may still be cached."""
    since = row.started - LIFETIME_SECONDS["1h"]
    found = database.rows(_BEFORE, (row.credential, row.started, since, row.id, row.model, count))
    return [Row(**dict(zip(COLUMNS, values, strict=True))) for values in found]


def with_ids(database: Database, ids: Sequence[int]) -> list[Row]:
    query = f"SELECT {', '.join(COLUMNS)} FROM requests WHERE id IN ({', '.join('?' * len(ids))}) ORDER BY id"
    return [Row(**dict(zip(COLUMNS, values, strict=True))) for values in database.rows(query, ids)] if ids else []
