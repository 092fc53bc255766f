"""Changing a store's format.

All pending migrations run in one transaction, so an upgrade that is cut short leaves the store as it was.
`keepwarm migrate` runs them beside other processes. Anything else runs them only if it has the store to itself.
"""

import logging
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from keepwarm.errors import StoreError

if TYPE_CHECKING:
    from keepwarm.store.database import Connection, Database

log = logging.getLogger("keepwarm")
# A release whose own format is this or later can go on using a store that this one has upgraded. Raise it only to drop
# what the previous release no longer uses either. 0.1.0, with format 10, stops at any upgrade.
OLDEST_COMPATIBLE_FORMAT = 11
_LONGEST_SECONDS = 3600
_RETRY_SECONDS = 0.5
_LOOKS = 20  # at who else has the store open
_MOST_SECONDS_BETWEEN_LOOKS = 0.2
_T = TypeVar("_T")


class Step(NamedTuple):
    """One statement of a migration."""

    version: int
    sql: str
    is_last: bool  # of its migration


Progress = Callable[[Step, int, int], None]  # the step that now begins, how many are done, and how many there are


def create(database: "Database", migrations: Sequence[Path]) -> None:
    """Processes that start together on an empty store may all call this."""
    with database.transaction(exclusive=True) as connection:
        if not database.version(connection):
            _apply(database, connection, migrations, lambda *_: None)


def upgrade_if_alone(database: "Database", migrations: Sequence[Path]) -> None:
    """Processes that start together see each other at first, so each lets go of the store and looks again at random."""
    for _ in range(_LOOKS):
        done = _once_unlocked(database, lambda connection: database.version(connection))
        if done >= len(migrations):
            return
        if not database.is_used_by_others():
            log.warning("Upgrading the store %s from format %d to %d.", database.name, done, len(migrations))
            began = time.monotonic()
            upgrade(database, migrations, lambda *_: None)
            log.warning("Upgraded the store in %.1f s.", time.monotonic() - began)
            return
        database.close()
        time.sleep(random.uniform(0, _MOST_SECONDS_BETWEEN_LOOKS))
    stops = " keepwarm 0.1.0 cannot use the store after that." if done < OLDEST_COMPATIBLE_FORMAT else ""
    raise StoreError(
        f"The store {database.name} has format {done} and another process is using it, so it was left untouched. "
        f"This release needs format {len(migrations)}. Use that process's release, or run `keepwarm migrate` with the "
        f"same --state.{stops}"
    )


def upgrade(database: "Database", migrations: Sequence[Path], progress: Progress) -> None:
    def apply(connection: "Connection") -> None:
        with database.changing_format(connection):
            _apply(database, connection, migrations, progress)

    _once_unlocked(database, apply)
    database.flush()


def can_go_on(database: "Database", connection: "Connection", version: int, own_version: int) -> bool:
    """Whether the newer release that upgraded the store to `version` said that this one can still use it."""
    if not database.has_table(connection, "keepwarm_compatibility"):
        return False
    query = "SELECT 1 FROM keepwarm_compatibility WHERE version = ? AND oldest <= ?"
    return bool(connection.execute(query, (version, own_version)).fetchall())


def _once_unlocked(database: "Database", work: "Callable[[Connection], _T]") -> _T:
    """It waits for another process's upgrade, or for the server to roll back one that was killed."""
    deadline = time.monotonic() + _LONGEST_SECONDS
    while True:
        try:
            with database.patiently(_LONGEST_SECONDS), database.transaction(exclusive=True) as connection:
                return work(connection)
        except StoreError as error:
            if not database.is_locked(error.__cause__) or time.monotonic() > deadline:
                raise
            log.warning("The upgrade is waiting for a lock that another process holds.")
            time.sleep(_RETRY_SECONDS)


def _apply(database: "Database", connection: "Connection", migrations: Sequence[Path], progress: Progress) -> None:
    steps = _steps(migrations, database.version(connection), database.dialect)
    connection.execute("CREATE TABLE IF NOT EXISTS keepwarm_schema (version INTEGER PRIMARY KEY)")
    connection.execute(
        "CREATE TABLE IF NOT EXISTS keepwarm_compatibility (version INTEGER PRIMARY KEY, oldest INTEGER NOT NULL)"
    )
    for place, step in enumerate(steps):
        progress(step, place, len(steps))
        _ = connection.execute(step.sql).rowcount  # Reading this waits for the server, so the progress is true.
        if step.is_last:
            connection.execute("INSERT INTO keepwarm_schema (version) VALUES (?)", (step.version,))
    if steps:
        note = "INSERT INTO keepwarm_compatibility (version, oldest) VALUES (?, ?)"
        connection.execute(note, (len(migrations), OLDEST_COMPATIBLE_FORMAT))


def _steps(migrations: Sequence[Path], done: int, dialect: dict[str, str]) -> list[Step]:
    steps = []
    for version, path in enumerate(migrations[done:], start=done + 1):
        script = path.read_text(encoding="utf-8").format_map(dialect)
        statements = [*filter(str.strip, script.split(";\n"))]
        steps += [Step(version, sql, place == len(statements)) for place, sql in enumerate(statements, start=1)]
    return steps
