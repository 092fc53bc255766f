"""Which version replaced which. Versions are related by this alone, never by sharing a name."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from keepwarm.api.tools import Tool, read_tool
from keepwarm.store.database import Connection, Database
from keepwarm.store.versions.owners import (
    CONVERSATION_OWNER,
    Asker,
    Earlier,
    has_values_of_its_own,
    is_named_user,
    may_stand_in,
)
from keepwarm.store.versions.reading import Version, decisions, definition, label, versions

_FARTHEST = 200  # versions to look back through, which bounds the work of one request


class Succession(NamedTuple):
    digest: str
    replaces: str
    app: str
    witnessed: int


def links(database: Database, name: str, app: str = "") -> list[Succession]:
    """Those of `app` include the ones from before it was named, between versions that it has."""
    rows = database.rows(
        """SELECT s.digest, s.replaces, s.app, s.witnessed FROM tool_successions s
        JOIN tool_versions v ON v.digest = s.digest JOIN tool_versions w ON w.digest = s.replaces
        WHERE v.name = ? AND (s.app = '' OR ? IN ('', s.app)) ORDER BY s.witnessed, w.version""",
        (label(name), app),
    )
    theirs = {each.digest for each in versions(database, name, app)}
    return [link for link in map(Succession._make, rows) if {link.digest, link.replaces} <= theirs]


def reachable(start: str, pairs: Iterable[tuple[str, str]]) -> set[str]:
    """`start`, and all that the pairs lead to from it."""
    onward: dict[str, list[str]] = {}
    for source, target in pairs:
        onward.setdefault(source, []).append(target)
    found, waiting = {start}, [start]
    while waiting:
        fresh = set(onward.get(waiting.pop(), ())) - found
        found |= fresh
        waiting += fresh
    return found


def predecessor(database: Database, version: Version, app: str = "") -> Version | None:
    """The nearest version that this one replaced, and that has not been taken back."""
    with database.reading() as connection:
        earlier = [digest for digest, _ in _ancestors(connection, version.digest, app)]
    known = {each.digest: each for each in versions(database, version.name, app)} if earlier else {}
    candidates = (known[digest] for digest in earlier if digest in known)
    # A version is also held while its server wants it to write, and it is then still the one in force.
    return next((each for each in candidates if each.status in ("allowed", "approved", "held")), None)


def stand_in(database: Database, asker: Asker, refused: Tool) -> Tool | None:
    """The nearest version that `refused` replaced, that has not been taken back, and that the asker may see."""
    with database.reading() as connection:
        ancestors = list(_ancestors(connection, refused.digest, asker.app))
    decided = decisions(database, asker.app) if ancestors else {}
    for digest, witnessed in ancestors:
        decision = decided.get(digest)
        if (decision and decision.withdraws) or not (tool := definition(database, digest)):
            continue
        owners = database.rows(
            """SELECT owner FROM tool_owners WHERE digest = ? AND allowed = 1
            AND (app = ? OR (app = '' AND owner = ?)) ORDER BY owner = ? DESC, owner LIKE ? DESC LIMIT 20""",
            (digest, asker.app, asker.owner, asker.owner, f"{asker.account}-%"),
        )
        [(came_first, in_conversation)] = database.rows(
            """SELECT (SELECT version FROM tool_versions WHERE digest = ?)
                < (SELECT version FROM tool_versions WHERE digest = ?),
            EXISTS (SELECT 1 FROM tool_log WHERE conversation = ? AND conversation <> '' AND name = ?
                AND (replaces = ? OR (digest = ? AND outcome = 'allowed')))""",
            (digest, refused.digest, label(asker.conversation), label(refused.name), digest, digest),
        )
        with database.reading() as connection:
            personal = is_a_conversations_own(connection, digest)
        names = [*{owner for (owner,) in owners}]
        earlier = Earlier(tool, witnessed, bool(decision), came_first, personal, in_conversation, names)
        if may_stand_in(earlier, refused, asker):
            return tool
    return None


def is_a_conversations_own(connection: Connection, digest: str) -> bool:
    sql = "SELECT 1 FROM tool_owners WHERE digest = ? AND owner LIKE ? LIMIT 1"
    return connection.execute(sql, (digest, CONVERSATION_OWNER + "%")).fetchone() is not None


def link(connection: Connection, digest: str, replaces: str, app: str, *, witnessed: bool) -> bool:
    """Record a replacement, and say whether it is news. Going back to an earlier version is none."""
    if any(earlier == digest for earlier, _ in _ancestors(connection, replaces, app)):
        return False
    cursor = connection.execute(
        """INSERT INTO tool_successions VALUES (?, ?, ?, ?) ON CONFLICT (digest, replaces, app)
        DO UPDATE SET witnessed = 1 WHERE tool_successions.witnessed < excluded.witnessed""",
        (digest, replaces, app, int(witnessed)),
    )
    return cursor.rowcount > 0


def deployed_over(connection: Connection, tool: Tool, asker: Asker) -> str:
    """The digest that a definition replaces by being new to a named application, if any.

    One user's own definition is replaced by nobody else's, and neither is one that lists values of its own.
    """
    rows = connection.execute(
        """SELECT v.digest, v.definition, MIN(o.owner), MAX(o.owner) FROM tool_versions v
        JOIN tool_owners o ON o.digest = v.digest AND o.app = ? AND o.allowed = 1
        WHERE v.name = ? AND v.digest <> ? AND v.definition <> ''
        GROUP BY v.digest, v.definition, v.version ORDER BY v.version DESC LIMIT 1""",
        (asker.app, label(tool.name), tool.digest),
    ).fetchall()
    for digest, text, first, last in rows:
        is_anothers = first == last != asker.owner and is_named_user(first)
        is_anothers |= is_a_conversations_own(connection, digest)
        if not (is_anothers or has_values_of_its_own(read_tool(text.encode()), tool)):
            return str(digest)
    return ""


def _ancestors(connection: Connection, digest: str, app: str) -> Iterator[tuple[str, bool]]:
    """Nearest first, each with whether every step to it was witnessed."""
    seen, found = {digest}, [(digest, True)]
    for later, proven in islice(found, _FARTHEST):
        rows = connection.execute(
            f"""SELECT s.replaces, s.witnessed FROM tool_successions s JOIN tool_versions v ON v.digest = s.replaces
            WHERE s.digest = ? AND (s.app = '' OR ? IN ('', s.app))
            ORDER BY s.witnessed DESC, v.version DESC LIMIT {_FARTHEST}""",
            (later, app),
        ).fetchall()
        for earlier, witnessed in rows:
            if earlier not in seen and len(found) <= _FARTHEST:
                seen.add(earlier)
                found.append((earlier, proven and bool(witnessed)))
                yield found[-1]
