"""The SQLite backend: one owner-only file in WAL mode."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from keepwarm.errors import StoreError
from keepwarm.store.database import Connection, Database

BUSY_SECONDS = 5


class SQLite(Database):
    integer_key = "INTEGER PRIMARY KEY"

    def __init__(self, path: Path, *, create: bool) -> None:
        self.name = str(path)
        if not create and not path.exists():
            raise StoreError(f"There is no store at {path}. Run `keepwarm serve` first, or name one with --state.")
        self._lock = threading.RLock()
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not path.exists():
                # SQLite gives its -wal and -shm files the mode of this one.
                os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
            self._connection = sqlite3.connect(path, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            self.version(self._connection)
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.execute("PRAGMA synchronous = NORMAL")
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"Cannot open the store {path}: {error}. Repair it, or choose another --state.") from error

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._lock:
            try:
                yield self._connection
            except sqlite3.Error as error:
                raise StoreError(f"The store {self.name} failed: {error}") from error

    @contextmanager
    def transaction(self, *, exclusive: bool = False) -> Iterator[Connection]:
        with self.reading() as connection, self._connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    def has_table(self, connection: Connection, name: str) -> bool:
        return connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchone() is not None

    def close(self) -> None:
        with self._lock:
            self._connection.close()
