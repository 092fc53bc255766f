"""Tools' vectors kept on disk, so that a restart or a changed catalogue embeds only what is new."""

import logging
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import numpy as np
import platformdirs
from numpy.typing import NDArray

logger = logging.getLogger(__name__)
_UNUSABLE = (OSError, sqlite3.Error)


def cached_vectors(
    keys: Sequence[bytes], dimensions: int, embed: Callable[[int], NDArray[np.float32]]
) -> NDArray[np.float32]:
    """A row for each key: the stored one, or else `embed(position)`. An unusable cache costs only time."""
    vectors = np.zeros((len(keys), dimensions), np.float32)
    missing = set(range(len(keys)))
    with suppress(*_UNUSABLE), _database() as database:
        for position, key in enumerate(keys):
            row = database.execute("SELECT vector FROM vectors WHERE key = ?", (key,)).fetchone()
            if row and len(row[0]) == vectors[position].nbytes:
                vectors[position] = np.frombuffer(row[0], np.float32)
                missing.remove(position)
    for position in missing:
        vectors[position] = embed(position)
    if missing:
        try:
            with _database() as database:
                rows = ((keys[position], vectors[position].tobytes()) for position in missing)
                database.executemany("REPLACE INTO vectors VALUES (?, ?)", rows)
        except _UNUSABLE as error:
            logger.warning("Cannot cache tool vectors in %s: %s", platformdirs.user_cache_path("keepwarm"), error)
    return vectors


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    path = platformdirs.user_cache_path("keepwarm") / "vectors.db"
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB NOT NULL)")
        yield database
