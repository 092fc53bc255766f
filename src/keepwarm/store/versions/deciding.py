"""Approving, rejecting and rolling back. A decision holds for `app`, or everywhere if that is empty."""

import time
from collections.abc import Collection, Iterable
from functools import cache, partial

from keepwarm.errors import KeepwarmError
from keepwarm.store.base import Connection, Database
from keepwarm.store.versions.owners import Asker
from keepwarm.store.versions.reading import (
    Version,
    applications,
    current,
    decisions,
    definition,
    find,
    known_versions,
    label,
)
from keepwarm.store.versions.recording import NewLogEntry, log, outdate_caches
from keepwarm.store.versions.succession import Succession, links, predecessor, reachable, stand_in, successors


def approve(
    database: Database, name: str, version: int | None = None, *, by: str, reason: str = "", app: str = ""
) -> Version:
    return _decide_on(database, find(database, name, version, app), "approved", by, reason, app)


def reject(
    database: Database, name: str, version: int | None = None, *, by: str, reason: str = "", app: str = ""
) -> Version:
    return _decide_on(database, find(database, name, version, app), "rejected", by, reason, app)


def rollback(
    database: Database, name: str, version: int | None = None, *, by: str, reason: str = "", app: str = ""
) -> Version:
    """Go back to `version`, or to the one that the current replaced. Tools that only share the name are left alone."""
    known, related = known_versions(database, name, app), links(database, name, app)
    if version is None:
        if not app:
            _refuse_several_applications(database, known, ())
        version = _version_before(database, known, related, app)
    target = find(database, name, version, app)
    going = successors(database, target, app)
    if not going:
        raise KeepwarmError(
            f"Nothing to roll back: no version replaced version {version} of {target.name} in a conversation, a "
            "toolbox or a named application. `keepwarm tools log` shows its history."
        )
    if not app:
        later = {each.digest for each in going}
        involved = {link.app for link in related if link.digest in later}
        _refuse_several_applications(database, going, involved - {""})
        app = involved.pop() if len(involved) == 1 else ""
    with database.transaction(exclusive=True) as connection:
        for each in going:
            if each.status != "rejected":
                _decide(connection, NewLogEntry(each.name, each.digest, "", "rolled back", by, reason, app=app))
        _decide(connection, NewLogEntry(target.name, target.digest, "", "restored", by, reason, app=app))
    return find(database, name, version)


def left_without(database: Database, name: str, app: str = "") -> list[Asker]:
    """Those who have had a withdrawn version, and no later one, and to whom no earlier one may be offered."""
    rows = database.rows(
        """SELECT COALESCE(m.owner, o.owner), o.app, o.digest FROM tool_versions v
        JOIN tool_owners o ON o.digest = v.digest AND o.allowed = 1 LEFT JOIN tool_set_members m ON m.tool_set = o.owner
        WHERE v.name = ? AND ? IN ('', o.app) ORDER BY v.version""",
        (label(name), app),
    )
    newest = {Asker(owner, their_app): digest for owner, their_app, digest in rows}
    decided = cache(partial(decisions, database))
    read = cache(partial(definition, database))
    found = []
    for asker, digest in newest.items():
        decision = decided(asker.app).get(digest)
        withdrawn = read(digest) if decision and decision.withdraws else None
        if withdrawn and stand_in(database, decided(asker.app), asker, withdrawn) is None:
            found.append(asker)
    return found


def withdraw(database: Database, name: str, digest: str, *, reason: str, app: str) -> None:
    """A toolbox's own rollback, which names the version itself."""
    with database.transaction(exclusive=True) as connection:
        _decide(connection, NewLogEntry(label(name), digest, "", "rolled back", "code", reason, app=app))


def restore(database: Database, digest: str, app: str) -> None:
    """Undo `withdraw`. Unlike an approval, this releases no hold."""
    with database.transaction(exclusive=True) as connection:
        sql = "DELETE FROM tool_decisions WHERE digest = ? AND app = ? AND verdict = 'rolled back'"
        connection.execute(sql, (digest, app))
        outdate_caches(connection)


def _version_before(database: Database, known: list[Version], related: list[Succession], app: str) -> int:
    name, digest = known[0].name, current(database, app).get(known[0].name)
    now = next((each for each in known if each.digest == digest), None)
    pairs = [(link.digest, link.replaces) for link in related]
    family = reachable(digest or "", [*pairs, *((old, new) for new, old in pairs)])
    in_force = [each for each in known if each.status in ("allowed", "approved")]
    if now and any(each.digest not in family for each in in_force):
        raise _ambiguous(name, "some of its versions did not replace one another", in_force)
    earlier = now and predecessor(database, now, app)
    if not (now and earlier):
        raise KeepwarmError(f"{name} has no earlier version to go back to. To take it away, reject it.")
    if len({old for new, old in pairs if new == now.digest}) > 1 and len(_origins(pairs)) > 1:
        raise _ambiguous(name, f"version {now.version} replaced several unrelated versions", in_force)
    # A run of versions that no conversation went through looks just like a definition for each user.
    unwitnessed = {link.digest for link in related} - {link.digest for link in related if link.witnessed}
    if {now.digest, earlier.digest} <= unwitnessed:
        raise _ambiguous(name, "its versions may each belong to one user", in_force)
    return earlier.version


def _origins(pairs: list[tuple[str, str]]) -> set[str]:
    return {old for _, old in pairs} - {new for new, _ in pairs}


def _ambiguous(name: str, why: str, choices: list[Version]) -> KeepwarmError:
    numbers = ", ".join(str(each.version) for each in choices[-20:])
    return KeepwarmError(
        f"{name} is ambiguous: {why}. Name the version to go back to ({numbers}), or the application with --app. "
        "`keepwarm tools log` shows which replaced which."
    )


def _refuse_several_applications(database: Database, versions: Iterable[Version], also: Collection[str]) -> None:
    by_digest = applications(database)
    if len(apps := sorted({*also, *(app for each in versions for app in by_digest.get(each.digest, ()))})) > 1:
        raise KeepwarmError(
            f"That name is ambiguous: several applications have it. Choose one with --app: {', '.join(apps[:20])}."
        )


def _decide_on(database: Database, target: Version, outcome: str, by: str, reason: str, app: str) -> Version:
    with database.transaction(exclusive=True) as connection:
        _decide(connection, NewLogEntry(target.name, target.digest, "", outcome, by, reason, app=app))
    return find(database, target.name, target.version, app)


def _decide(connection: Connection, entry: NewLogEntry) -> None:
    theirs, key = "digest = ? AND ? IN ('', app)", (entry.digest, entry.app)
    writing = f"SELECT 1 FROM tool_owners WHERE {theirs} AND kinds LIKE '%write%' LIMIT 1"
    may_write = entry.outcome == "approved" and connection.execute(writing, key).fetchone() is not None
    if not entry.app:
        connection.execute("DELETE FROM tool_decisions WHERE digest = ? AND app <> ''", (entry.digest,))
    connection.execute(
        """INSERT INTO tool_decisions (digest, app, verdict, may_write) VALUES (?, ?, ?, ?)
        ON CONFLICT (digest, app) DO UPDATE
        SET verdict = excluded.verdict,
        may_write = CASE WHEN excluded.may_write = 1 THEN 1 ELSE tool_decisions.may_write END""",
        (*key, "approved" if entry.outcome == "restored" else entry.outcome, int(may_write)),
    )
    if entry.outcome == "approved":
        connection.execute(
            f"""UPDATE tool_owners SET allowed = 1, refusal = '', seen = ?,
            read_only = CASE WHEN kinds LIKE '%write%' THEN 0 ELSE read_only END WHERE {theirs} AND refusal = 'hold'""",
            (time.time(), *key),
        )
    log(connection, entry)
    outdate_caches(connection)
