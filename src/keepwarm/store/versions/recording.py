"""Numbering new definitions, and logging what became of each change."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from keepwarm.api.tools import Tool
from keepwarm.store.database import Connection, Database
from keepwarm.store.versions import succession
from keepwarm.store.versions.owners import CONVERSATION_OWNER, TOOLBOX_OWNER, Asker
from keepwarm.store.versions.reading import label
from keepwarm.store.versions.terms import Action
from keepwarm.text import printable, shorten

_OUTCOMES = {"allow": "allowed", "hold": "held", "deny": "denied"}


class VersionEvent(NamedTuple):
    """A change to record. `kinds` may also be `remove` or `rollback`."""

    tool: Tool
    asker: Asker
    kinds: Iterable[str]
    action: Action
    by: str
    reason: str = ""
    routine: bool = False  # worth a log row only if it is news for this owner
    replaces: str = ""  # the digest that was in force in the same conversation or toolbox
    read_only: bool = False
    code: str = ""


class NewLogEntry(NamedTuple):
    """A row of the log, less its id and time."""

    name: str
    digest: str
    kinds: str
    outcome: str
    by: str
    reason: str
    conversation: str = ""
    app: str = ""
    replaces: str = ""


def record(database: Database, events: Sequence[VersionEvent]) -> None:
    """Number new definitions and log each event, unless it repeats the last."""
    with database.transaction(exclusive=True) as connection:
        for event in events:
            _record(connection, event)


def retire(database: Database, digest: str, retired: bool) -> None:
    """Mark a definition that the application has rolled back, or unmark one that it has brought back."""
    with database.transaction(exclusive=True) as connection:
        if retired:
            connection.execute("INSERT INTO tool_retired VALUES (?) ON CONFLICT DO NOTHING", (digest,))
        else:
            connection.execute("DELETE FROM tool_retired WHERE digest = ?", (digest,))
        outdate_caches(connection)


def lapse(database: Database, asker: Asker, digest: str) -> None:
    """End a hold whose author no longer asks for the change."""
    with database.transaction(exclusive=True) as connection:
        connection.execute(
            "UPDATE tool_owners SET refusal = '', kinds = '' WHERE digest = ? AND owner = ? AND app IN ('', ?)",
            (digest, asker.owner, asker.app),
        )


def log(connection: Connection, entry: NewLogEntry) -> None:
    reason = shorten(printable(entry.reason), 2000)
    entry = entry._replace(by=label(entry.by), reason=reason, conversation=label(entry.conversation))
    connection.execute(
        "INSERT INTO tool_log SELECT COALESCE(MAX(id), 0) + 1, ?, ?, ?, ?, ?, ?, ?, ?, ?, ? FROM tool_log",
        (time.time(), *entry),
    )


def outdate_caches(connection: Connection) -> None:
    connection.execute("UPDATE tool_epoch SET epoch = epoch + 1")


def _record(connection: Connection, event: VersionEvent) -> None:
    name, digest, asker = label(event.tool.name), event.tool.digest, event.asker
    kinds = ",".join(sorted(event.kinds))
    is_news = _number(connection, event.tool)
    if kinds not in ("remove", "rollback"):
        is_news |= _relate(connection, event)
        is_news |= _update_standing(connection, event, kinds)
    # A conversation's own tool is always logged, so that `forget` can say where else its text is.
    if event.routine and not (is_news or succession.is_a_conversations_own(connection, digest)):
        return
    row = (digest, kinds, _OUTCOMES[event.action], label(event.by))
    last = connection.execute(
        """SELECT digest, kinds, outcome, actor FROM tool_log WHERE conversation = ? AND name = ? AND app = ?
        ORDER BY id DESC LIMIT 1""",
        (label(asker.conversation), name, asker.app),
    ).fetchone()
    if not (last and tuple(last) == row):
        log(connection, NewLogEntry(name, *row, event.reason, asker.conversation, asker.app, event.replaces))


def _number(connection: Connection, tool: Tool) -> bool:
    """Store a definition whose text the store lacks, and say whether it did."""
    known = connection.execute("SELECT definition <> '' FROM tool_versions WHERE digest = ?", (tool.digest,)).fetchone()
    if known and known[0]:
        return False
    name, text = label(tool.name), tool.with_deferral(False).definition.decode(errors="replace")
    connection.execute(
        """INSERT INTO tool_versions SELECT ?, ?, COALESCE(MAX(version), 0) + 1, ?, ? FROM tool_versions WHERE name = ?
        ON CONFLICT (digest) DO UPDATE SET definition = excluded.definition""",
        (tool.digest, name, text, time.time(), name),
    )
    return True


def _relate(connection: Connection, event: VersionEvent) -> bool:
    """Record what the definition replaced, and say whether it is new to a named application."""
    digest, asker = event.tool.digest, event.asker
    theirs = "SELECT 1 FROM tool_owners WHERE digest = ? AND app = ? LIMIT 1"
    new_to_app = bool(asker.app) and not connection.execute(theirs, (digest, asker.app)).fetchone()
    replaces = event.replaces
    # A toolbox knows what its servers and its conversations replace. Only the application's own code is deployed.
    is_deployed = not (event.by.startswith("mcp:") or asker.owner.startswith(CONVERSATION_OWNER))
    if new_to_app and is_deployed and not replaces:
        replaces = succession.deployed_over(connection, event.tool, asker)
    if replaces and succession.link(connection, digest, replaces, asker.app, witnessed=bool(event.replaces)):
        outdate_caches(connection)
    return new_to_app


def _update_standing(connection: Connection, event: VersionEvent, kinds: str) -> bool:
    """Says whether a refusal began or ended."""
    key, allowed = (event.tool.digest, event.asker.owner, event.asker.app), event.action == "allow"
    was_allowed, old_refusal, was_read_only = connection.execute(
        "SELECT allowed, refusal, read_only FROM tool_owners WHERE digest = ? AND owner = ? AND app = ?", key
    ).fetchone() or (0, "", 0)
    passed = "SELECT 1 FROM tool_owners WHERE digest = ? AND app = ? AND allowed = 1 AND owner LIKE ? LIMIT 1"
    is_new_to_toolboxes = (
        event.asker.owner.startswith(TOOLBOX_OWNER)
        and not connection.execute(passed, (event.tool.digest, event.asker.app, TOOLBOX_OWNER + "%")).fetchone()
    )
    refusal = "" if allowed else event.action
    read_only = was_read_only if was_allowed and not allowed else event.read_only
    connection.execute(
        """INSERT INTO tool_owners VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (digest, owner, app) DO UPDATE
        SET allowed = excluded.allowed, refusal = excluded.refusal, kinds = excluded.kinds,
        read_only = excluded.read_only, seen = excluded.seen, code = excluded.code""",
        (*key, int(allowed or was_allowed), refusal, "" if allowed else kinds, int(read_only), time.time(), event.code),
    )
    if refusal != old_refusal or is_new_to_toolboxes:
        outdate_caches(connection)
    return bool(refusal != old_refusal)
