"""Erasing the definitions and log entries that no conversation needs any longer.

Requests need the same lock, so the searching is done without it. What is found is then checked again and deleted, a
short batch at a time.
"""

from collections.abc import Sequence

from keepwarm.store import blobs
from keepwarm.store.base import Connection, Database, in_turns, slots
from keepwarm.store.versions.owners import IS_CONVERSATION, IS_SET, IS_TOOLBOX
from keepwarm.store.versions.recording import outdate_caches

_AT_ONCE = 100
_KEYS = {
    "toolbox_conversations": ("id",),
    "toolbox_steps": ("conversation", "app", "change"),
    "tool_owners": ("digest", "owner", "app"),
    "tool_set_members": ("owner", "app", "tool_set"),
}
_ABANDONED_STEP = """NOT EXISTS (SELECT 1 FROM toolbox_conversations c WHERE c.id = toolbox_steps.conversation)
    AND NOT EXISTS (SELECT 1 FROM toolbox_steps s WHERE s.conversation = toolbox_steps.conversation AND s.at >= ?)"""
# Who has had a version that an operator decided on is kept, since it settles who may be offered that version.
_IDLE_OWNER = f"""seen < ? AND refusal = '' AND NOT ({IS_SET})
    AND NOT EXISTS (SELECT 1 FROM tool_decisions d WHERE d.digest = tool_owners.digest)"""
_IDLE_MEMBER = """seen < ? AND NOT EXISTS (
    SELECT 1 FROM tool_owners s JOIN tool_decisions d ON d.digest = s.digest WHERE s.owner = tool_set)"""
_EMPTY_SET = f"{IS_SET} AND NOT EXISTS (SELECT 1 FROM tool_set_members m WHERE m.tool_set = tool_owners.owner)"
_ORPHANS = """SELECT DISTINCT conversation FROM tool_log l WHERE at < ? AND conversation <> ''
    AND NOT EXISTS (SELECT 1 FROM requests r WHERE r.conversation = l.conversation)
    AND NOT EXISTS (SELECT 1 FROM toolbox_conversations c WHERE c.id = l.conversation)"""
_UNLOGGED = f"""SELECT digest FROM tool_versions v
    WHERE NOT EXISTS (SELECT 1 FROM tool_log l WHERE l.digest = v.digest AND conversation <> '')
    AND NOT EXISTS (SELECT 1 FROM tool_owners o WHERE o.digest = v.digest
        AND {IS_TOOLBOX} AND NOT ({IS_CONVERSATION}) AND seen >= ?)"""


def prune(database: Database, forgotten: Sequence[str], idle_since: float = 0) -> None:
    """Drop what only these conversations, just deleted from the ledger, or nothing since `idle_since` needed.

    A version that an operator decided on stays, with that decision. Its text stays too when conversations merely
    expire, but not when one is forgotten on request. A version still in use keeps its first log entry.
    """
    _delete(database, "toolbox_conversations", "seen < ?", idle_since)
    _delete(database, "toolbox_steps", _ABANDONED_STEP, idle_since)
    for some in in_turns(filter(None, forgotten), _AT_ONCE):
        with database.transaction(exclusive=True) as connection:
            _drop_conversations(connection, some)
    for some in in_turns(database.column(_ORPHANS, (idle_since,)), _AT_ONCE):
        with database.transaction(exclusive=True) as connection:
            still = connection.execute(f"{_ORPHANS} AND conversation IN ({slots(some)})", (idle_since, *some))
            _drop_conversations(connection, _column(still.fetchall()))
    _delete(database, "tool_owners", _IDLE_OWNER, idle_since)
    _delete(database, "tool_set_members", _IDLE_MEMBER, idle_since)
    _delete(database, "tool_owners", _EMPTY_SET)
    with database.reading() as connection:
        unused = _unused(connection, idle_since)
    for some in in_turns(unused, _AT_ONCE):
        with database.transaction(exclusive=True) as connection:
            _drop_versions(connection, _unused(connection, idle_since, some), erases_decided=not idle_since)


def disown(database: Database, condition: str, *values: str) -> None:
    """Drop the record that these owners declared anything, also what others still use."""
    _delete(database, "tool_owners", condition, *values)
    _delete(database, "tool_set_members", condition, *values)
    _delete(database, "tool_owners", _EMPTY_SET)


def _delete(database: Database, table: str, condition: str, *values: object) -> None:
    keys = database.rows(f"SELECT {', '.join(_KEYS[table])} FROM {table} WHERE {condition}", values)
    has_key = " AND ".join(f"{column} = ?" for column in _KEYS[table])
    for some in in_turns(keys, _AT_ONCE):
        with database.transaction(exclusive=True) as connection:
            rows = [(*key, *values) for key in some]
            connection.executemany(f"DELETE FROM {table} WHERE {has_key} AND ({condition})", rows)
            outdate_caches(connection)


def _drop_conversations(connection: Connection, conversations: Sequence[str]) -> None:
    if not conversations:
        return
    theirs = f"IN ({slots(conversations)})"
    is_first = "id = (SELECT MIN(id) FROM tool_log first WHERE first.digest = tool_log.digest)"
    connection.execute(f"DELETE FROM toolbox_conversations WHERE id {theirs}", conversations)
    connection.execute(f"DELETE FROM toolbox_steps WHERE conversation {theirs}", conversations)
    connection.execute(
        f"UPDATE tool_log SET conversation = '' WHERE conversation {theirs} AND {is_first}", conversations
    )
    connection.execute(f"DELETE FROM tool_log WHERE conversation {theirs}", conversations)


def _unused(connection: Connection, idle_since: float, among: Sequence[str] = ()) -> list[str]:
    """The digests that no conversation and no toolbox's catalogue has."""
    query = f"{_UNLOGGED} AND digest IN ({slots(among)})" if among else _UNLOGGED
    digests = [*map(bytes.fromhex, _column(connection.execute(query, (idle_since, *among)).fetchall()))]
    # The ledger keeps each definition that a conversation declares under the same digest.
    in_ledger = {row[0] for row in blobs.rows_for(connection, "SELECT digest FROM blobs WHERE digest IN ({})", digests)}
    return [digest.hex() for digest in digests if digest not in in_ledger]


def _drop_versions(connection: Connection, digests: Sequence[str], *, erases_decided: bool) -> None:
    decided = _column(blobs.rows_for(connection, "SELECT digest FROM tool_decisions WHERE digest IN ({})", digests))
    if undecided := [digest for digest in digests if digest not in decided]:
        listed = f"IN ({slots(undecided)})"
        for table in ("tool_versions", "tool_owners", "tool_log", "tool_retired", "tool_successions"):
            connection.execute(f"DELETE FROM {table} WHERE digest {listed}", undecided)
        connection.execute(f"DELETE FROM tool_successions WHERE replaces {listed}", undecided)
    if decided and erases_decided:
        connection.execute(f"UPDATE tool_versions SET definition = '' WHERE digest IN ({slots(decided)})", decided)
    outdate_caches(connection)


def _column(rows: list[tuple[str]]) -> list[str]:
    return [value for (value,) in rows]
