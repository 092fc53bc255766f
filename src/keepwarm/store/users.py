"""Finding what the store holds of one named user, whom it knows only by a hash that differs for each upstream."""

from collections.abc import Collection

from keepwarm.store import blobs, versions
from keepwarm.store.base import Database, slots
from keepwarm.store.versions.owners import IS_CONVERSATION, IS_SET

_UPSTREAM = "upstream "  # begins the name of a row of `secrets`


def note_upstream(database: Database, secret: bytes) -> None:
    """The upstream's secret is kept in place of its URL, which may hold a password."""
    name = _UPSTREAM + blobs.leaf(secret).digest.hex()[:16]
    if not database.rows("SELECT 1 FROM secrets WHERE name = ?", (name,)):
        with database.transaction() as connection:
            connection.execute(
                "INSERT INTO secrets (name, secret) VALUES (?, ?) ON CONFLICT DO NOTHING", (name, secret)
            )


def upstream_secrets(database: Database) -> list[bytes]:
    return database.column("SELECT secret FROM secrets WHERE name LIKE ?", (_UPSTREAM + "%",))


def conversations(database: Database, hashes: Collection[int]) -> list[str]:
    query = f"SELECT DISTINCT conversation FROM requests WHERE user_id IN ({slots(hashes)})"
    return sorted(database.column(query, [*hashes]))


def conversations_outside_the_ledger(database: Database, hashes: Collection[int]) -> list[str]:
    """Those of a batch or of a toolbox. One is the user's if it has logged a tool that no other client has declared.

    A toolbox's conversation counts only if it added that tool for itself, and no other conversation did.
    """
    theirs, owners = _owned_by(hashes)
    query = f"""
        SELECT DISTINCT l.conversation FROM tool_log l WHERE l.conversation <> ''
        AND l.digest IN (SELECT digest FROM tool_owners WHERE {theirs})
        AND NOT EXISTS (SELECT 1 FROM requests r WHERE r.conversation = l.conversation)
        AND NOT EXISTS (SELECT 1 FROM tool_owners o WHERE o.digest = l.digest
            AND NOT ({theirs}) AND NOT ({IS_CONVERSATION})
            AND (NOT ({IS_SET}) OR EXISTS (
                SELECT 1 FROM tool_set_members WHERE tool_set = o.owner AND NOT ({theirs}))))
        AND (l.actor = 'client' OR NOT EXISTS (SELECT 1 FROM tool_log other WHERE other.digest = l.digest
            AND other.actor <> 'client' AND other.conversation NOT IN ('', l.conversation)))"""
    return database.column(query, owners * 3)


def disown_tools(database: Database, hashes: Collection[int]) -> None:
    theirs, owners = _owned_by(hashes)
    versions.disown(database, theirs, *owners)


def latest_conversation(database: Database, owner: str) -> str | None:
    """The way to point an operator at a client, whom the store knows only by hashes."""
    credential, _, user = owner.rpartition("-")
    query = "SELECT conversation FROM requests WHERE credential = ? AND user_id = ? ORDER BY started DESC LIMIT 1"
    rows = database.rows(query, (int(credential, 16), int(user, 16)))
    return str(rows[0][0]) if rows else None


def named_without_upstream(database: Database) -> int:
    """How many requests of named users were stored by release 0.1.0, which kept no note of its upstreams."""
    return database.number("SELECT COUNT(*) FROM requests WHERE app = 0 AND user_id <> 0 AND state IS NOT NULL")


def _owned_by(hashes: Collection[int]) -> tuple[str, list[str]]:
    return " OR ".join(["owner LIKE ?"] * len(hashes)), [f"%-{user:x}" for user in hashes]
