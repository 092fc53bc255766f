"""Recording at one stroke that a client has declared tools which others have had before.

Such tools form a set, which has a row in `tool_owners` for each of them. A client then needs just one row, as a member
of the set. Whatever is particular to a client, such as a new definition or a refusal, gets a row of its own.
"""

import time
from collections.abc import Sequence
from hashlib import sha256

from keepwarm.store.base import EXCLUSIVE, Database, slots
from keepwarm.store.versions.owners import IN_RANGE, IS_CONVERSATION, IS_SET, SET_OWNER, Asker
from keepwarm.store.versions.terms import RENEW_SECONDS

_TOOLS_AT_ONCE = 2000
# A client that picks other tools for each conversation would make sets without end. Rows of its own are then fewer.
_MOST_FRESH_SETS = 16

# Whether an owner has had a definition through a set. Its parameters are the owner, the application and the digest.
IS_MEMBER = """EXISTS (SELECT 1 FROM tool_set_members m WHERE m.owner = ? AND m.app = ?
    AND EXISTS (SELECT 1 FROM tool_owners s WHERE s.digest = ? AND s.owner = m.tool_set AND s.app = m.app))"""


def declare(database: Database, asker: Asker, digests: Sequence[str]) -> set[str]:
    """Note that a conversation began with these allowed definitions. Returns those that need a row of their own."""
    left: set[str] = set()
    for start in range(0, len(digests), _TOOLS_AT_ONCE):
        left |= _declare(database, asker, digests[start : start + _TOOLS_AT_ONCE])
    return left


def clients(database: Database, digest: str, app: str, among: tuple[str, str]) -> list[str]:
    """Up to two of the clients, in that range of owners, that have had a definition in force."""
    theirs = "digest = ? AND app = ? AND allowed = 1"
    return database.column(
        f"""SELECT owner FROM (
            SELECT owner FROM tool_owners WHERE {theirs} AND {IN_RANGE} AND owner NOT LIKE 'tool%' LIMIT 2
        ) AS by_themselves UNION SELECT owner FROM (
            SELECT DISTINCT owner FROM tool_set_members WHERE {IN_RANGE}
            AND tool_set IN (SELECT owner FROM tool_owners WHERE {theirs} AND {IS_SET}) LIMIT 2
        ) AS as_members LIMIT 2""",
        (digest, app, *among, *among, digest, app),
    )


def _declare(database: Database, asker: Asker, digests: Sequence[str]) -> set[str]:
    fresh_since = time.time() - RENEW_SECONDS
    query = "SELECT tool_set FROM tool_set_members WHERE owner = ? AND app = ? AND seen > ?"
    fresh_sets = database.column(query, (asker.owner, asker.app, fresh_since))
    holders = [asker.owner, *fresh_sets]
    of_the_app = "SELECT 1 FROM tool_owners o WHERE o.digest = v.digest AND o.app = ?"
    rows = database.rows(
        f"""SELECT digest, CASE
            WHEN EXISTS ({of_the_app} AND o.owner = ? AND (o.allowed = 0 OR o.refusal <> '')) THEN 'particular'
            WHEN EXISTS ({of_the_app} AND o.owner IN ({slots(holders)}) AND (o.seen > ? OR {IS_SET})) THEN 'noted'
            WHEN EXISTS (SELECT 1 FROM tool_owners o WHERE o.digest = v.digest AND {IS_CONVERSATION}) THEN 'particular'
            WHEN EXISTS ({of_the_app} AND o.allowed = 1 AND o.owner <> ?) THEN 'common'
            ELSE 'particular' END
        FROM tool_versions v WHERE digest IN ({slots(digests)}) AND definition <> ''""",
        (asker.app, asker.owner, asker.app, *holders, fresh_since, asker.app, asker.owner, *digests),
    )
    left = set(digests) - {digest for digest, state in rows if state == "noted"}
    common = sorted(digest for digest, state in rows if state == "common")
    if not common or len(fresh_sets) >= _MOST_FRESH_SETS:
        return left
    _join(database, asker, common)
    return left.difference(common)


def _join(database: Database, asker: Asker, digests: list[str]) -> None:
    name = SET_OWNER + sha256(" ".join([asker.app, *digests]).encode()).hexdigest()[:24]
    with database.transaction() as connection:
        # Clients do not wait for one another here. The lock only keeps pruning from taking the set meanwhile.
        database.lock(connection, EXCLUSIVE, shared=True)
        connection.execute(
            f"""INSERT INTO tool_owners (digest, owner, app, allowed, refusal, kinds, read_only, seen, code)
            SELECT digest, ?, ?, 1, '', '', 0, ?, '' FROM tool_versions
            WHERE digest IN ({slots(digests)}) ORDER BY digest ON CONFLICT DO NOTHING""",
            (name, asker.app, time.time(), *digests),
        )
        connection.execute(
            """INSERT INTO tool_set_members (owner, app, tool_set, seen) VALUES (?, ?, ?, ?)
            ON CONFLICT (owner, app, tool_set) DO UPDATE SET seen = excluded.seen""",
            (asker.owner, asker.app, name, time.time()),
        )
