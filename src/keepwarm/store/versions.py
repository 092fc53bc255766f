"""Tool versions, their log, and what operators decided. docs/governance.md describes the model."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from keepwarm.core.policy import KINDS, Action, Decision, Kind
from keepwarm.core.text import printable, shorten
from keepwarm.core.tools import Tool, read_tool
from keepwarm.errors import KeepwarmError
from keepwarm.store.database import Connection, Database

TOOLBOX_OWNER = "toolbox:"  # starts the owner of every definition that a Toolbox records
RENEW_SECONDS = 43_200  # how often retention is told that something unchanged is still in use

_OUTCOMES = {"allow": "allowed", "hold": "held", "deny": "denied"}
_LOG = """
    SELECT l.at, l.name, v.version, l.digest, l.kinds, l.outcome, l.actor, l.reason, l.conversation
    FROM tool_log l JOIN tool_versions v ON v.digest = l.digest
"""
_VERSIONS = """
    SELECT * FROM (
        SELECT v.name, v.version, v.digest, v.created, CASE
            WHEN d.verdict IN ('rejected', 'rolled back') THEN d.verdict
            WHEN EXISTS (SELECT 1 FROM tool_owners o WHERE o.digest = v.digest AND o.refusal = 'hold') THEN 'held'
            WHEN d.verdict IS NOT NULL THEN d.verdict
            WHEN EXISTS (SELECT 1 FROM tool_owners o WHERE o.digest = v.digest AND o.allowed = 1) THEN 'allowed'
            WHEN EXISTS (SELECT 1 FROM tool_owners o WHERE o.digest = v.digest AND o.refusal = 'deny') THEN 'denied'
            ELSE 'lapsed' END AS status
        FROM tool_versions v LEFT JOIN tool_decisions d ON d.digest = v.digest
    ) AS versions
"""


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


class Event(NamedTuple):
    """A change to record. `kinds` may also be `remove` or `rollback`."""

    tool: Tool
    owner: str
    kinds: Iterable[str]
    action: Action
    by: str
    reason: str = ""
    conversation: str = ""
    routine: bool = False  # worth a log row only if it is news for this owner


class Standing(NamedTuple):
    """What one owner has done with one definition."""

    allowed: bool
    refusal: str
    kinds: frozenset[Kind]
    seen: float


def number(database: Database, name: str, digest: str) -> int | None:
    rows = database.rows("SELECT version FROM tool_versions WHERE digest = ? AND name = ?", (digest, _label(name)))
    return int(rows[0][0]) if rows else None


def versions(database: Database, name: str | None = None) -> list[Version]:
    where, values = ("WHERE name = ?", [_label(name)]) if name is not None else ("", [])
    return [Version(*row) for row in database.rows(f"{_VERSIONS} {where} ORDER BY name, version", values)]


def held(database: Database) -> list[Version]:
    return [Version(*row) for row in database.rows(f"{_VERSIONS} WHERE status = 'held' ORDER BY name, version")]


def current(database: Database) -> dict[str, str]:
    """For each name, the digest that was put in force last, by anyone, and has not been taken back."""
    return dict(
        database.rows(
            """SELECT name, digest FROM tool_log WHERE id IN (
                SELECT MAX(id) FROM tool_log
                WHERE outcome IN ('allowed', 'approved', 'restored') AND kinds <> 'remove'
                AND digest NOT IN (SELECT digest FROM tool_decisions WHERE verdict <> 'approved') GROUP BY name)"""
        )
    )


def history(
    database: Database, name: str | None = None, *, conversation: str | None = None, limit: int = 1000
) -> list[LogEntry]:
    """The newest `limit` entries, oldest first."""
    filters = {k: _label(v) for k, v in {"l.name": name, "l.conversation": conversation}.items() if v is not None}
    where = " AND ".join(f"{column} = ?" for column in filters) or "1 = 1"
    rows = database.rows(f"{_LOG} WHERE {where} ORDER BY l.id DESC LIMIT ?", [*filters.values(), limit])
    return [LogEntry(*row) for row in reversed(rows)]


def allowed_by(database: Database, digest: str, conversation: str, *, until: float) -> LogEntry | None:
    """The entry that let this definition in: an operator's, or else a toolbox's, or else a client's."""
    rows = database.rows(
        f"""{_LOG} WHERE l.digest = ? AND l.at <= ? AND l.kinds <> 'remove'
        AND l.outcome IN ('allowed', 'approved', 'restored')
        ORDER BY l.outcome = 'allowed', l.actor = 'client', l.conversation <> ?, l.id DESC LIMIT 1""",
        (digest, until, conversation),
    )
    return LogEntry(*rows[0]) if rows else None


def predecessor(database: Database, version: Version) -> Version | None:
    """The version that this one's owners had in force before it."""
    known = versions(database, version.name)
    owners = database.rows("SELECT owner FROM tool_owners WHERE digest = ?", (version.digest,))
    theirs = _declared_by(database, known, {owner for (owner,) in owners})
    earlier = [each for each in theirs if each.version < version.version and each.status in ("allowed", "approved")]
    return earlier[-1] if earlier else None


def starts_to_write(database: Database, digest: str) -> bool:
    return bool(database.rows("SELECT 1 FROM tool_owners WHERE digest = ? AND kinds LIKE ?", (digest, "%write%")))


def definition(database: Database, digest: str) -> Tool | None:
    rows = database.rows("SELECT definition FROM tool_versions WHERE digest = ?", (digest,))
    return read_tool(rows[0][0].encode()) if rows else None


def epoch(database: Database) -> int:
    return int(database.rows("SELECT epoch FROM tool_epoch")[0][0])


def decisions(database: Database) -> dict[str, Decision]:
    rows = database.rows("SELECT digest, verdict, may_write FROM tool_decisions")
    return {digest: Decision(verdict, bool(may_write)) for digest, verdict, may_write in rows}


def retired(database: Database) -> frozenset[str]:
    return frozenset(digest for (digest,) in database.rows("SELECT digest FROM tool_retired"))


def standing(database: Database, owner: str, digest: str) -> Standing | None:
    rows = database.rows(
        "SELECT allowed, refusal, kinds, seen FROM tool_owners WHERE digest = ? AND owner = ?", (digest, owner)
    )
    if not rows:
        return None
    allowed, refusal, kinds, seen = rows[0]
    return Standing(bool(allowed), refusal, frozenset(kind for kind in KINDS if kind in kinds.split(",")), seen)


def passed_a_toolbox(database: Database, digest: str) -> bool:
    sql = "SELECT 1 FROM tool_owners WHERE digest = ? AND allowed = 1 AND owner LIKE ?"
    return bool(database.rows(sql, (digest, TOOLBOX_OWNER + "%")))


def stand_in(database: Database, owner: str, digest: str) -> Tool | None:
    """The newest version, up to this one, that `owner` has had in force and that nobody has taken back."""
    rows = database.rows(
        """SELECT v.definition FROM tool_versions this
        JOIN tool_versions v ON v.name = this.name AND v.version <= this.version
        JOIN tool_owners o ON o.digest = v.digest AND o.owner = ? AND o.allowed = 1
        WHERE this.digest = ? AND v.digest NOT IN (SELECT digest FROM tool_decisions WHERE verdict <> 'approved')
        ORDER BY v.version DESC LIMIT 1""",
        (owner, digest),
    )
    return read_tool(rows[0][0].encode()) if rows else None


def record(database: Database, events: Sequence[Event]) -> list[Event]:
    """Number new definitions and log each event, unless it repeats the last. Returns those that were logged."""
    with database.transaction(exclusive=True) as connection:
        return [event for event in events if _record(connection, event)]


def retire(database: Database, digest: str, retired: bool) -> None:
    """Mark a definition that the application has rolled back, or unmark one that it has brought back."""
    with database.transaction(exclusive=True) as connection:
        if retired:
            connection.execute("INSERT INTO tool_retired VALUES (?) ON CONFLICT DO NOTHING", (digest,))
        else:
            connection.execute("DELETE FROM tool_retired WHERE digest = ?", (digest,))
        _outdate_caches(connection)


def lapse(database: Database, owner: str, digest: str) -> None:
    """End a hold whose author no longer asks for the change."""
    with database.transaction() as connection:
        connection.execute(
            "UPDATE tool_owners SET refusal = '', kinds = '' WHERE digest = ? AND owner = ?", (digest, owner)
        )


def save_conversation(database: Database, conversation: str, state: str) -> None:
    with database.transaction() as connection:
        connection.execute(
            """INSERT INTO toolbox_conversations VALUES (?, ?, ?)
            ON CONFLICT (id) DO UPDATE SET state = excluded.state, seen = excluded.seen""",
            (conversation, state, time.time()),
        )


def load_conversation(database: Database, conversation: str) -> str | None:
    rows = database.rows("SELECT state FROM toolbox_conversations WHERE id = ?", (conversation,))
    return str(rows[0][0]) if rows else None


def find(database: Database, name: str, version: int | None = None) -> Version:
    """That version, or else the one version that waits for an operator."""
    known = known_versions(database, name)
    found = [each for each in known if (each.status == "held" if version is None else each.version == version)]
    if len(found) == 1:
        return found[0]
    problem = f"has no version {version}" if version is not None else f"has {len(found) or 'no'} held versions"
    choices = ", ".join(f"{each.version} ({each.status})" for each in known[-20:])
    raise KeepwarmError(f"{_label(name)} {problem}. Name one of its versions: {choices}.")


def known_versions(database: Database, name: str) -> list[Version]:
    if known := versions(database, name):
        return known
    raise KeepwarmError(f"No tool named {_label(name)} is in {database.name}. `keepwarm tools list` shows the names.")


def approve(database: Database, name: str, version: int | None = None, *, by: str, reason: str = "") -> Version:
    target = find(database, name, version)
    with database.transaction(exclusive=True) as connection:
        _decide(connection, target, "approved", by, reason)
    return find(database, name, target.version)


def reject(database: Database, name: str, version: int | None = None, *, by: str, reason: str = "") -> Version:
    target = find(database, name, version)
    with database.transaction(exclusive=True) as connection:
        _decide(connection, target, "rejected", by, reason)
    return find(database, name, target.version)


def rollback(database: Database, name: str, version: int | None = None, *, by: str, reason: str = "") -> Version:
    """Go back to `version`, or to the one before the current. Tools that only share the name are left alone."""
    known = known_versions(database, name)
    if version is None:
        digest = current(database).get(known[0].name)
        earlier = next((predecessor(database, each) for each in known if each.digest == digest), None)
        if earlier is None:
            raise KeepwarmError(f"{known[0].name} has no earlier version to go back to. To take it away, reject it.")
        version = earlier.version
    target = find(database, name, version)
    owners = database.rows("SELECT owner FROM tool_owners WHERE digest = ? AND allowed = 1", (target.digest,))
    later = [each for each in _declared_by(database, known, {owner for (owner,) in owners}) if each.version > version]
    if not later:
        raise KeepwarmError(
            f"Nothing to roll back: nobody who had version {version} of {target.name} in force has a later one. "
            "`keepwarm tools log` shows its history."
        )
    with database.transaction(exclusive=True) as connection:
        for each in later:
            if each.status not in ("rejected", "rolled back"):
                _decide(connection, each, "rolled back", by, reason)
        _decide(connection, target, "restored", by, reason)
    return find(database, name, version)


def prune(database: Database, forgotten: Sequence[str], idle_since: float = 0) -> None:
    """Drop what only these conversations, just deleted from the ledger, or nothing since `idle_since` needed.

    A definition that an operator decided on stays, with that decision. One still in use keeps its first log entry.
    """
    decided = "digest IN (SELECT digest FROM tool_decisions)"
    first = "id = (SELECT MIN(id) FROM tool_log first WHERE first.digest = tool_log.digest)"
    with database.transaction(exclusive=True) as connection:
        connection.execute("DELETE FROM toolbox_conversations WHERE seen < ?", (idle_since,))
        orphans = connection.execute(
            """SELECT DISTINCT conversation FROM tool_log l WHERE at < ? AND conversation <> ''
            AND NOT EXISTS (SELECT 1 FROM requests r WHERE r.conversation = l.conversation)
            AND NOT EXISTS (SELECT 1 FROM toolbox_conversations c WHERE c.id = l.conversation)""",
            (idle_since,),
        ).fetchall()
        gone = [*orphans, *((conversation,) for conversation in forgotten if conversation)]
        connection.executemany("DELETE FROM toolbox_conversations WHERE id = ?", gone)
        connection.executemany(f"UPDATE tool_log SET conversation = '' WHERE conversation = ? AND {first}", gone)
        connection.executemany("DELETE FROM tool_log WHERE conversation = ?", gone)
        connection.execute(f"DELETE FROM tool_owners WHERE seen < ? AND refusal = '' AND NOT {decided}", (idle_since,))
        candidates = connection.execute(
            f"""SELECT digest FROM tool_versions v WHERE NOT {decided}
            AND NOT EXISTS (SELECT 1 FROM tool_log l WHERE l.digest = v.digest AND conversation <> '')
            AND NOT EXISTS (SELECT 1 FROM tool_owners o WHERE o.digest = v.digest AND owner LIKE ? AND seen >= ?)""",
            (TOOLBOX_OWNER + "%", idle_since),
        ).fetchall()
        # The ledger keeps each definition that a conversation declares under the same digest.
        in_ledger = "SELECT 1 FROM blobs WHERE digest = ?"
        unused = [row for row in candidates if not connection.execute(in_ledger, (bytes.fromhex(row[0]),)).fetchone()]
        for table in ("tool_versions", "tool_owners", "tool_log", "tool_retired"):
            connection.executemany(f"DELETE FROM {table} WHERE digest = ?", unused)
        _outdate_caches(connection)


def _declared_by(database: Database, known: list[Version], owners: set[str]) -> list[Version]:
    rows = database.rows(
        "SELECT o.digest, o.owner FROM tool_versions v JOIN tool_owners o ON o.digest = v.digest WHERE v.name = ?",
        (known[0].name,),
    )
    digests = {digest for digest, owner in rows if owner in owners}
    return [each for each in known if each.digest in digests]


def _decide(connection: Connection, target: Version, outcome: str, by: str, reason: str) -> None:
    waiting = connection.execute("SELECT kinds FROM tool_owners WHERE digest = ?", (target.digest,)).fetchall()
    may_write = outcome == "approved" and any("write" in kinds for (kinds,) in waiting)
    connection.execute(
        """INSERT INTO tool_decisions VALUES (?, ?, ?) ON CONFLICT (digest) DO UPDATE SET verdict = excluded.verdict,
        may_write = CASE WHEN excluded.may_write = 1 THEN 1 ELSE tool_decisions.may_write END""",
        (target.digest, "approved" if outcome == "restored" else outcome, int(may_write)),
    )
    if outcome == "approved":
        connection.execute(
            "UPDATE tool_owners SET allowed = 1, refusal = '' WHERE digest = ? AND refusal = 'hold'", (target.digest,)
        )
    _log(connection, target.name, target.digest, "", outcome, by, reason, "")
    _outdate_caches(connection)


def _record(connection: Connection, event: Event) -> bool:
    name, digest, now = _label(event.tool.name), event.tool.digest, time.time()
    kinds, allowed = ",".join(sorted(event.kinds)), event.action == "allow"
    is_new = connection.execute("SELECT 1 FROM tool_versions WHERE digest = ?", (digest,)).fetchone() is None
    if is_new:
        text = event.tool.with_deferral(False).definition
        connection.execute(
            "INSERT INTO tool_versions SELECT ?, ?, COALESCE(MAX(version), 0) + 1, ?, ? FROM tool_versions "
            "WHERE name = ?",
            (digest, name, text.decode(errors="replace"), now, name),
        )
    old = connection.execute(
        "SELECT allowed, refusal FROM tool_owners WHERE digest = ? AND owner = ?", (digest, event.owner)
    ).fetchone() or (0, "")
    refusal = "" if allowed else event.action
    if kinds not in ("remove", "rollback"):
        connection.execute(
            """INSERT INTO tool_owners VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (digest, owner) DO UPDATE
            SET allowed = excluded.allowed, refusal = excluded.refusal, kinds = excluded.kinds, seen = excluded.seen""",
            (digest, event.owner, int(allowed or old[0]), refusal, "" if allowed else kinds, now),
        )
        if refusal != old[1] or (event.owner.startswith(TOOLBOX_OWNER) and not old[0]):
            _outdate_caches(connection)
    if event.routine and not is_new and refusal == old[1]:
        return False
    row = (digest, kinds, _OUTCOMES[event.action], _label(event.by))
    last = connection.execute(
        "SELECT digest, kinds, outcome, actor FROM tool_log WHERE conversation = ? AND name = ? "
        "ORDER BY id DESC LIMIT 1",
        (_label(event.conversation), name),
    ).fetchone()
    if last and tuple(last) == row:
        return False
    _log(connection, name, *row, event.reason, event.conversation)
    return True


def _log(connection: Connection, name: str, digest: str, kinds: str, outcome: str, by: str, why: str, at: str) -> None:
    connection.execute(
        "INSERT INTO tool_log SELECT COALESCE(MAX(id), 0) + 1, ?, ?, ?, ?, ?, ?, ?, ? FROM tool_log",
        (time.time(), name, digest, kinds, outcome, _label(by), shorten(printable(why), 2000), _label(at)),
    )


def _outdate_caches(connection: Connection) -> None:
    connection.execute("UPDATE tool_epoch SET epoch = epoch + 1")


def _label(text: str) -> str:
    """Clients choose names, and PostgreSQL can neither hold a NUL nor index a long string."""
    return shorten(printable(text), 300)
