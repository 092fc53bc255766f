"""The SQLite backend: one owner-only file in WAL mode."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from keepwarm.errors import StoreBusy, StoreError
from keepwarm.store.database import Connection, Database

BUSY_SECONDS = 5


class SQLite(Database):
    dialect: ClassVar = {"integer_key": "INTEGER PRIMARY KEY AUTOINCREMENT", "clustered": "WITHOUT ROWID"}

    def __init__(self, path: Path, *, create: bool) -> None:
        self.name = str(path)
        if not create and not path.exists():
            raise StoreError(f"There is no store at {path}. Run `keepwarm serve` first, or name one with --state.")
        self._path = path.absolute()
        self._idle: list[sqlite3.Connection] = []
        self._impatient: dict[int, sqlite3.Connection] = {}
        self._process = os.getpid()
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not path.exists():
                # SQLite gives its -wal and -shm files the mode of this one.
                os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            connection = self._connect(BUSY_SECONDS)
            self._idle.append(connection)
            self.version(connection)
            _use_wal(connection)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"Cannot open the store {path}: {error}. Repair it, or choose another --state.") from error

    def _connect(self, patience: float) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode=rw"
        connection = sqlite3.connect(uri, patience, isolation_level=None, check_same_thread=False, uri=True)
        # A commit outlives the process at once, and a power cut from the next checkpoint on.
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute("PRAGMA secure_delete = ON")
        return connection

    def never_wait(self) -> bool:
        connection = self._impatient[threading.get_ident()] = self._connect(0)
        connection.execute("PRAGMA wal_autocheckpoint = 20000")  # `maintain` does it sooner, off this thread
        return True

    def maintain(self) -> None:
        self.rows("PRAGMA wal_checkpoint(PASSIVE)")

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        if self._process != os.getpid():  # a connection must not be used, or closed, across a fork
            self._inherited, self._idle, self._impatient = (self._idle, self._impatient), [], {}
            self._process = os.getpid()
        impatient = connection = self._impatient.get(threading.get_ident())
        try:
            yield (connection := connection or self._borrow())
        except sqlite3.Error as error:
            busy = impatient and getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
            raise (StoreBusy if busy else StoreError)(f"The store {self.name} failed: {error}") from error
        finally:
            if connection and not impatient:
                self._idle.append(connection)

    def _borrow(self) -> sqlite3.Connection:
        try:
            return self._idle.pop()
        except IndexError:
            return self._connect(BUSY_SECONDS)

    @contextmanager
    def transaction(self, *, exclusive: bool = False) -> Iterator[Connection]:
        with self.reading() as connection, connection:  # type: ignore[attr-defined]
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    def has_table(self, connection: Connection, name: str) -> bool:
        return connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchone() is not None

    def close(self) -> None:
        for connection in (*self._idle, *self._impatient.values()):
            connection.close()
        self._idle, self._impatient = [], {}


def _use_wal(connection: sqlite3.Connection) -> None:
    """This one statement does not wait for a lock by itself, and processes that start together all run it."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
