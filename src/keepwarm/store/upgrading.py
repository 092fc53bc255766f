"""Changing a store's format.

All pending migrations run in one transaction, so an upgrade that is cut short leaves the store as it was.
`keepwarm migrate` runs them beside other processes. Anything else runs them only if it has the store to itself.
"""

import logging
import random
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from keepwarm.errors import StoreError
from keepwarm.store.base import MIGRATIONS, Connection, Database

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


def make_ready(database: Database) -> None:
    """Creates or upgrades the store as needed. An older store that another process is using is an error."""
    done = database.stored_version()
    database.check_suitable(is_new=not done)
    if not done:
        _create(database)
        done = database.stored_version()  # A process of another release may have been first.
    if done < len(MIGRATIONS):
        _upgrade_if_alone(database)
    database.begin_use()


def _create(database: Database) -> None:
    """Processes that start together on an empty store may all call this."""
    with database.transaction(exclusive=True) as connection:
        if not database.version(connection):
            _apply(database, connection, lambda *_: None)


def _upgrade_if_alone(database: Database) -> None:
    """Processes that start together see each other at first, so each lets go of the store and looks again at random."""
    for _ in range(_LOOKS):
        done = _once_unlocked(database, database.version)
        if done >= len(MIGRATIONS):
            return
        if not database.is_used_by_others():
            log.warning("Upgrading the store %s from format %d to %d.", database.name, done, len(MIGRATIONS))
            began = time.monotonic()
            upgrade(database, lambda *_: None)
            log.warning("Upgraded the store in %.1f s.", time.monotonic() - began)
            return
        database.close()
        time.sleep(random.uniform(0, _MOST_SECONDS_BETWEEN_LOOKS))
    stops = " keepwarm 0.1.0 cannot use the store after that." if done < OLDEST_COMPATIBLE_FORMAT else ""
    raise StoreError(
        f"The store {database.name} has format {done} and another process is using it, so it was left untouched. "
        f"This release needs format {len(MIGRATIONS)}. Use that process's release, or run `keepwarm migrate` with the "
        f"same --state.{stops}"
    )


def upgrade(database: Database, progress: Progress) -> None:
    def apply(connection: Connection) -> None:
        with database.changing_format(connection):
            _apply(database, connection, progress)

    _once_unlocked(database, apply)
    database.flush()


def _once_unlocked(database: Database, work: Callable[[Connection], _T]) -> _T:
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


def _apply(database: Database, connection: Connection, progress: Progress) -> None:
    steps = _steps(database.version(connection), database.dialect)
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
        connection.execute(note, (len(MIGRATIONS), OLDEST_COMPATIBLE_FORMAT))


def _steps(done: int, dialect: dict[str, str]) -> list[Step]:
    steps = []
    for version, path in enumerate(MIGRATIONS[done:], start=done + 1):
        script = path.read_text(encoding="utf-8").format_map(dialect)
        statements = [*filter(str.strip, script.split(";\n"))]
        steps += [Step(version, sql, place == len(statements)) for place, sql in enumerate(statements, start=1)]
    return steps
