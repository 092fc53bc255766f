"""The SQLite backend: one owner-only file in WAL mode."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

from keepwarm import forks
from keepwarm.errors import StoreBusy, StoreError
from keepwarm.store import strays
from keepwarm.store.base import BUSY_SECONDS, IDENTITY, Connection, Database
from keepwarm.store.pool import Pool

_MOMENT = 0.01  # seconds; longer than another worker's ordinary commit
_FLUSH_SECONDS = 0.1  # less than any model takes to answer
_LOG_BYTES = 16 * 2**20  # a longer write-ahead log is moved into the file
_PAGE_BYTES = 2048  # of a new store. A request changes a few bytes of twenty pages, and each is logged whole.
_SMALL_BYTES = 32 * 2**20  # VACUUM holds up writers for less than half a second
_PAGES_AT_ONCE = 1000
_WRITERS_TURN_SECONDS = 0.03
_COUNT_A_SCRUB = """INSERT INTO chores (name, began) VALUES ('scrub', 1)
    ON CONFLICT (name) DO UPDATE SET began = began + 1"""
_INSTRUCTIONS_BETWEEN_SIGNALS = 100_000
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_sync = getattr(os, "fdatasync", os.fsync)


class _ThreadState(threading.local):
    impatient = False


class _Connection(sqlite3.Connection):
    logs: dict[int, int | None]  # see `SQLite._logs`

    def close(self) -> None:
        self.logs.pop(id(self), None)
        super().close()


class SQLite(Database):
    dialect: ClassVar = {
        "integer_key": "INTEGER PRIMARY KEY AUTOINCREMENT",
        "clustered": "WITHOUT ROWID",
        "if_postgres": "--",
    }
    _errors = (sqlite3.Error,)

    def __init__(self, path: Path) -> None:
        self._path, self._thread = path.resolve(), _ThreadState()
        self._wal, self._flush_at = f"{self._path}-wal", 0.0
        self._settling, self._is_in_use = threading.Lock(), False  # in use from a commit until `close`
        self._impatient = Pool(lambda: self._connect(_MOMENT), self._usable, self._disown)
        self._logs: dict[int, int | None] = {}  # by connection, the inode of the write-ahead log that it has open
        super().__init__(str(path))
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                # SQLite gives its -wal and -shm files the mode of this one.
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
            if not self._path.is_file():
                raise OSError("it is not a regular file")
            self._inode = self._path.stat().st_ino
            with forks.held_off():
                self._pool.add(connection := self._connect())
                self._check_is_ours(connection)
                for file in (self._path, Path(self._wal), Path(f"{self._path}-shm")):
                    with suppress(FileNotFoundError):
                        if file.stat().st_mode & 0o077:
                            file.chmod(0o600)
                connection.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
                _use_wal(connection)
        except (OSError, sqlite3.Error) as error:
            self.close()
            raise StoreError(f"Cannot open the store {path}: {error}. Repair it, or choose another --state.") from error
        except StoreError:
            self.close()
            raise

    def _check_is_ours(self, connection: sqlite3.Connection) -> None:
        has_tables = connection.execute("SELECT 1 FROM sqlite_master").fetchone()
        if has_tables and not self.version(connection):
            raise StoreError(f"{self.name} is another program's database. Choose another --state.")

    def _connect(self, patience: float | None = None) -> _Connection:
        for pool in (self._pool, self._impatient):
            pool.notice_fork()
            if pool.forked_in_use:  # SQLite would believe that it holds the parent's locks, and corrupt the file
                raise self._unfit("was in use when this process was forked", "Start the process anew.")
        self._check_file()
        connection = _Connection(
            f"{self._path.as_uri()}?mode=rw",
            timeout=BUSY_SECONDS if patience is None else patience,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        connection.logs = self._logs
        try:
            # A commit outlives the process at once, and a power cut from the next `flush` on.
            connection.execute("PRAGMA synchronous = NORMAL")
            connection.execute("PRAGMA secure_delete = ON")
            connection.execute("PRAGMA wal_autocheckpoint = 0")  # see `_checkpoint`
            connection.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES}")
        except sqlite3.Error:
            # It may already hold a lock on the file, which would look like another process until it was collected.
            connection.close()
            raise
        return connection

    def _disown(self, connection: _Connection) -> None:
        connection.close()  # while it is open, SQLite takes no locks for this process's own connections

    def _check_file(self) -> None:
        """SQLite goes on writing to a deleted file, where no other process and no restart will look."""
        # The log comes and goes with the last connection, so only those open both before and after the look count.
        before, log = self._logs.copy(), _inode(self._wal)
        lost_log = any(held != log and self._logs.get(key, log) == held for key, held in before.items())
        if lost_log or _inode(self._path) != self._inode:
            raise self._gone()

    def is_replaced(self) -> bool:
        return _inode(self._path) != self._inode or super().is_replaced()

    def _check_in_transaction(self, connection: _Connection) -> None:
        if id(connection) not in self._logs:
            self._logs[id(connection)] = _inode(self._wal)
        self._check_file()
        if self._logs[id(connection)] is None:
            raise self._gone()
        self._check_identity(connection, *connection.execute(IDENTITY).fetchall()[0])

    def verify(self) -> None:
        self._check_file()
        super().verify()

    def is_locked(self, error: Any) -> bool:
        return _code(error) == sqlite3.SQLITE_BUSY

    def _failure(self, error: Any) -> StoreError:
        if _code(error) in _DAMAGED:
            self.unfit = "is damaged"
            self.damage = f"The store {self.name} is damaged: {error}. Restore a backup."
            return StoreError(self.damage)
        busy = self._thread.impatient and self.is_locked(error)
        return (StoreBusy if busy else StoreError)(f"The store {self.name} failed: {error}")

    def never_wait(self) -> bool:
        self._thread.impatient = True
        return True

    def reading(self) -> AbstractContextManager[Connection]:
        if not self._thread.impatient:
            return self._lend(self._pool)
        if forks.under_way():
            raise StoreBusy(f"The store {self.name} is closed for a fork.")
        return self._lend(self._impatient)

    @contextmanager
    def transaction(
        self, *, exclusive: bool = False, durable: bool = False, checked: bool = True
    ) -> Iterator[Connection]:
        with self.reading() as connection:
            assert isinstance(connection, _Connection)
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                if checked and self._migrated:
                    self._check_in_transaction(connection)
                yield connection
        self._settle_soon()
        if durable and self._thread.impatient:
            self.owes_flush = True
        elif durable:
            self.flush()

    def _settle_soon(self) -> None:
        """One flush serves all the commits of its interval."""
        self._is_in_use = True
        if (now := time.monotonic()) >= self._flush_at:
            self._flush_at, timer = now + _FLUSH_SECONDS, threading.Timer(_FLUSH_SECONDS, self._settle)
            timer.daemon = True
            with suppress(RuntimeError):  # the interpreter is exiting
                timer.start()

    def _settle(self) -> None:
        with suppress(StoreError, OSError):  # the next commit or health check reports it
            self.flush()
            with forks.held_off(), self._settling:
                if self._is_in_use and os.stat(self._wal).st_size > _LOG_BYTES:
                    self._checkpoint()

    def _checkpoint(self) -> None:
        """SQLite before 3.51.3 can corrupt a file if a commit meets a checkpoint, so this holds the writers' lock.

        The FULL mode would not do: when the lock is busy, it goes ahead without it.
        """
        with self._lend(self._pool) as mover, closing(self._connect()) as holder:
            try:
                holder.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError as error:
                # Busy writers can keep the lock from it. That is no reason for `_lend` to turn them away.
                raise self._failure(error) from error
            mover.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def flush(self) -> None:
        # Closing a file drops the process's locks on it, but SQLite keeps none on this one.
        try:
            wal = os.open(self._wal, os.O_RDWR)
            try:
                _sync(wal)
            finally:
                os.close(wal)
        except FileNotFoundError:
            return  # the last connection to close has moved the log into the file
        except OSError as error:
            raise StoreError(f"The store {self.name} failed: {error}") from error

    def file_bytes(self) -> int:
        return self.number("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")

    def scrub(self, *, thorough: bool = True) -> bool:
        """`secure_delete` overwrites deleted rows and freed pages, but not the space that a moved row has left."""
        try:
            has_no_strays = not thorough or self._clear_strays()
            return has_no_strays and self._empty_the_log()
        except OSError as error:
            raise StoreError(f"The store {self.name} failed: {error}") from error

    def _clear_strays(self) -> bool:
        query = "SELECT page_count, page_size, auto_vacuum FROM pragma_page_count, pragma_page_size, pragma_auto_vacuum"
        count, size, has_pointer_maps = self.rows(query)[0]
        has_unclear_pages = count > strays.MAX_PAGES or has_pointer_maps  # Others could be taken for those of b-trees.
        if count * size <= _SMALL_BYTES or has_unclear_pages:
            self._check_file()
            self.rows("VACUUM")
            return True
        if not self._empty_the_log():  # Only the file is searched.
            return False
        with forks.held_off():
            pages = strays.Pages(self._path, size)
        found = pages.with_strays()
        while numbers := [*islice(found, _PAGES_AT_ONCE)]:
            if not _succeeds_in_time(partial(self._clear_pages, pages, numbers)):
                return False
            pages.flush()
            time.sleep(_WRITERS_TURN_SECONDS)
        return True

    def _clear_pages(self, pages: strays.Pages, numbers: list[int]) -> bool:
        """False if a reader keeps newer forms of pages in the log."""
        with self._lend(self._pool) as mover, closing(self._connect()) as holder, holder:
            holder.execute("BEGIN IMMEDIATE")
            self._check_file()
            is_busy, logged, moved = mover.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()[0]
            if is_busy or moved < logged:
                return False
            pages.clear(numbers)
            # A commit makes every connection drop the pages that it has cached, and might have written back.
            holder.execute(_COUNT_A_SCRUB)
        return True

    def rebuild(self, table: str) -> None:
        with self.transaction() as connection:
            connection.execute(f"CREATE TABLE rebuilding AS SELECT * FROM {table}")
            connection.execute(f"DELETE FROM {table}")  # This frees, and so overwrites, each of its pages.
            connection.execute(f"INSERT INTO {table} SELECT * FROM rebuilding")
            connection.execute("DROP TABLE rebuilding")

    def _empty_the_log(self) -> bool:
        self._checkpoint()
        # A truncation takes the writers' lock itself. They wait while it waits for readers, so each try is short.
        with self.reading(), closing(self._connect(min(25 * _MOMENT, BUSY_SECONDS))) as connection:
            return _succeeds_in_time(lambda: not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])

    def is_used_by_others(self) -> bool:
        """In WAL mode each open connection holds a shared lock on the file, even while it is idle."""
        self.close()
        with forks.held_off():
            try:
                with closing(self._connect(0)) as connection:
                    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
                    connection.execute("BEGIN EXCLUSIVE")
            except sqlite3.Error as error:
                if self.is_locked(error):
                    return True
                raise self._failure(error) from error
        return False

    @contextmanager
    def changing_format(self, connection: Connection) -> Iterator[None]:
        """Python handles a signal only while its own code runs, which during a statement is in a progress handler."""
        assert isinstance(connection, _Connection)
        connection.set_progress_handler(lambda: 0, _INSTRUCTIONS_BETWEEN_SIGNALS)
        try:
            yield
        except sqlite3.OperationalError as error:
            if _code(error) == sqlite3.SQLITE_INTERRUPT:  # The driver has swallowed what the signal raised.
                raise KeyboardInterrupt from None
            raise
        finally:
            connection.set_progress_handler(None, 0)

    def has_table(self, connection: Connection, name: str) -> bool:
        return connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchone() is not None

    def close(self) -> None:
        """A checkpoint must not open the files again afterwards, when the caller may be deleting their folder."""
        self._is_in_use = False
        if self._settling.acquire(timeout=BUSY_SECONDS):
            self._settling.release()
        self._impatient.close()
        super().close()


def _succeeds_in_time(attempt: Callable[[], bool]) -> bool:
    """For work that a reader may be in the way of."""
    deadline = time.monotonic() + BUSY_SECONDS
    while not attempt():
        if time.monotonic() > deadline:
            return False
        time.sleep(10 * _MOMENT)
    return True


def _inode(path: Path | str) -> int | None:
    try:
        return os.stat(path).st_ino
    except OSError:
        return None


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _use_wal(connection: sqlite3.Connection) -> None:
    """This one statement does not wait for a lock by itself, and processes that start together all run it."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(_MOMENT)
