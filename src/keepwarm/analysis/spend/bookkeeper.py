"""Adding finished requests to the totals, a batch at a time and off the path of any request."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_origin

import msgspec
from msgspec import Struct, field, msgpack

from keepwarm.analysis.pilot.measures import Measures
from keepwarm.analysis.pilot.steps import Finished, Follower, Place
from keepwarm.analysis.spend.counters import Counters, Source
from keepwarm.analysis.spend.losses import losses_among
from keepwarm.api.limits import DAY_SECONDS
from keepwarm.api.profiles import Profiles
from keepwarm.errors import StoreError
from keepwarm.store import queries, totals
from keepwarm.store.ledger import Ledger
from keepwarm.store.totals import Entries, Kind, Loss, Sums


class Books(Struct):
    """What the bookmark holds. It is stored by field name, here and below: give a new field a default."""

    place: Place = field(default_factory=Place)
    counters: Counters = field(default_factory=Counters)


def _counter(kind: Any, value: Any) -> Any:
    assert get_origin(kind) is Counter
    return Counter(value)


_encode = msgpack.Encoder(enc_hook=dict).encode
_decode = msgpack.Decoder(Books, dec_hook=_counter).decode


class Bookkeeper:
    """Safe to share between threads. Any number of them may work on one store."""

    def __init__(self, ledger: Ledger, profiles: Profiles) -> None:
        self._ledger, self._database, self._profiles = ledger, ledger.database, profiles
        self._lock = threading.Lock()
        self._follower = Follower(ledger.database)
        self._revision: int | None = None  # that `_books` is, if it is any
        self._books = Books()

    def catch_up(self) -> None:
        """Count at least what has finished by now. It ends even while requests keep coming."""
        last = queries.id_range(self._database)[1]
        while self.count_some() < math.inf:
            if self._revision is not None and self._books.place.last >= last:
                return

    def count_some(self) -> float:
        """Count one batch. Returns the time up to which requests are counted, or infinity if no more are waiting."""
        with self._lock:
            revision = self._revision
            if revision != totals.revision(self._database) or revision is None:
                revision, self._books = self._load()
            self._revision = None  # until the changes below are stored
            place = self._follower.place = self._books.place
            last = place.last
            steps, has_more = self._follower.next_batch()
            if steps or place.last != last:
                entries = self._count(steps)
                if not totals.add(self._database, revision, _encode(self._books), entries, [each.id for each in steps]):
                    return 0
                revision += 1
            self._revision = revision
            return (steps[-1].started if steps else 0) if has_more else math.inf

    def backlog(self, up_to: float = math.inf) -> int:
        """At most this many requests, with ids `up_to` that one, are newer than the last one counted."""
        first, newest = queries.id_range(self._database)
        last = int(min(newest, up_to))
        counted = self._books.place.last if self._revision is not None else self.books().place.last
        return max(0, last - max(counted, first - 1))

    def books(self) -> Books:
        """As they are stored, whoever counted last."""
        return self._load()[1]

    def amend(self, change: Callable[[Counters], None]) -> None:
        while True:
            revision, books = self._load()
            change(books.counters)
            if totals.add(self._database, revision, _encode(books), Entries({}, {}, {})):
                return

    def _load(self) -> tuple[int, Books]:
        revision, state = totals.bookmark(self._database)
        try:
            return revision, _decode(state) if state else Books()
        except msgspec.DecodeError as error:
            raise StoreError(f"The store is damaged: {error}. Restore a backup.") from error

    def _count(self, steps: Sequence[Finished]) -> Entries:
        ids = [step.id for step in steps]
        losses = losses_among(ids, self._ledger, self._profiles)
        entries, by_source = _sum(steps, totals.amounts(self._database, ids), losses)
        measures = Measures(self._ledger)
        for step in steps:
            measures.add(step)
        if steps:
            self._books.counters.add([each.started for each in steps], by_source, measures, self._profiles)
        return entries


def _sum(
    steps: Sequence[Finished], amounts: Mapping[int, tuple[Any, ...]], losses: Mapping[int, Loss]
) -> tuple[Entries, dict[Source, Sums]]:
    by_conversation, by_source = defaultdict[Any, list[Any]](list), defaultdict[Any, list[Any]](list)
    latest: dict[Any, float] = {}
    for step in steps:
        if (amount := amounts.get(step.id)) is None:
            continue  # It was forgotten just now.
        loss = losses.get(step.id)
        amount += (1, loss.lost_tokens, loss.lost_usd) if loss else (0, 0, 0)
        kind = int(step.started // DAY_SECONDS), step.labels, step.model, step.arm, loss.cause if loss else ""
        by_conversation[key := (step.conversation, kind)].append(amount)
        latest[key] = max(step.started, latest.get(key, 0))
        by_source[kind, step.action, step.kind == "refresh"].append(amount)
    sources = {Source(Kind(*kind), *rest): Sums.of(parts) for (kind, *rest), parts in by_source.items()}
    daily = defaultdict[Kind, list[Sums]](list)
    for source, sums in sources.items():
        daily[source.kind].append(sums)
    own = {(key[0], Kind(*key[1])): (latest[key], Sums.of(parts)) for key, parts in by_conversation.items()}
    return Entries({kind: Sums.of(parts) for kind, parts in daily.items()}, own, losses), sources
