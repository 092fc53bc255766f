"""Looking up versions, their log and the decisions. An empty `app` means every application."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from keepwarm.api.tools import Tool, read_tool
from keepwarm.errors import KeepwarmError
from keepwarm.store import blobs
from keepwarm.store.base import Database
from keepwarm.store.versions.owners import IN_RANGE, IS_TOOLBOX, Asker
from keepwarm.store.versions.sets import IS_MEMBER
from keepwarm.store.versions.terms import KINDS, Decision, Kind
from keepwarm.text import printable, shorten

_ENTRY = "l.at, l.name, v.version, l.digest, l.kinds, l.outcome, l.actor, l.reason, l.conversation, l.app"
_LOG = f"SELECT {_ENTRY} FROM tool_log l JOIN tool_versions v ON v.digest = l.digest"
_OWNERS = "SELECT 1 FROM tool_owners o WHERE o.digest = v.digest AND asked IN ('', o.app)"
_VERSIONS = f"""
    SELECT * FROM (
        SELECT name, version, digest, created, CASE
            WHEN verdict IN ('rejected', 'rolled back') THEN verdict
            WHEN EXISTS ({_OWNERS} AND o.refusal = 'hold') THEN 'held'
            WHEN verdict IS NOT NULL THEN verdict
            WHEN EXISTS ({_OWNERS} AND o.allowed = 1) THEN 'allowed'
            WHEN EXISTS ({_OWNERS} AND o.refusal = 'deny') THEN 'denied'
            ELSE 'lapsed' END AS status
        FROM (
            SELECT name, version, digest, created, asked, (
                SELECT verdict FROM tool_decisions d WHERE d.digest = t.digest AND (d.app = '' OR asked IN ('', d.app))
                ORDER BY d.app DESC LIMIT 1
            ) AS verdict FROM tool_versions t, (SELECT CAST(? AS TEXT) AS asked) AS question
        ) AS v WHERE asked = '' OR EXISTS ({_OWNERS})
    ) AS versions
"""
_STANDING = "o.digest, o.owner, o.allowed, o.refusal, o.kinds, o.read_only, o.code"


class Version(Struct, frozen=True):
    name: str
    version: int
    digest: str
    created: float
    status: str  # allowed, approved, held, denied, lapsed, rejected, or rolled back


class LogEntry(Struct, frozen=True):
    at: float
    name: str
    version: int
    digest: str
    change: str
    outcome: str
    by: str
    reason: str
    conversation: str
    app: str


class Repeats(NamedTuple):
    """Entries of the log that differ only in their time and conversation."""

    latest: LogEntry
    times: int
    conversations: int
    first_at: float


class Standing(NamedTuple):
    """What one owner has done with one definition."""

    digest: str
    owner: str
    allowed: bool
    refusal: str
    kinds: frozenset[Kind]
    read_only: bool
    code: str


def label(text: str) -> str:
    """Clients choose names, and PostgreSQL can neither hold a NUL nor index a long string."""
    return shorten(printable(text), 300)


def number(database: Database, name: str, digest: str) -> int | None:
    rows = database.rows("SELECT version FROM tool_versions WHERE digest = ? AND name = ?", (digest, label(name)))
    return int(rows[0][0]) if rows else None


def versions(database: Database, name: str | None = None, app: str = "") -> list[Version]:
    where, values = ("WHERE name = ?", [label(name)]) if name is not None else ("", [])
    return [Version(*row) for row in database.rows(f"{_VERSIONS} {where} ORDER BY name, version", [app, *values])]


def with_digest(database: Database, digest: str, app: str = "") -> Version | None:
    rows = database.rows(f"{_VERSIONS} WHERE digest = ?", (app, label(digest)))
    return Version(*rows[0]) if rows else None


def held(database: Database, app: str = "") -> list[Version]:
    # The first test lets the index of refusals narrow it down, however many versions there are.
    is_refused = "digest IN (SELECT digest FROM tool_owners WHERE refusal <> '')"
    rows = database.rows(f"{_VERSIONS} WHERE {is_refused} AND status = 'held' ORDER BY name, version", (app,))
    return [Version(*row) for row in rows]


def known_versions(database: Database, name: str, app: str = "") -> list[Version]:
    if known := versions(database, name, app):
        return known
    whose = f" of the application {label(app)}" if app else ""
    raise KeepwarmError(
        f"No tool named {label(name)}{whose} is in {database.name}. `keepwarm tools list` shows the names."
    )


def find(database: Database, name: str, version: int | None = None, app: str = "") -> Version:
    """That version, or else the one version that waits for an operator."""
    known = known_versions(database, name, app)
    found = [each for each in known if (each.status == "held" if version is None else each.version == version)]
    if len(found) == 1:
        return found[0]
    problem = f"has no version {version}" if version is not None else f"has {len(found) or 'no'} held versions"
    choices = ", ".join(f"{each.version} ({each.status})" for each in known[-20:])
    raise KeepwarmError(f"{label(name)} {problem}. Name one of its versions: {choices}.")


def applications(database: Database) -> dict[str, list[str]]:
    """The named applications that have declared each digest."""
    found: dict[str, list[str]] = {}
    for digest, app in database.rows("SELECT DISTINCT digest, app FROM tool_owners WHERE app <> '' ORDER BY app"):
        found.setdefault(digest, []).append(app)
    return found


def applications_of(database: Database, digest: str) -> list[str]:
    query = "SELECT DISTINCT app FROM tool_owners WHERE digest = ? AND app <> '' ORDER BY app"
    return database.column(query, (digest,))


def current(database: Database, app: str = "") -> dict[str, str]:
    """For each name, the digest that was put in force last and has not been taken back."""
    return dict(
        database.rows(
            """SELECT name, digest FROM tool_log WHERE id IN (
                SELECT MAX(id) FROM tool_log l
                WHERE outcome IN ('allowed', 'approved', 'restored') AND kinds <> 'remove'
                AND (? IN ('', l.app) OR (l.app = '' AND outcome <> 'allowed' AND EXISTS (
                    SELECT 1 FROM tool_owners o WHERE o.digest = l.digest AND o.app = ?)))
                AND COALESCE((SELECT verdict FROM tool_decisions d WHERE d.digest = l.digest AND d.app IN ('', l.app)
                    ORDER BY d.app DESC LIMIT 1), 'approved') = 'approved'
                GROUP BY name)""",
            (app, app),
        )
    )


def history(
    database: Database, name: str | None = None, *, conversation: str | None = None, app: str = "", limit: int = 1000
) -> list[LogEntry]:
    """The newest `limit` entries, oldest first."""
    asked = {"l.name": name, "l.conversation": conversation, "l.app": app or None}
    filters = {column: label(value) for column, value in asked.items() if value is not None}
    where = " AND ".join(f"{column} = ?" for column in filters) or "1 = 1"
    rows = database.rows(f"{_LOG} WHERE {where} ORDER BY l.id DESC LIMIT ?", [*filters.values(), limit])
    return [LogEntry(*row) for row in reversed(rows)]


def grouped_history(
    database: Database, app: str, since: float | None, until: float | None, limit: int
) -> list[Repeats]:
    """Newest first. An application's history includes what was decided for everyone on its versions."""
    is_theirs = """? IN ('', l.app) OR (l.app = '' AND l.kinds = ''
        AND EXISTS (SELECT 1 FROM tool_owners o WHERE o.digest = l.digest AND o.app = ?))"""
    rows = database.rows(
        f"""SELECT {_ENTRY}, times, conversations, first_at FROM (
            SELECT MAX(id) AS latest, COUNT(*) AS times, COUNT(DISTINCT NULLIF(conversation, '')) AS conversations,
                MIN(at) AS first_at
            FROM tool_log l WHERE ({is_theirs}) AND at >= ? AND at < ?
            GROUP BY digest, kinds, outcome, actor, reason, app
        ) AS alike JOIN tool_log l ON l.id = latest JOIN tool_versions v ON v.digest = l.digest
        ORDER BY latest DESC LIMIT ?""",
        (app, app, since or 0, math.inf if until is None else until, limit),
    )
    return [Repeats(LogEntry(*row[:-3]), *row[-3:]) for row in rows]


def allowed_by(database: Database, digest: str, conversation: str, *, until: float) -> LogEntry | None:
    """The entry that let this definition in: an operator's, or else a toolbox's, or else a client's."""
    rows = database.rows(
        f"""{_LOG} WHERE l.digest = ? AND l.at <= ? AND l.kinds <> 'remove'
        AND l.outcome IN ('allowed', 'approved', 'restored')
        ORDER BY l.outcome = 'allowed', l.actor = 'client', l.conversation <> ?, l.id DESC LIMIT 1""",
        (digest, until, conversation),
    )
    return LogEntry(*rows[0]) if rows else None


def why_held(database: Database, digest: str) -> LogEntry | None:
    rows = database.rows(f"{_LOG} WHERE l.digest = ? AND l.outcome = 'held' ORDER BY l.id DESC LIMIT 1", (digest,))
    return LogEntry(*rows[0]) if rows else None


def starts_to_write(database: Database, digest: str) -> bool:
    return bool(database.rows("SELECT 1 FROM tool_owners WHERE digest = ? AND kinds LIKE ?", (digest, "%write%")))


def definition(database: Database, digest: str) -> Tool | None:
    """None also for a version whose text was erased when its conversations were forgotten."""
    rows = database.rows("SELECT definition FROM tool_versions WHERE digest = ? AND definition <> ''", (digest,))
    return read_tool(rows[0][0].encode()) if rows else None


def epoch(database: Database) -> int:
    return database.number("SELECT epoch FROM tool_epoch")


def decisions(database: Database, app: str = "") -> dict[str, Decision]:
    """Those made for everyone, overridden by those made for `app`."""
    sql = "SELECT digest, verdict, may_write FROM tool_decisions WHERE app IN ('', ?) ORDER BY app"
    return {digest: Decision(verdict, bool(may_write)) for digest, verdict, may_write in database.rows(sql, (app,))}


def retired(database: Database) -> frozenset[str]:
    return frozenset(database.column("SELECT digest FROM tool_retired"))


def refused(database: Database, digests: Sequence[str]) -> set[str]:
    """Those of the definitions that are held or denied for anybody."""
    query = """SELECT digest FROM tool_versions v WHERE digest IN ({})
        AND EXISTS (SELECT 1 FROM tool_owners o WHERE o.digest = v.digest AND o.refusal <> '')"""
    with database.reading() as connection:
        return {digest for (digest,) in blobs.rows_for(connection, query, digests)}


def standing(database: Database, asker: Asker, digest: str) -> Standing | None:
    """The asker's own, or else a refusal that it shares with others of its account or its application."""
    query = f"SELECT {_STANDING} FROM tool_owners o WHERE o.digest = ?"
    if own := database.rows(f"{query} AND o.owner = ? AND o.app = ?", (digest, asker.owner, asker.app)):
        return _standing(*own[0])
    if database.rows(f"SELECT {IS_MEMBER}", (asker.owner, asker.app, digest))[0][0]:
        return Standing(digest, asker.owner, allowed=True, refusal="", kinds=frozenset(), read_only=False, code="")
    query += " AND o.refusal <> '' AND o.allowed = 0"
    shared = database.rows(f"{query} AND {IN_RANGE} LIMIT 1", (digest, *asker.account_range))
    if asker.app and not shared:
        shared = database.rows(f"{query} AND o.app = ? LIMIT 1", (digest, asker.app))
    return _standing(*shared[0]) if shared else None


def server_standings(database: Database, asker: Asker) -> dict[str, list[Standing]]:
    """By name and oldest first, all that an MCP server has listed, under any credentials."""
    rows = database.rows(
        f"""SELECT v.name, {_STANDING} FROM tool_owners o JOIN tool_versions v ON v.digest = o.digest
        WHERE {IN_RANGE} AND o.app IN ('', ?) ORDER BY o.seen, v.version""",
        (*asker.account_range, asker.app),
    )
    found: dict[str, list[Standing]] = {}
    for name, *row in rows:
        found.setdefault(name, []).append(_standing(*row))
    return found


def passed_a_toolbox(database: Database, app: str, digest: str) -> bool:
    sql = f"SELECT 1 FROM tool_owners WHERE digest = ? AND allowed = 1 AND app IN ('', ?) AND {IS_TOOLBOX} LIMIT 1"
    return bool(database.rows(sql, (digest, app)))


def _standing(digest: str, owner: str, allowed: int, refusal: str, kinds: str, read_only: int, code: str) -> Standing:
    known = frozenset(kind for kind in KINDS if kind in kinds.split(","))
    return Standing(digest, owner, bool(allowed), refusal, known, bool(read_only), code)
