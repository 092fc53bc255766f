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
        self.is_absent = False  # It only stands in for a store that could not be opened, and every call fails at once.
        self.owes_flush = False
        self.patience: float = BUSY_SECONDS
        self._own_patience = _Patience()
        self._pool = Pool(self._connect, self._usable, self._disown)
        self._migrated = self._has_other_key = False
        self._newer_version = 0  # a format after its own, which this release may go on using
        self._shed_until = 0.0
        forks.before_each(self.close)

    @abstractmethod
    def _connect(self) -> Any: ...

    @abstractmethod
    def _failure(self, error: Any) -> StoreError: ...

    @abstractmethod
    def is_locked(self, error: Any) -> bool:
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
        A checked one fails if the store was deleted, replaced or made unusable. A request needs that only once.
        """

    @abstractmethod
    def has_table(self, connection: Connection, name: str) -> bool: ...

    @abstractmethod
    def is_used_by_others(self) -> bool:
        """Whether another process has the store open, whatever its release."""

    @abstractmethod
    def changing_format(self, connection: Connection) -> AbstractContextManager[None]:
        """Surrounds the statements of an upgrade, so that they can be interrupted and give way to requests."""

    def lock(self, connection: Connection, name: str, *, shared: bool = False) -> None:  # noqa: B027
        """Hold `name` until the transaction ends. A backend with a single writer has nothing to do."""

    def ask_each(self, connection: Connection, sql: str, questions: Iterable[Sequence[Any]]) -> list[Any]:
        """The one row that a query gives for each set of parameters."""
        return [connection.execute(sql, parameters).fetchall()[0] for parameters in questions]

    def never_wait(self) -> bool:
        """Make this thread's calls raise StoreBusy instead of blocking. False if the backend cannot.

        A durable commit of this thread then sets `owes_flush`, and the caller has another thread `flush`.
        """
        return False

    def flush(self) -> None:  # noqa: B027
        """Put every commit so far on the disk."""

    def file_bytes(self) -> int:
        """What a thorough scrub has to read."""
        return 0

    def scrub(self, *, thorough: bool = True) -> bool:
        """Clear deleted rows out of the files, if they are keepwarm's own. False if a reader was in the way.

        Copies of rows that had been moved can outlast their deletion. A thorough scrub clears those too. It reads
        the whole file, but writers wait only for moments.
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
        if self.is_absent or began < self._shed_until:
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
        """Raises unless this is still the store that was opened, in a format that this release can use."""
        with self.reading() as connection:
            self._check_identity(connection, *connection.execute(IDENTITY).fetchall()[0])

    def _check_identity(self, connection: Connection, version: int | None, key: bytes | None) -> None:
        if not self._can_use(connection, version or 0):
            raise self._unfit("was upgraded by a newer keepwarm", "Upgrade this one too.")
        self._has_other_key = bool(self.key) and key != self.key
        if self._has_other_key:
            raise self._gone()
        self.unfit = None

    def _can_use(self, connection: Connection, version: int) -> bool:
        if version <= len(MIGRATIONS) or version == self._newer_version:
            return True
        if not self._is_compatible(connection, version):
            return False
        self._newer_version = version
        log.warning(
            "A newer keepwarm has upgraded the store %s to format %d. This release goes on using it, but does not read "
            "or delete what only the newer one stores.",
            self.name,
            version,
        )
        return True

    def _is_compatible(self, connection: Connection, version: int) -> bool:
        """Whether the newer release that upgraded the store to `version` said that this one can still use it."""
        if not self.has_table(connection, "keepwarm_compatibility"):
            return False
        query = "SELECT 1 FROM keepwarm_compatibility WHERE version = ? AND oldest <= ?"
        return bool(connection.execute(query, (version, len(MIGRATIONS))).fetchall())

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

    def column(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """The values of a query that selects one column."""
        return [value for (value,) in self.rows(sql, parameters)]

    def number(self, sql: str, parameters: Sequence[Any] = ()) -> int:
        """The one value of a query such as a count. A sum of no rows is 0."""
        return int(self.rows(sql, parameters)[0][0] or 0)

    def version(self, connection: Connection) -> int:
        if not self.has_table(connection, "keepwarm_schema"):
            return 0
        version: int = connection.execute("SELECT COALESCE(MAX(version), 0) FROM keepwarm_schema").fetchone()[0]
        if not self._can_use(connection, version):
            raise StoreError(
                f"{self.name} was written by a newer keepwarm (format {version}; this release reads up to "
                f"{len(MIGRATIONS)}). It was left untouched. Upgrade keepwarm, or choose another --state."
            )
        return version

    def stored_version(self) -> int:
        """The format, or 0 if there is no store yet."""
        with self.reading() as connection:
            return self.version(connection)

    def check_suitable(self, *, is_new: bool) -> None:  # noqa: B027
        """Raises if a store should not be made here."""

    def begin_use(self) -> None:
        """It has this release's format now, so transactions begin to check that it stays the same store."""
        self._migrated = True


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
