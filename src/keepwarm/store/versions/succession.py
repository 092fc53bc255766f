"""Which version replaced which. Versions are related by this alone, never by sharing a name."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from keepwarm.api.tools import Tool, read_tool
from keepwarm.store.base import Connection, Cursor, Database
from keepwarm.store.versions import sets
from keepwarm.store.versions.owners import (
    EVERYONE,
    IS_CONVERSATION,
    IS_TOOLBOX,
    Asker,
    Earlier,
    has_values_of_its_own,
    is_named_user,
    may_stand_in,
)
from keepwarm.store.versions.reading import Version, definition, label, standing, versions
from keepwarm.store.versions.terms import Decision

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
    earlier = [digest for digest, _ in _ancestors(database, version.digest, app)]
    known = {each.digest: each for each in versions(database, version.name, app)} if earlier else {}
    candidates = (known[digest] for digest in earlier if digest in known)
    # A version is also held while its server wants it to write, and it is then still the one in force.
    return next((each for each in candidates if each.status in ("allowed", "approved", "held")), None)


def successors(database: Database, version: Version, app: str = "") -> list[Version]:
    """The versions that replaced this one, directly or through others, oldest first."""
    pairs = ((link.replaces, link.digest) for link in links(database, version.name, app))
    later = reachable(version.digest, pairs) - {version.digest}
    return [each for each in versions(database, version.name, app) if each.digest in later] if later else []


def stand_in(database: Database, decided: Mapping[str, Decision], asker: Asker, refused: Tool) -> Tool | None:
    """The nearest version that `refused` replaced, that has not been taken back, and that the asker may see."""
    for digest, witnessed in _ancestors(database, refused.digest, asker.app):
        decision = decided.get(digest)
        if (decision and decision.withdraws) or not (tool := definition(database, digest)):
            continue
        if may_stand_in(_as_earlier(database, tool, refused, asker, witnessed, bool(decision)), refused, asker):
            return tool
    return None


def _as_earlier(
    database: Database, tool: Tool, refused: Tool, asker: Asker, witnessed: bool, restored: bool
) -> Earlier:
    digest = tool.digest
    [(came_first, personal, in_conversation)] = database.rows(
        f"""SELECT (SELECT version FROM tool_versions WHERE digest = ?)
            < (SELECT version FROM tool_versions WHERE digest = ?),
        EXISTS (SELECT 1 FROM tool_owners WHERE digest = ? AND {IS_CONVERSATION}),
        EXISTS (SELECT 1 FROM tool_log WHERE conversation = ? AND conversation <> '' AND name = ?
            AND (replaces = ? OR (digest = ? AND outcome = 'allowed')))""",
        (digest, refused.digest, digest, label(asker.conversation), label(refused.name), digest, digest),
    )
    # What the asker had before its application was named counts too.
    standings = (standing(database, asker._replace(app=app), digest) for app in {asker.app, ""})
    had_it = any(each and each.allowed for each in standings)
    clients = sets.clients(database, digest, asker.app, EVERYONE if asker.app else asker.account_range)
    return Earlier(tool, witnessed, restored, came_first, personal, in_conversation, had_it, clients)


def link(connection: Connection, digest: str, replaces: str, app: str, *, witnessed: bool) -> Cursor:
    """Record a replacement. Going back to an earlier version is none. The cursor counts a row if it was news."""
    return connection.execute(
        f"""INSERT INTO tool_successions (digest, replaces, app, witnessed) SELECT ?, ?, ?, ?
        WHERE NOT EXISTS (SELECT 1 FROM tool_successions WHERE replaces = ?) OR ? NOT IN (
            WITH RECURSIVE earlier (digest) AS (
                SELECT CAST(? AS TEXT) UNION SELECT s.replaces FROM earlier JOIN tool_successions s
                ON s.digest = earlier.digest AND (s.app = '' OR ? IN ('', s.app))
            ) SELECT digest FROM earlier LIMIT {_FARTHEST}
        ) ON CONFLICT (digest, replaces, app)
        DO UPDATE SET witnessed = 1 WHERE tool_successions.witnessed < excluded.witnessed""",
        (digest, replaces, app, int(witnessed), digest, digest, replaces, app),
    )


def deployed_over(database: Database, tool: Tool, asker: Asker) -> str:
    """The digest that a definition replaces by being new to a named application, if it is and if there is any.

    One user's own definition is replaced by nobody else's, and neither is one that lists values of its own.
    """
    owners = "SELECT 1 FROM tool_owners o WHERE o.digest = v.digest"
    rows = database.rows(
        f"""SELECT digest, definition, EXISTS ({owners} AND {IS_CONVERSATION}),
            EXISTS ({owners} AND app = ? AND allowed = 1 AND {IS_TOOLBOX})
        FROM tool_versions v WHERE NOT EXISTS (SELECT 1 FROM tool_owners WHERE digest = ? AND app = ?)
        AND name = ? AND definition <> '' AND EXISTS ({owners} AND app = ? AND allowed = 1)
        ORDER BY version DESC LIMIT 1""",
        (asker.app, tool.digest, asker.app, label(tool.name), asker.app),
    )
    if not rows:
        return ""
    digest, text, is_a_conversations, is_a_toolboxes = rows[0]
    clients = sets.clients(database, digest, asker.app, EVERYONE)
    is_one_users = len(clients) == 1 and is_named_user(clients[0]) and not is_a_toolboxes
    is_anothers = is_a_conversations or (is_one_users and clients != [asker.owner])
    return "" if is_anothers or has_values_of_its_own(read_tool(text.encode()), tool) else str(digest)


def _ancestors(database: Database, digest: str, app: str) -> Iterator[tuple[str, bool]]:
    """Nearest first, each with whether every step to it was witnessed."""
    seen, found = {digest}, [(digest, True)]
    for later, proven in islice(found, _FARTHEST):
        rows = database.rows(
            f"""SELECT s.replaces, s.witnessed FROM tool_successions s JOIN tool_versions v ON v.digest = s.replaces
            WHERE s.digest = ? AND (s.app = '' OR ? IN ('', s.app))
            ORDER BY s.witnessed DESC, v.version DESC LIMIT {_FARTHEST}""",
            (later, app),
        )
        for earlier, witnessed in rows:
            if earlier not in seen and len(found) <= _FARTHEST:
                seen.add(earlier)
                found.append((earlier, proven and bool(witnessed)))
                yield found[-1]
