"""Erasing the definitions and log entries that no conversation needs any longer."""

from collections.abc import Sequence

from keepwarm.store.database import Connection, Database
from keepwarm.store.versions.owners import CONVERSATION_OWNER, TOOLBOX_OWNER
from keepwarm.store.versions.recording import outdate_caches

_DECIDED = "digest IN (SELECT digest FROM tool_decisions)"


def prune(database: Database, forgotten: Sequence[str], idle_since: float = 0) -> None:
    """Drop what only these conversations, just deleted from the ledger, or nothing since `idle_since` needed.

    A version that an operator decided on stays, with that decision. Its text stays too when conversations merely
    expire, but not when one is forgotten on request. A version still in use keeps its first log entry.
    """
    with database.transaction(exclusive=True) as connection:
        _drop_conversations(connection, forgotten, idle_since)
        connection.execute(f"DELETE FROM tool_owners WHERE seen < ? AND refusal = '' AND NOT {_DECIDED}", (idle_since,))
        unused = _unused(connection, idle_since)
        undecided = [(digest,) for digest, decided in unused if not decided]
        for table in ("tool_versions", "tool_owners", "tool_log", "tool_retired"):
            connection.executemany(f"DELETE FROM {table} WHERE digest = ?", undecided)
        for column in ("digest", "replaces"):
            connection.executemany(f"DELETE FROM tool_successions WHERE {column} = ?", undecided)
        if not idle_since:
            erased = [(digest,) for digest, decided in unused if decided]
            connection.executemany("UPDATE tool_versions SET definition = '' WHERE digest = ?", erased)
            connection.executemany("UPDATE tool_owners SET seen = 0 WHERE digest = ?", erased)
        outdate_caches(connection)


def _drop_conversations(connection: Connection, forgotten: Sequence[str], idle_since: float) -> None:
    connection.execute("DELETE FROM toolbox_conversations WHERE seen < ?", (idle_since,))
    connection.execute(
        """DELETE FROM toolbox_steps WHERE conversation NOT IN (SELECT id FROM toolbox_conversations)
        AND conversation IN (SELECT conversation FROM toolbox_steps GROUP BY conversation HAVING MAX(at) < ?)""",
        (idle_since,),
    )
    orphans = connection.execute(
        """SELECT DISTINCT conversation FROM tool_log l WHERE at < ? AND conversation <> ''
        AND NOT EXISTS (SELECT 1 FROM requests r WHERE r.conversation = l.conversation)
        AND NOT EXISTS (SELECT 1 FROM toolbox_conversations c WHERE c.id = l.conversation)""",
        (idle_since,),
    ).fetchall()
    gone = [*orphans, *((conversation,) for conversation in forgotten if conversation)]
    first = "id = (SELECT MIN(id) FROM tool_log first WHERE first.digest = tool_log.digest)"
    connection.executemany("DELETE FROM toolbox_conversations WHERE id = ?", gone)
    connection.executemany("DELETE FROM toolbox_steps WHERE conversation = ?", gone)
    connection.executemany(f"UPDATE tool_log SET conversation = '' WHERE conversation = ? AND {first}", gone)
    connection.executemany("DELETE FROM tool_log WHERE conversation = ?", gone)


def _unused(connection: Connection, idle_since: float) -> list[tuple[str, bool]]:
    """The digests that no conversation and no toolbox's catalogue has, each with whether it was decided on."""
    candidates = connection.execute(
        f"""SELECT digest, {_DECIDED} FROM tool_versions v
        WHERE NOT EXISTS (SELECT 1 FROM tool_log l WHERE l.digest = v.digest AND conversation <> '')
        AND NOT EXISTS (SELECT 1 FROM tool_owners o WHERE o.digest = v.digest
            AND owner LIKE ? AND owner NOT LIKE ? AND seen >= ?)""",
        (TOOLBOX_OWNER + "%", CONVERSATION_OWNER + "%", idle_since),
    ).fetchall()
    # The ledger keeps each definition that a conversation declares under the same digest.
    in_ledger = "SELECT 1 FROM blobs WHERE digest = ?"
    return [row for row in candidates if not connection.execute(in_ledger, (bytes.fromhex(row[0]),)).fetchone()]
