"""The SQLite backend: one owner-only file in WAL mode."""

import math
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from keepwarm.errors import StoreBusy, StoreError
from keepwarm.store.database import BUSY_SECONDS, Connection, Database

_MOMENT = 0.01  # seconds; longer than another worker's ordinary commit
_FLUSH_SECONDS = 0.1  # less than any model takes to answer
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_sync = getattr(os, "fdatasync", os.fsync)


class _ThreadState(threading.local):
    impatient: sqlite3.Connection | None = None


class SQLite(Database):
    dialect: ClassVar = {"integer_key": "INTEGER PRIMARY KEY AUTOINCREMENT", "clustered": "WITHOUT ROWID"}
    _errors = (sqlite3.Error,)

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._path, self._thread = path.resolve(), _ThreadState()
        self._wal, self._flush_at = f"{self._path}-wal", 0.0
        self._impatient: list[sqlite3.Connection] = []
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                # SQLite gives its -wal and -shm files the mode of this one.
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
            if not self._path.is_file():
                raise OSError("it is not a regular file")
            self._idle.append(connection := self._connect())
            self._check_is_ours(connection)
            for file in (self._path, Path(self._wal), Path(f"{self._path}-shm")):
                with suppress(FileNotFoundError):
                    if file.stat().st_mode & 0o077:
                        file.chmod(0o600)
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

    def _connect(self, patience: float = BUSY_SECONDS) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode=rw"
        connection = sqlite3.connect(uri, timeout=patience, isolation_level=None, check_same_thread=False, uri=True)
        # A commit outlives the process at once, and a power cut from the next `flush` on.
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA secure_delete = ON")
        return connection

    def _failure(self, error: Any) -> StoreError:
        if _code(error) in _DAMAGED:
            self.damage = f"The store {self.name} is damaged: {error}. Restore a backup."
            return StoreError(self.damage)
        busy = self._thread.impatient and _code(error) == sqlite3.SQLITE_BUSY
        return (StoreBusy if busy else StoreError)(f"The store {self.name} failed: {error}")

    def never_wait(self) -> bool:
        connection = self._thread.impatient = self._connect()
        connection.execute(f"PRAGMA busy_timeout = {_MOMENT * 1000:.0f}")
        connection.execute("PRAGMA wal_autocheckpoint = 20000")  # `maintain` does it sooner, off this thread
        self._impatient.append(connection)
        return True

    def reading(self) -> AbstractContextManager[Connection]:
        connection = self._thread.impatient
        return self._lend(connection) if connection else super().reading()

    @contextmanager
    def _lend(self, connection: sqlite3.Connection) -> Iterator[Connection]:
        try:
            yield connection
        except sqlite3.Error as error:
            raise self._failure(error) from error

    @contextmanager
    def transaction(self, *, exclusive: bool = False, durable: bool = False) -> Iterator[Connection]:
        with self.reading() as connection, connection:  # type: ignore[attr-defined]
            connection.execute("BEGIN IMMEDIATE")
            yield connection
        if not durable:
            self._flush_soon()
        elif self._thread.impatient:
            self.owes_flush = True
        else:
            self.flush()

    def _flush_soon(self) -> None:
        """One flush serves all the commits of its interval."""

        def flush() -> None:
            with suppress(StoreError):  # the next commit or checkpoint reports it
                self.flush()

        if (now := time.monotonic()) >= self._flush_at:
            self._flush_at, timer = now + _FLUSH_SECONDS, threading.Timer(_FLUSH_SECONDS, flush)
            timer.daemon = True
            with suppress(RuntimeError):  # the interpreter is exiting
                timer.start()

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

    def maintain(self) -> None:
        self.rows("PRAGMA wal_checkpoint(PASSIVE)")

    def scrub(self, rebuild_up_to: float = math.inf) -> bool:
        if self.rows("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")[0][0] <= rebuild_up_to:
            self.rows("VACUUM")  # secure_delete misses the copy that a row can leave when it moves between pages
        # Writers wait while a truncation waits for readers, so each try is short.
        with self.reading(), closing(self._connect(10 * _MOMENT)) as connection:
            deadline = time.monotonic() + BUSY_SECONDS
            while connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                if time.monotonic() > deadline:
                    return False
                time.sleep(10 * _MOMENT)
        return True

    def has_table(self, connection: Connection, name: str) -> bool:
        return connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchone() is not None

    def close(self) -> None:
        while self._impatient:
            self._impatient.pop().close()
        super().close()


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
