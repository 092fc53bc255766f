"""The cache map's table. Every worker and replica reads the same one, and no process keeps a copy."""

from collections.abc import Iterable, Iterator, Mapping
from hashlib import blake2b
from typing import Any

from keepwarm.api.limits import LONG
from keepwarm.cost.cache_map import Entry
from keepwarm.store.base import Connection, Database

_FIND = "SELECT digest, expires, since, note FROM prefixes WHERE digest IN ({})"
_BATCH = 8  # A query has a multiple of this many slots, so that few distinct statements are prepared.
_MOST_SLOTS = 512
_UPSERT = "INSERT INTO prefixes (digest, expires, since, note) VALUES (?, ?, ?, ?) ON CONFLICT (digest) DO UPDATE SET "
# `note` is the entry's lifetime. One that was alive when its renewer began has been readable all along.
_RENEW = (
    _UPSERT
    + """expires = CASE WHEN prefixes.expires > excluded.expires THEN prefixes.expires ELSE excluded.expires END,
    note = CASE WHEN prefixes.expires > excluded.expires THEN prefixes.note ELSE excluded.note END,
    since = CASE WHEN prefixes.expires > excluded.expires - excluded.note AND prefixes.since < excluded.since
        THEN prefixes.since ELSE excluded.since END"""
)
_CLAIM = _UPSERT + "expires = excluded.expires WHERE prefixes.expires <= excluded.since RETURNING digest"
_SWEPT_AT_ONCE = 1000


class Digests:
    """What the store has in place of one account's keys for one model. They say nothing without the secret."""

    def __init__(self, secret: bytes, account: bytes) -> None:
        self._keyed = blake2b(account, key=secret, digest_size=8)
        self._known: dict[int, int] = {}

    def of(self, key: int) -> int:
        if (digest := self._known.get(key)) is None:
            keyed = self._keyed.copy()
            keyed.update(key.to_bytes(8))
            digest = self._known[key] = int.from_bytes(keyed.digest()) >> 1
        return digest

    def select(self, database: Database, query: str, keys: Iterable[int]) -> Iterator[tuple[int, Any]]:
        """Each key that has a row, with the row's other columns."""
        by_digest = {self.of(key): key for key in keys}
        digests = [*by_digest, *[0] * (-len(by_digest) % _BATCH)]
        for start in range(0, len(digests), _MOST_SLOTS):
            some = digests[start : start + _MOST_SLOTS]
            for row in database.rows(query.format(",".join("?" * len(some))), some):
                yield by_digest[row[0]], row[1:]


class Prefixes:
    """One account's part of the table, for one model."""

    def __init__(self, database: Database, digests: Digests) -> None:
        self._database, self._digests = database, digests

    def find(self, keys: Iterable[int]) -> dict[int, Entry]:
        """Entries that have expired may be among them."""
        return {key: Entry(*columns) for key, columns in self._digests.select(self._database, _FIND, keys)}

    def renew(self, connection: Connection, entries: Mapping[int, Entry], released: Iterable[int] = ()) -> None:
        """Also ends the `released` claims.

        Each transaction writes its rows in one statement, in one order, or two could each wait for the other's.
        """
        rows = [(self._digests.of(key), *entry) for key, entry in entries.items()]
        if rows:
            connection.executemany(_RENEW, sorted(rows))
        _release(connection, sorted(map(self._digests.of, released)))

    def refresh(self, lifetimes: Mapping[int, int], now: float) -> None:
        """Keep-alive has read these entries."""
        with self._database.transaction(checked=False) as connection:
            self.renew(connection, {key: Entry(now + seconds, now, seconds) for key, seconds in lifetimes.items()})

    def claim(self, keys: Iterable[int], now: float, seconds: float) -> bool:
        """Take all of these for a while, or none if another request holds any."""
        digests = sorted(map(self._digests.of, keys))
        with self._database.transaction(checked=False) as connection:
            won = [each for each in digests if connection.execute(_CLAIM, (each, now + seconds, now, 0)).fetchall()]
            if won != digests:
                _release(connection, won)
        return won == digests


def _release(connection: Connection, digests: list[int]) -> None:
    if digests:
        connection.executemany("DELETE FROM prefixes WHERE digest = ?", [(digest,) for digest in digests])


def sweep(database: Database, now: float) -> None:
    """An entry stays for an hour after it expires, since a conversation's reads may have kept it alive."""
    delete_older(database, "prefixes", "expires", now - LONG)


def delete_older(database: Database, table: str, column: str, before: float) -> None:
    """In one pass and short transactions, so that no request waits long."""
    query = f"SELECT digest FROM {table} WHERE digest > ? AND {column} < ? ORDER BY digest LIMIT {_SWEPT_AT_ONCE}"
    delete = f"DELETE FROM {table} WHERE digest = ? AND {column} < ?"
    last = -1
    while old := database.column(query, (last, before)):
        with database.transaction() as connection:
            connection.executemany(delete, [(digest, before) for digest in old])
        last = old[-1]
