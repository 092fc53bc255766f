"""What keep-alive must know of the other processes: what has gone on there, and what they have spent."""

from keepwarm.api.limits import DAY_SECONDS
from keepwarm.store.base import Database
from keepwarm.store.ledger import Row


def is_idle(database: Database, row: Row) -> bool:
    """False if its conversation has gone on, or was forgotten. A side request leaves it idle."""
    query = """
        SELECT 1 FROM requests r WHERE id = ? AND continued_at IS NULL
        AND NOT EXISTS (SELECT 1 FROM requests WHERE conversation = r.conversation AND id > r.id AND depth > 0)"""
    return bool(database.rows(query, (row.id,)))


def head_is_idle(database: Database, row: Row) -> bool:
    """False if a later request had that head, since the process that served it holds the head now."""
    query = """
        SELECT 1 FROM requests r WHERE id = ? AND NOT EXISTS (
            SELECT 1 FROM requests WHERE app = r.app AND started >= r.started AND head = r.head AND depth > 0
            AND (started > r.started OR id > r.id) AND read_tokens > 0)"""
    return bool(database.rows(query, (row.id,)))


def head_refreshed_at(database: Database, row: Row, since: float) -> float | None:
    """When the refresh of any conversation with that head last began, if that was after `since`."""
    query = """
        SELECT MAX(started) FROM requests WHERE app = ? AND started > ? AND head = ? AND kind = 'refresh'
        AND (status IS NULL OR read_tokens > 0)"""
    return database.rows(query, (row.app, since, row.head))[0][0]  # type: ignore[no-any-return]


def reserve(database: Database, now: float, usd: float, cap_usd: float) -> bool:
    """Count a sum towards the day's spend, unless that would pass the cap."""
    day = int(now // DAY_SECONDS)
    with database.transaction(checked=False) as connection:
        connection.execute("INSERT INTO refresh_spend (day, usd) VALUES (?, 0) ON CONFLICT DO NOTHING", (day,))
        query = "UPDATE refresh_spend SET usd = usd + ? WHERE day = ? AND usd + ? <= ?"
        return connection.execute(query, (usd, day, usd, cap_usd)).rowcount > 0


def settle(database: Database, reserved_at: float, extra_usd: float) -> None:
    """Correct a reservation by what the refresh really cost."""
    with database.transaction(checked=False) as connection:
        query = "UPDATE refresh_spend SET usd = usd + ? WHERE day = ?"
        connection.execute(query, (extra_usd, int(reserved_at // DAY_SECONDS)))
