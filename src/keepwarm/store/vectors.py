"""The cache of tools' vectors. It is a file of its own in the user's cache folder, and is safe to lose."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager

import platformdirs

from keepwarm import forks
from keepwarm.errors import StoreError


def read(keys: Iterable[bytes]) -> dict[bytes, bytes]:
    with _connect() as connection:
        sql = "SELECT key, vector FROM vectors WHERE key = ?"
        return dict(row for key in keys for row in connection.execute(sql, (key,)))


def write(vectors: Mapping[bytes, bytes]) -> None:
    with _connect() as connection:
        connection.executemany("REPLACE INTO vectors VALUES (?, ?)", vectors.items())


@contextmanager
def _connect() -> Iterator[sqlite3.Connection]:
    """An open SQLite connection must not cross a fork."""
    folder = None
    try:
        folder = platformdirs.user_cache_path("keepwarm")
        if not folder.is_absolute():  # some versions of platformdirs raise here, and others leave the `~`
            raise RuntimeError("there is no home folder")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = folder / "vectors.db"
        if not path.exists():  # closing any descriptor of the file would drop another thread's SQLite locks
            path.touch(mode=0o600)
        with forks.held_off(), closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB NOT NULL)")
            yield connection
    except (OSError, RuntimeError, sqlite3.Error) as error:
        raise StoreError(f"Cannot cache tool vectors in {folder or 'the cache folder'}: {error}") from error
