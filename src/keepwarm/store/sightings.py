"""When each prefix was last sent, and the counts of how often prefixes come again. Losing either costs only money."""

from collections.abc import Iterable, Mapping

from msgspec import DecodeError, msgpack

from keepwarm.cost.counts import KEPT_SECONDS, Counts, Event
from keepwarm.cost.sightings import Sighting, read_sighting
from keepwarm.cost.tuning import INTERVAL_ENDS
from keepwarm.store.base import Connection, Database
from keepwarm.store.prefixes import Digests, delete_older

_FIND = "SELECT digest, sighting FROM sightings WHERE digest IN ({})"
_NOTE = """INSERT INTO sightings (digest, sent, sighting) VALUES (?, ?, ?)
    ON CONFLICT (digest) DO UPDATE SET sent = excluded.sent, sighting = excluded.sighting"""
# Writing the row as it is takes its lock, and so makes other processes add their own events after these.
_TAKE_COUNTS = """INSERT INTO counts (digest, sent, counts) VALUES (?, ?, NULL)
    ON CONFLICT (digest) DO UPDATE SET sent = excluded.sent RETURNING counts"""
_read_counts = msgpack.Decoder(Counts).decode


class Sightings:
    """One account's, for one model."""

    def __init__(self, database: Database, digests: Digests) -> None:
        self._database, self._digests = database, digests

    def find(self, keys: Iterable[int]) -> dict[int, Sighting]:
        return {key: read_sighting(data) for key, (data,) in self._digests.select(self._database, _FIND, keys)}

    def note(self, connection: Connection, sightings: Mapping[int, Sighting]) -> None:
        if sightings:  # In one order for everybody, or two writers could each wait for the other's row.
            rows = [(self._digests.of(key), each.at, msgpack.encode(each)) for key, each in sightings.items()]
            connection.executemany(_NOTE, sorted(rows))

    def forget(self, connection: Connection, keys: Iterable[int]) -> None:
        if digests := sorted(map(self._digests.of, keys)):
            connection.executemany("DELETE FROM sightings WHERE digest = ?", [(digest,) for digest in digests])


def read_counts(database: Database, whose: int) -> Counts:
    """`whose` is the keyed hash of an application or of an account."""
    rows = database.rows("SELECT counts FROM counts WHERE digest = ?", (whose,))
    return _decoded(rows[0][0] if rows else None)


def add_to_counts(connection: Connection, whose: int, events: Iterable[Event], now: float) -> Counts:
    counts = _decoded(connection.execute(_TAKE_COUNTS, (whose, now)).fetchall()[0][0])
    for event in events:
        counts.add(event)
    counts.compact(now)
    connection.execute("UPDATE counts SET counts = ? WHERE digest = ?", (msgpack.encode(counts), whose))
    return counts


def _decoded(data: bytes | None) -> Counts:
    try:
        return _read_counts(data) if data else Counts()
    except DecodeError:
        return Counts()  # They can be learnt again, so damage here need not stop a request.


def sweep(database: Database, now: float) -> None:
    delete_older(database, "sightings", "sent", now - INTERVAL_ENDS[-1])
    delete_older(database, "counts", "sent", now - KEPT_SECONDS)
