"""The requests that came just before one, in the same workspace. They show what it could have read."""

from keepwarm.api.limits import LONG
from keepwarm.store.base import Database
from keepwarm.store.ledger import COLUMNS, Row

_BEFORE = f"""
    SELECT {", ".join(COLUMNS)} FROM requests
    WHERE credential = ? AND started <= ? AND started > ? AND id < ? AND model = ?
        AND state IS NOT NULL AND (input_tokens IS NOT NULL OR status IS NULL) {{}}
    ORDER BY started DESC, id DESC LIMIT ?"""


def just_before(database: Database, row: Row, count: int, *, only_firsts: bool = False) -> list[Row]:
    """Newest first. Only those that were answered or still run, and that may still be cached."""
    since = row.started - LONG
    query = _BEFORE.format("AND parent IS NULL" if only_firsts else "")
    found = database.rows(query, (row.credential, row.started, since, row.id, row.model, count))
    return [Row.of(values) for values in found]
