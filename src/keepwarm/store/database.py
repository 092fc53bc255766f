"""One way to talk to SQLite and PostgreSQL. Queries use `?` and the SQL that both understand."""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, ClassVar, Protocol

from keepwarm.errors import StoreError

MIGRATIONS = sorted(Path(__file__).with_name("migrations").glob("*.sql"))
BUSY_SECONDS = 5  # the longest wait for a lock or a connection
_SHED_SECONDS = 0.5


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...
    def fetchmany(self, size: int, /) -> list[Any]: ...


class Connection(Protocol):
    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor: ...
    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> object: ...


class Database(ABC):
    """Safe to share between threads. Every failure is a StoreError."""

    dialect: ClassVar[dict[str, str]]  # what `{integer_key}` and `{clustered}` in a migration stand for
    _errors: ClassVar[tuple[type[Exception], ...]]

    def __init__(self, name: str) -> None:
        self.name = name  # for messages; holds no password
        self.damage: str | None = None  # set for good once any query has met it
        self.owes_flush = False
        self._idle: list[Any] = []  # at most one connection for each thread that has used the store at once
        self._inherited: list[Any] = []
        self._process = os.getpid()
        self._shed_until = 0.0

    @abstractmethod
    def _connect(self) -> Any: ...

    @abstractmethod
    def _failure(self, error: Any) -> StoreError: ...

    def _usable(self, connection: Any) -> bool:
        return True

    @abstractmethod
    def transaction(self, *, exclusive: bool = False, durable: bool = False) -> AbstractContextManager[Connection]:
        """Commits on leaving. Exclusive transactions run one at a time across all processes.

        Every commit outlives the process. A durable one outlives a power cut at once, and others a moment later.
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

    def maintain(self) -> None:  # noqa: B027
        """Housekeeping to run in the background every second or so."""

    def scrub(self, rebuild_up_to: float = math.inf) -> bool:
        """Clear deleted rows out of the files, if they are keepwarm's own. False if a reader was in the way.

        Only rebuilding a file clears every stray copy, and writers wait for it. `rebuild_up_to` bounds its bytes.
        """
        return True

    def reading(self) -> AbstractContextManager[Connection]:
        return self._pooled()

    @contextmanager
    def _pooled(self) -> Iterator[Connection]:
        began, connection = time.monotonic(), None
        if began < self._shed_until:
            raise StoreError(f"The store {self.name} is not answering.")
        try:
            yield (connection := self._borrow())
        except self._errors as error:
            if (now := time.monotonic()) - began > BUSY_SECONDS / 2:
                self._shed_until = now + _SHED_SECONDS  # or each queued caller would wait as long in its turn
            raise self._failure(error) from error
        finally:
            if connection:
                self._idle.append(connection)

    def _borrow(self) -> Any:
        self._leave_inherited()
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return self._connect()
            if self._usable(connection):
                return connection
            connection.close()

    def _leave_inherited(self) -> None:
        """A connection must not be used, or closed, across a fork."""
        if self._process != os.getpid():
            self._inherited += self._idle
            self._idle, self._process = [], os.getpid()

    def close(self) -> None:
        self._leave_inherited()
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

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
        if done == len(MIGRATIONS):
            return
        if not (done or create):
            raise _no_store(self.name)
        with self.transaction(exclusive=True) as connection:
            done = self.version(connection)
            connection.execute("CREATE TABLE IF NOT EXISTS keepwarm_schema (version INTEGER PRIMARY KEY)")
            for version, path in enumerate(MIGRATIONS[done:], start=done + 1):
                script = path.read_text(encoding="utf-8").format_map(self.dialect)
                for statement in filter(str.strip, script.split(";\n")):
                    connection.execute(statement)
                connection.execute("INSERT INTO keepwarm_schema VALUES (?)", (version,))


def open_database(location: str, *, create: bool = True) -> Database:
    """`location` is a path or a postgresql:// URL. Commands that only read pass create=False."""
    database = _backend(location, create)
    try:
        database.migrate(create=create)
    except StoreError:
        database.close()
        raise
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

    path = Path(location).expanduser()
    if not (create or path.exists()):
        raise _no_store(str(path))
    return SQLite(path)


def _no_store(name: str) -> StoreError:
    return StoreError(f"There is no store at {name}. Run `keepwarm serve` first, or name one with --state.")
