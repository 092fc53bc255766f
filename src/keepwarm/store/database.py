"""One way to talk to SQLite and PostgreSQL. Queries use `?` and the SQL that both understand."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

from keepwarm import forks
from keepwarm.errors import StoreError
from keepwarm.store.pool import Pool

log = logging.getLogger("keepwarm")
MIGRATIONS = sorted(Path(__file__).with_name("migrations").glob("*.sql"))
BUSY_SECONDS = 4  # the longest that a request waits for a lock, a connection or an answer
CHORE_SECONDS = 30  # the same for commands and retention, whose queries are larger
_MIGRATION_SECONDS = 3600
EXCLUSIVE = "exclusive"  # the name of the lock that an exclusive transaction holds
IDENTITY = "SELECT MAX(version), (SELECT secret FROM secrets WHERE name = 'hash') FROM keepwarm_schema"
_SHED_SECONDS = 0.5
_TURN_SECONDS = 0.02
_Item = TypeVar("_Item")


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...
    def fetchmany(self, size: int, /) -> list[Any]: ...


class Connection(Protocol):
    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor: ...
    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> object: ...


class _Patience(threading.local):
    seconds: float | None = None


class Database(ABC):
    """Safe to share between threads, and across a fork. Every failure is a StoreError."""

    dialect: ClassVar[dict[str, str]]  # what the words in braces in a migration stand for
    _errors: ClassVar[tuple[type[Exception], ...]]

    def __init__(self, name: str) -> None:
        self.name = name  # for messages; holds no password
        self.damage: str | None = None  # set for good once any query has met it
        self.unfit: str | None = None  # what the last check found wrong, in words that name no path or host
        self.key: bytes | None = None  # of the hashes, once this process relies on it
        self.owes_flush = False
        self.patience: float = BUSY_SECONDS
        self._own_patience = _Patience()
        self._pool = Pool(self._connect, self._usable, self._disown)
        self._migrated = self._has_other_key = False
        self._shed_until = 0.0
        forks.before_each(self.close)

    @abstractmethod
    def _connect(self) -> Any: ...

    @abstractmethod
    def _failure(self, error: Any) -> StoreError: ...

    @abstractmethod
    def _is_locked(self, error: Any) -> bool:
        """Whether the driver's error says that another connection holds a lock."""

    @abstractmethod
    def _disown(self, connection: Any) -> None:
        """Dispose of an idle connection that the parent process opened."""

    def _usable(self, connection: Any) -> bool:
        return True

    @abstractmethod
    def transaction(
        self, *, exclusive: bool = False, durable: bool = False, checked: bool = True
    ) -> AbstractContextManager[Connection]:
        """Commits on leaving. Exclusive transactions run one at a time across all processes.

        Every commit outlives the process. A durable one outlives a power cut at once, and others a moment later.
        A checked one fails if the store was deleted, replaced or upgraded. A request needs that only once.
        """

    @abstractmethod
    def has_table(self, connection: Connection, name: str) -> bool: ...

    def lock(self, connection: Connection, name: str, *, shared: bool = False) -> None:  # noqa: B027
        """Hold `name` until the transaction ends. A backend with a single writer has nothing to do."""

    def never_wait(self) -> bool:
        """Make this thread's calls raise StoreBusy instead of blocking. False if the backend cannot.

        A durable commit of this thread then sets `owes_flush`, and the caller has another thread `flush`.
        """
        return False

    def flush(self) -> None:  # noqa: B027
        """Put every commit so far on the disk."""

    def file_bytes(self) -> int:
        """What a thorough scrub has to copy."""
        return 0

    def scrub(self, *, thorough: bool = True) -> bool:
        """Clear deleted rows out of the files, if they are keepwarm's own. False if a reader was in the way.

        Copies of rows that had been moved can outlast their deletion. A thorough scrub clears those too, by
        rebuilding the file, and writers wait until it is done.
        """
        return True

    def rebuild(self, table: str) -> None:  # noqa: B027
        """Clear such copies out of one table, which no other refers to. Writers wait for that table alone."""

    @contextmanager
    def patiently(self, seconds: float) -> Iterator[None]:
        """Gives a server longer to answer this thread. Waits for a lock or a connection stay as short."""
        before, self._own_patience.seconds = self._own_patience.seconds, seconds
        try:
            yield
        finally:
            self._own_patience.seconds = before

    def reading(self) -> AbstractContextManager[Connection]:
        return self._lend(self._pool)

    @contextmanager
    def _lend(self, pool: Pool) -> Iterator[Any]:
        began, loan, connection = time.monotonic(), object(), None
        if began < self._shed_until:
            raise StoreError(f"The store {self.name} is not answering.")
        with forks.held_off():
            try:
                yield (connection := pool.take(loan))
            except self._errors as error:
                if (now := time.monotonic()) - began > BUSY_SECONDS / 2:
                    self._shed_until = now + _SHED_SECONDS  # or each queued caller would wait as long in its turn
                raise self._failure(error) from error
            finally:
                pool.give_back(loan, connection)

    def close(self) -> None:
        """Closes the idle connections. A later call opens another."""
        self._pool.close()

    def verify(self) -> None:
        """Raises unless this is still the store that was opened, in a format that this release knows."""
        self._check_identity(*self.rows(IDENTITY)[0])

    def _check_identity(self, version: int | None, key: bytes | None) -> None:
        if (version or 0) > len(MIGRATIONS):
            raise self._unfit("was upgraded by a newer keepwarm", "Upgrade this one too.")
        self._has_other_key = bool(self.key) and key != self.key
        if self._has_other_key:
            raise self._gone()
        self.unfit = None

    def is_replaced(self) -> bool:
        """Whether its place is known to hold another store now, or none. It asks no server."""
        return self._has_other_key

    def _gone(self) -> StoreError:
        # To carry on in a new store would give the ids of running requests to other conversations.
        return self._unfit("was deleted or replaced while in use", "Restart keepwarm.")

    def _unfit(self, what: str, advice: str) -> StoreError:
        self.unfit = what
        return StoreError(f"The store {self.name} {what}. {advice}")

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with self.reading() as connection:
            return connection.execute(sql, parameters).fetchall()

    def version(self, connection: Connection) -> int:
        if not self.has_table(connection, "keepwarm_schema"):
            return 0
        version: int = connection.execute("SELECT COALESCE(MAX(version), 0) FROM keepwarm_schema").fetchone()[0]
        if version > len(MIGRATIONS):
            raise StoreError(
                f"{self.name} was written by a newer keepwarm (format {version}; this release reads up to "
                f"{len(MIGRATIONS)}). It was left untouched. Upgrade keepwarm, or choose another --state."
            )
        return version

    def migrate(self, *, create: bool = True) -> None:
        with self.reading() as connection:
            done = self.version(connection)
        if not (done or create):
            raise _no_store(self.name)
        self._check_suitable(is_new=not done)
        if not done:
            self._apply_migrations(BUSY_SECONDS)
        elif done < len(MIGRATIONS):
            self._upgrade(done)
        self._migrated = True

    def _check_suitable(self, *, is_new: bool) -> None:  # noqa: B027
        """Raises if a store should not be made here."""

    def _upgrade(self, done: int) -> None:
        """It waits for another process's upgrade, or for the server to roll back one that was killed."""
        log.warning("Upgrading the store %s from format %d to %d.", self.name, done, len(MIGRATIONS))
        began = time.monotonic()
        while True:
            try:
                self._apply_migrations(_MIGRATION_SECONDS)
                break
            except StoreError as error:
                if not self._is_locked(error.__cause__) or time.monotonic() - began > _MIGRATION_SECONDS:
                    raise
                log.warning("The upgrade is waiting for a lock that another process holds.")
                time.sleep(_SHED_SECONDS)
        log.warning("Upgraded the store in %.1f s.", time.monotonic() - began)

    def _apply_migrations(self, seconds: float) -> None:
        with self.patiently(seconds), self.transaction(exclusive=True) as connection:
            done = self.version(connection)
            connection.execute("CREATE TABLE IF NOT EXISTS keepwarm_schema (version INTEGER PRIMARY KEY)")
            for version, path in enumerate(MIGRATIONS[done:], start=done + 1):
                script = path.read_text(encoding="utf-8").format_map(self.dialect)
                for statement in filter(str.strip, script.split(";\n")):
                    connection.execute(statement)
                connection.execute("INSERT INTO keepwarm_schema VALUES (?)", (version,))


def slots(values: Sized) -> str:
    """For `IN (...)`, with a parameter for each value."""
    return ", ".join("?" * len(values))


def numbers(ids: Iterable[int]) -> str:
    """For `IN (...)`. Whole numbers go into the SQL as they are, since a thousand parameters outlast the query."""
    return ",".join([f"{each:d}" for each in ids]) or "0"


def in_turns(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    """Batches for a chore that takes a lock for each. Between them it pauses, so that waiting requests get the lock."""
    waiting = iter(items)
    while batch := [*islice(waiting, size)]:
        began = time.monotonic()
        yield batch
        if len(batch) == size:
            time.sleep(max(_TURN_SECONDS, time.monotonic() - began))


def open_database(location: str, *, create: bool = True) -> Database:
    """`location` is a path or a postgresql:// URL. Commands that only read pass create=False."""
    database = _backend(location, create)
    try:
        database.migrate(create=create)
    except StoreError:
        database.close()
        raise
    if not create:
        database.patience = CHORE_SECONDS
    return database


def _backend(location: str, create: bool) -> Database:
    if location.startswith(("postgresql://", "postgres://")):
        try:
            from keepwarm.store.postgres import Postgres
        except ImportError as error:
            raise StoreError("A PostgreSQL store needs its driver: pip install 'keepwarm[postgres]'") from error
        return Postgres(location)
    if ":/" in location[2:] or "password=" in location:  # not quoted, since it may hold a password
        raise StoreError("The state must be a file's path, or a URL that starts with postgresql://.")
    from keepwarm.store.sqlite import SQLite

    try:
        path = Path(location).expanduser()
    except RuntimeError as error:
        raise StoreError(f"There is no home folder to keep {location} in. Set HOME, or name a --state.") from error
    if not (create or path.exists()):
        raise _no_store(str(path))
    return SQLite(path)


def _no_store(name: str) -> StoreError:
    return StoreError(f"There is no store at {name}. Run `keepwarm serve` first, or name one with --state.")
