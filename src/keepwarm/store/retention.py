"""Deleting conversations: on request, or once they have been idle for long."""

import math
import time
from collections.abc import Iterator, Sequence

from keepwarm.api.limits import DAY_SECONDS
from keepwarm.store import blobs, histories, totals, versions
from keepwarm.store.base import Database, in_turns, slots

_ROWS_AT_ONCE = 500
_CONVERSATIONS_AT_ONCE = 50
_UNSCRUBBED = "unscrubbed"  # the row of `chores` that is there from a deletion until a thorough scrub
_KEEP = "keep "  # begins the name of a row of `chores` that says when some process last had that retention
_NOTE = "INSERT INTO chores (name, began) VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET began = excluded.began"
_NOTED_EVERY_SECONDS = 3600
_OUTDATED_SECONDS = 7 * DAY_SECONDS


def forget(database: Database, *conversations: str) -> int:
    """Returns how many requests they had. `Database.scrub` then clears what the files still hold of them."""
    count = 0
    for some in in_turns(conversations, _CONVERSATIONS_AT_ONCE):
        count += sum(_delete(database, some, math.inf).values())
    versions.prune(database, conversations)
    with database.transaction() as connection:  # so that a dashboard drops what it has worked out from them
        connection.execute(_NOTE, ("forget", time.time()))
    return count


def expire(database: Database, idle_since: float) -> int:
    """Returns how many conversations went."""
    gone: list[str] = []
    for some in in_turns(_with_old_requests(database, idle_since), _CONVERSATIONS_AT_ONCE):
        gone += _delete(database, some, idle_since)
    versions.prune(database, gone, idle_since)
    return len(gone)


def agree(database: Database, seconds: float, now: float, *, is_default: bool) -> float:
    """Note this process's retention, and return the longest among the processes that use the store.

    One that no process has had for a week is dropped, but never in favour of the default, which nobody chose.
    """
    name = f"{_KEEP}{float(seconds)}"
    noted = dict(database.rows("SELECT name, began FROM chores WHERE name LIKE ?", (_KEEP + "%",)))
    if now - noted.get(name, -math.inf) >= _NOTED_EVERY_SECONDS:
        with database.transaction() as connection:
            connection.execute(_NOTE, (name, now))
            if not is_default:
                connection.execute(
                    "DELETE FROM chores WHERE name LIKE ? AND began < ?", (_KEEP + "%", now - _OUTDATED_SECONDS)
                )
    return max([seconds, *(float(each.removeprefix(_KEEP)) for each in noted)])


def claim(database: Database, now: float, every: float) -> bool:
    """True for one process in each period, however many share the store and however often they start."""
    due = "name = 'retention' AND ABS(began - ?) >= ?"
    if not database.rows(f"SELECT 1 FROM chores WHERE {due}", (now, every)):
        return False
    with database.transaction() as connection:
        return connection.execute(f"UPDATE chores SET began = ? WHERE {due}", (now, now, every)).rowcount > 0


def scrub(database: Database) -> bool:
    """Clear what has expired out of the files, even if the process that deleted it was killed. False if not all is."""
    owed = database.rows("SELECT began FROM chores WHERE name = ?", (_UNSCRUBBED,))
    if not database.scrub(thorough=bool(owed)):
        return False
    if owed:
        with database.transaction() as connection:
            connection.execute("DELETE FROM chores WHERE name = ? AND began = ?", (_UNSCRUBBED, owed[0][0]))
    return True


def _with_old_requests(database: Database, before: float) -> Iterator[str]:
    """It goes by the requests' times. Their ids need not follow those, since a replica's clock can be wrong."""
    query = f"""SELECT conversation, started, id FROM requests WHERE (started, id) > (?, ?) AND started < ?
        ORDER BY started, id LIMIT {_ROWS_AT_ONCE}"""
    last = (-math.inf, 0)
    while rows := database.rows(query, (*last, before)):
        yield from dict.fromkeys(conversation for conversation, _, _ in rows)
        last = rows[-1][1:]


def _delete(database: Database, conversations: Sequence[str], idle_since: float) -> dict[str, int]:
    """Idleness is judged under the lock that a new request takes too. Returns the requests deleted of each."""
    with database.transaction() as connection:
        for conversation in sorted(conversations):  # In one order, so that two of these cannot deadlock.
            database.lock(connection, conversation)
        idle = dict(
            connection.execute(
                f"""SELECT conversation, COUNT(*) FROM requests WHERE conversation IN ({slots(conversations)})
                GROUP BY conversation HAVING MAX(started) < ?""",
                (*conversations, idle_since),
            ).fetchall()
        )
        if idle:
            theirs = f"FROM requests WHERE conversation IN ({slots(idle)})"
            totals.drop_conversations(database, connection, [*idle])
            connection.execute(f"DELETE FROM marks WHERE request IN (SELECT id {theirs})", [*idle])
            connection.execute(f"DELETE {theirs}", [*idle])
            histories.delete(connection, idle)
            database.lock(connection, blobs.LOCK)
            blobs.release(connection, [conversation.encode() for conversation in idle])
            connection.execute(_NOTE, (_UNSCRUBBED, time.time()))
    return idle
