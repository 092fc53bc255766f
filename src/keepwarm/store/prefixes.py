"""The cache map's table. Every worker and replica reads the same one, and no process keeps a copy."""

from collections.abc import Iterable, Mapping
from hashlib import blake2b
from itertools import chain

from keepwarm.api.limits import LONG, SHORT
from keepwarm.cost.cache_map import Entry, FirstSighting
from keepwarm.cost.sharing import THIS_REQUEST
from keepwarm.store.database import Connection, Database

_FIND = "SELECT digest, expires, since, note FROM prefixes WHERE digest IN ({})"
_BATCH = 8  # A query has a multiple of this many slots, so that few distinct statements are prepared.
_ROW = "(?, ?, ?, ?)"
_UPSERT = f"INSERT INTO prefixes VALUES {_ROW} ON CONFLICT (digest) DO UPDATE SET "
_REPLACE = _UPSERT + "expires = excluded.expires, since = excluded.since, note = excluded.note"
# An entry that was alive when its renewer began has been readable all along.
_RENEW = (
    _UPSERT
    + """expires = CASE WHEN prefixes.expires > excluded.expires THEN prefixes.expires ELSE excluded.expires END,
    note = CASE WHEN prefixes.expires > excluded.expires THEN prefixes.note ELSE excluded.note END,
    since = CASE WHEN prefixes.expires > excluded.expires - excluded.note AND prefixes.since < excluded.since
        THEN prefixes.since ELSE excluded.since END"""
)
_CLAIM = _REPLACE + " WHERE prefixes.expires <= excluded.since RETURNING digest"
_FIRST = f"{_REPLACE} WHERE prefixes.since <= excluded.since - {SHORT} RETURNING digest"
_SWEEP = "DELETE FROM prefixes WHERE digest = ? AND expires < ?"
_SWEPT_AT_ONCE = 5000


class Overtaken(Exception):
    """Another request with the same prefix was stored while this one was being planned."""


class Prefixes:
    """One account's part of the table, for one model. Digests are keyed, so they say nothing without the secret."""

    def __init__(self, database: Database, secret: bytes, account: bytes) -> None:
        self._database, self._keyed = database, blake2b(account, key=secret, digest_size=8)

    def _digest(self, key: int) -> int:
        keyed = self._keyed.copy()
        keyed.update(key.to_bytes(8))
        return int.from_bytes(keyed.digest()) >> 1

    def find(self, keys: Iterable[int]) -> Mapping[int, Entry]:
        if not (by_digest := {self._digest(key): key for key in keys}):
            return {}
        digests = [*by_digest, *[0] * (-len(by_digest) % _BATCH)]
        rows = self._database.rows(_FIND.format(",".join("?" * len(digests))), digests)
        return {by_digest[digest]: Entry(*entry) for digest, *entry in rows}

    def note(self, connection: Connection, sightings: Mapping[int, Entry], request: int, *, insists: bool) -> None:
        """Unless it `insists`, it raises Overtaken for a first sighting that is no longer the first."""
        named = {key: e._replace(note=request) if e.note == THIS_REQUEST else e for key, e in sightings.items()}
        if not insists and (firsts := [key for key, entry in sightings.items() if isinstance(entry, FirstSighting)]):
            rows = sorted((self._digest(key), *named.pop(key)) for key in firsts)
            statement = _FIRST.replace(_ROW, ", ".join([_ROW] * len(rows)))
            if len(connection.execute(statement, [*chain(*rows)]).fetchall()) < len(rows):
                raise Overtaken
        self._write(connection, _REPLACE, named)

    def renew(self, connection: Connection, entries: Mapping[int, Entry]) -> None:
        self._write(connection, _RENEW, entries)

    def refresh(self, lifetimes: Mapping[int, int], now: float) -> None:
        """Keep-alive has read these entries."""
        with self._database.transaction(checked=False) as connection:
            self.renew(connection, {key: Entry(now + seconds, now, seconds) for key, seconds in lifetimes.items()})

    def _write(self, connection: Connection, statement: str, entries: Mapping[int, Entry]) -> None:
        if entries:  # In one order for everybody, or two writers could each wait for the other's row.
            connection.executemany(statement, sorted((self._digest(key), *entry) for key, entry in entries.items()))

    def claim(self, keys: Iterable[int], now: float, seconds: float) -> bool:
        """Take all of these for a while, or none if another request holds any."""
        digests = sorted(map(self._digest, keys))
        with self._database.transaction(checked=False) as connection:
            won = [each for each in digests if connection.execute(_CLAIM, (each, now + seconds, now, 0)).fetchall()]
            if won != digests:
                _release(connection, won)
        return won == digests

    def release(self, connection: Connection, keys: Iterable[int]) -> None:
        _release(connection, sorted(map(self._digest, keys)))


def _release(connection: Connection, digests: list[int]) -> None:
    if digests:
        connection.executemany("DELETE FROM prefixes WHERE digest = ?", [(digest,) for digest in digests])


def sweep(database: Database, now: float) -> None:
    """An entry stays for an hour after it expires, since a conversation's reads may have kept it alive."""
    before = now - LONG
    while old := database.rows("SELECT digest FROM prefixes WHERE expires < ? LIMIT ?", (before, _SWEPT_AT_ONCE)):
        with database.transaction() as connection:
            connection.executemany(_SWEEP, sorted((digest, before) for (digest,) in old))
