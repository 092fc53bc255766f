"""Numbering new definitions, and logging what became of each change."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from keepwarm.api.tools import Tool
from keepwarm.store.base import Connection, Cursor, Database
from keepwarm.store.versions import succession
from keepwarm.store.versions.owners import CONVERSATION_OWNER, IS_CONVERSATION, IS_TOOLBOX, TOOLBOX_OWNER, Asker
from keepwarm.store.versions.reading import label
from keepwarm.store.versions.sets import IS_MEMBER
from keepwarm.store.versions.terms import Action
from keepwarm.text import printable, shorten

_OUTCOMES = {"allow": "allowed", "hold": "held", "deny": "denied"}
_OWNERS = "SELECT 1 FROM tool_owners WHERE digest = asked.digest"
_BEFORE = f"""SELECT EXISTS (SELECT 1 FROM tool_versions WHERE digest = asked.digest AND definition <> ''),
        EXISTS ({_OWNERS} AND app = asked.app),
        EXISTS ({_OWNERS} AND app = asked.app AND allowed = 1 AND {IS_TOOLBOX}),
        EXISTS ({_OWNERS} AND {IS_CONVERSATION}),
        EXISTS ({_OWNERS} AND refusal <> '' AND refusal = 'hold'),
        {IS_MEMBER},
        COALESCE(own.allowed, 0), COALESCE(own.refusal, ''), COALESCE(own.read_only, 0)
    FROM (SELECT CAST(? AS TEXT) AS digest, CAST(? AS TEXT) AS app) AS asked
    LEFT JOIN tool_owners own ON own.digest = asked.digest AND own.owner = ? AND own.app = asked.app"""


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

    @property
    def is_a_removal(self) -> bool:
        return set(self.kinds) in ({"remove"}, {"rollback"})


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


class _Before(NamedTuple):
    """What the store held of an event's definition before the event."""

    has_text: bool
    is_known_to_app: bool
    passed_a_toolbox: bool
    is_a_conversations_own: bool
    is_held: bool  # for anybody
    is_in_a_set: bool  # one of which the event's owner is a member
    allowed: int  # these three are the owner's own standing
    refusal: str
    read_only: int


def record(database: Database, events: Sequence[VersionEvent]) -> list[VersionEvent]:
    """Number new definitions and log each event, unless it repeats the last. Returns the events that began a hold.

    Every process shares the lock, so under it all questions are sent together, and then all writes. That takes the
    same few round trips for any number of tools.
    """
    steps = [(event, _replaced_by(database, event)) for event in events]
    with database.transaction(exclusive=True) as connection:
        links: list[Cursor] = []
        new_holds: list[VersionEvent] = []
        for run in _runs(steps):
            befores = _ask(database, connection, [event for event, _ in run])
            for (event, replaces), before in zip(run, befores, strict=True):
                _record(connection, event, before)
                if event.action == "hold" and not (before.is_held or event.is_a_removal):
                    new_holds.append(event)
                if replaces:
                    digest, app = event.tool.digest, event.asker.app
                    links.append(succession.link(connection, digest, replaces, app, witnessed=bool(event.replaces)))
        if any(link.rowcount > 0 for link in links):
            outdate_caches(connection)
    return new_holds


def retire(database: Database, digest: str, retired: bool) -> None:
    """Mark a definition that the application has rolled back, or unmark one that it has brought back."""
    with database.transaction(exclusive=True) as connection:
        if retired:
            connection.execute("INSERT INTO tool_retired (digest) VALUES (?) ON CONFLICT DO NOTHING", (digest,))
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


def log(connection: Connection, entry: NewLogEntry, *, unless_repeated: bool = False) -> None:
    reason = shorten(printable(entry.reason), 2000)
    entry = entry._replace(by=label(entry.by), reason=reason, conversation=label(entry.conversation))
    query = """INSERT INTO tool_log (id, at, name, digest, kinds, outcome, actor, reason, conversation, app, replaces)
        SELECT (SELECT COALESCE(MAX(id), 0) + 1 FROM tool_log), ?, ?, ?, ?, ?, ?, ?, ?, ?, ?"""
    values = [time.time(), *entry]
    if unless_repeated:
        query += """ WHERE NOT EXISTS (SELECT 1 FROM (
            SELECT * FROM tool_log WHERE conversation = ? AND name = ? AND app = ? ORDER BY id DESC LIMIT 1
        ) AS latest WHERE digest = ? AND kinds = ? AND outcome = ? AND actor = ?)"""
        values += [entry.conversation, entry.name, entry.app, entry.digest, entry.kinds, entry.outcome, entry.by]
    connection.execute(query, values)


def outdate_caches(connection: Connection) -> None:
    connection.execute("UPDATE tool_epoch SET epoch = epoch + 1")


def _replaced_by(database: Database, event: VersionEvent) -> str:
    if event.is_a_removal:
        return ""
    # A toolbox knows what its servers and its conversations replace. Only the application's own code is deployed.
    is_deployed = not (event.by.startswith("mcp:") or event.asker.owner.startswith(CONVERSATION_OWNER))
    if event.asker.app and is_deployed and not event.replaces:
        return succession.deployed_over(database, event.tool, event.asker)
    return event.replaces


def _runs(steps: Sequence[tuple[VersionEvent, str]]) -> Iterator[list[tuple[VersionEvent, str]]]:
    """Stretches in which no tool's name comes twice, so that no event depends on another of its stretch."""
    run: dict[str, tuple[VersionEvent, str]] = {}
    for event, replaces in steps:
        if event.tool.name in run:
            yield [*run.values()]
            run = {}
        run[event.tool.name] = event, replaces
    yield [*run.values()]


def _ask(database: Database, connection: Connection, events: Iterable[VersionEvent]) -> list[_Before]:
    def question(event: VersionEvent) -> tuple[str, ...]:
        digest, owner, app = event.tool.digest, event.asker.owner, event.asker.app
        return owner, app, digest, digest, app, owner

    return [_Before(*row) for row in database.ask_each(connection, _BEFORE, map(question, events))]


def _record(connection: Connection, event: VersionEvent, before: _Before) -> None:
    asker, kinds = event.asker, ",".join(sorted(event.kinds))
    is_news = not before.has_text
    if not before.has_text:
        _number(connection, event.tool)
    if not event.is_a_removal:
        is_news |= bool(asker.app) and not before.is_known_to_app
        is_news |= _update_standing(connection, event, kinds, before)
    # A conversation's own tool is always logged, so that `forget` can say where else its text is.
    if is_news or before.is_a_conversations_own or not event.routine:
        what = (label(event.tool.name), event.tool.digest, kinds, _OUTCOMES[event.action])
        entry = NewLogEntry(*what, event.by, event.reason, asker.conversation, asker.app, event.replaces)
        log(connection, entry, unless_repeated=True)


def _number(connection: Connection, tool: Tool) -> None:
    name, text = label(tool.name), tool.with_deferral(False).definition.decode(errors="replace")
    connection.execute(
        """INSERT INTO tool_versions (digest, name, version, definition, created)
        VALUES (?, ?, (SELECT COALESCE(MAX(version), 0) + 1 FROM tool_versions WHERE name = ?), ?, ?)
        ON CONFLICT (digest) DO UPDATE SET definition = excluded.definition""",
        (tool.digest, name, name, text, time.time()),
    )


def _update_standing(connection: Connection, event: VersionEvent, kinds: str, before: _Before) -> bool:
    """Says whether a refusal began or ended."""
    key = (event.tool.digest, event.asker.owner, event.asker.app)
    allowed = event.action == "allow"
    was_allowed = bool(before.allowed or before.is_in_a_set)
    refusal = "" if allowed else event.action
    read_only = before.read_only if was_allowed and not allowed else event.read_only
    connection.execute(
        """INSERT INTO tool_owners (digest, owner, app, allowed, refusal, kinds, read_only, seen, code)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (digest, owner, app) DO UPDATE
        SET allowed = excluded.allowed, refusal = excluded.refusal, kinds = excluded.kinds,
        read_only = excluded.read_only, seen = excluded.seen, code = excluded.code""",
        (*key, int(allowed or was_allowed), refusal, "" if allowed else kinds, int(read_only), time.time(), event.code),
    )
    is_new_to_toolboxes = event.asker.owner.startswith(TOOLBOX_OWNER) and not before.passed_a_toolbox
    if refusal != before.refusal or is_new_to_toolboxes:
        outdate_caches(connection)
    return refusal != before.refusal
