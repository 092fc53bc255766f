"""Deleting conversations: on request, or once they have been idle for long."""

from keepwarm.store import blobs
from keepwarm.store.database import Database


def forget(database: Database, conversation: str) -> int:
    """Returns how many requests it had."""
    with database.transaction() as connection:
        connection.execute(
            "DELETE FROM marks WHERE request IN (SELECT id FROM requests WHERE conversation = ?)", (conversation,)
        )
        count = connection.execute("DELETE FROM requests WHERE conversation = ?", (conversation,)).rowcount
        blobs.release(connection, conversation.encode())
    return count


def expire(database: Database, idle_since: float) -> int:
    """Returns how many conversations went."""
    idle = database.rows(
        "SELECT conversation FROM requests GROUP BY conversation HAVING MAX(started) < ?", (idle_since,)
    )
    return sum(forget(database, conversation) > 0 for (conversation,) in idle)
