"""This process's copy of the counts, and the events that it has yet to add to those in the store.

A young application's events are stored with each request, so that workers which serve only one request learn together.
A busy one's are stored in batches.
"""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from keepwarm.api.memo import Memo
from keepwarm.cost.counts import Answered, Counts, Event
from keepwarm.cost.forecast import Forecast
from keepwarm.store import sightings
from keepwarm.store.base import Connection, Database

_APPLICATIONS = 4000  # whose counts are kept in memory
_STALE_SECONDS = 10
_STALE_SHARE, _LARGEST_BATCH = 16, 256  # Counts are stored once they have grown by a 16th, or by so many replies.


@dataclass(slots=True)
class _Copy:
    counts: Counts
    read_at: float
    unsaved: list[Event] = field(default_factory=list)
    unsaved_replies: int = 0
    forecast: tuple[Counts, Forecast] | None = None  # of an application, with the account's counts that it rests on

    def is_due(self, events: Iterable[Event], now: float) -> bool:
        is_news = not self.counts.replays_thinking and any(
            isinstance(event, Answered) and event.replayed_thinking for event in events
        )
        batch = min(self.counts.replies // _STALE_SHARE, _LARGEST_BATCH)
        return is_news or self.unsaved_replies >= batch or abs(now - self.read_at) >= _STALE_SECONDS / 2


class Learning:
    """Safe to share between threads."""

    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.Lock()
        self._copies: Memo[_Copy] = Memo(_APPLICATIONS)

    def counts(self, whose: int, now: float) -> Counts:
        return self._copy(whose, now).counts

    def forecast(self, account: int, app: int, now: float) -> Forecast:
        prior, own = self._copy(account, now).counts, self._copy(app, now)
        if own.forecast is None or own.forecast[0] is not prior:
            own.forecast = prior, Forecast(prior, own.counts, now)
        return own.forecast[1]

    def _copy(self, whose: int, now: float) -> _Copy:
        copy = self._copies.get(whose)
        if copy is None:
            return self._copies.put(whose, _Copy(sightings.read_counts(self._database, whose), now), 1)
        is_stale = abs(now - copy.read_at) >= _STALE_SECONDS or copy.counts.replies < _STALE_SHARE
        if is_stale:
            copy.counts, copy.read_at, copy.forecast = sightings.read_counts(self._database, whose), now, None
        return copy

    def learn(self, connection: Connection, events: Mapping[int, list[Event]], now: float) -> None:
        """`events` are by application or account. Their rows are taken in one order, which avoids a deadlock."""
        for whose in sorted(events):
            copy = self._copies.get(whose) or self._copies.put(whose, _Copy(Counts(), now), 1)
            with self._lock:
                copy.unsaved += events[whose]
                copy.unsaved_replies += 1
                if not copy.is_due(events[whose], now):
                    continue
                batch, copy.unsaved, copy.unsaved_replies = copy.unsaved, [], 0
            copy.counts = sightings.add_to_counts(connection, whose, batch, now)
            copy.read_at, copy.forecast = now, None
