"""Following the ledger: each finished request once, with what only its ancestors can tell."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from keepwarm.api.limits import DAY_SECONDS
from keepwarm.store import queries
from keepwarm.store.base import Database

_BATCH = 500  # Small batches never keep a gateway's event loop waiting for the interpreter.
_LINKS = 50_000
_LATE_IDS = 2000  # On PostgreSQL a row can appear after one with a higher id.
_LONGEST_SECONDS = DAY_SECONDS  # A request that has run for longer belonged to a process that died.
_GOES_ON = (None, "tool_use", "pause_turn", "compaction")


class Handover(Struct, gc=False):
    """What a request hands down to the next."""

    task_began: float | None  # None if the user's turn is not in the ledger
    results: tuple[tuple[str, bool], ...]  # of the calls in its parent's reply: the tool, and whether it failed
    tools: bytes | None


class Finished(NamedTuple):
    """A finished request: the columns of `queries.measured` in their order, and then what its ancestors tell."""

    id: int
    parent: int | None
    started: float
    new_input: int
    results: str
    tools: bytes | None
    conversation: str
    kind: str
    arm: str
    model: str
    action: str
    status: int
    error: str | None
    stop_reason: str | None
    uncached: int | None
    read: int
    written: int
    output: int
    cost_usd: float | None
    saved_usd: float | None
    first_output_ms: float | None
    total_ms: float
    deferred_tools: int
    searches: int
    empty_searches: int
    search_ms: float | None
    labels: str
    link: Handover
    before: Handover

    @property
    def answered(self) -> bool:
        return self.status < 300 and self.error is None

    @property
    def task_ms(self) -> float | None:
        """From the user's turn, if this reply is the final answer."""
        if self.stop_reason in _GOES_ON or self.link.task_began is None or not self.answered:
            return None
        return (self.started - self.link.task_began) * 1000 + self.total_ms

    def calls(self) -> Iterator[tuple[str, bool, bool]]:
        """The tool, whether it failed, and whether it had just failed. A request that got no answer is sent again."""
        if self.answered:
            for name, failed in self.link.results:
                yield name, failed, (name, True) in self.before.results


_NO_PARENT = Handover(None, (), None)


class Place(Struct):
    """How far a follower has come."""

    last: int = 0
    running: dict[int, float] = {}  # requests before that one which had not finished, with their start
    absent: set[int] = set()


class Follower:
    """Reads the requests that started at `since` or later, however they were ordered in finishing."""

    def __init__(self, database: Database, since: float = 0) -> None:
        self._database, self._since = database, since
        self._floor = max(0, queries.last_id_before(database, since) - _LATE_IDS) if since else 0
        self.place = Place(self._floor)
        self._seen = 0
        self._links: dict[int, Handover] = {}

    def lost_rows(self) -> bool:
        """Whether something that it has read was deleted since."""
        return queries.count_between(self._database, self._floor, self.place.last) < self._seen

    def new_steps(self) -> Iterator[Finished]:
        has_more = True
        while has_more:
            steps, has_more = self.next_batch()
            yield from steps

    def next_batch(self) -> tuple[list[Finished], bool]:
        """Some steps, and whether more may follow at once."""
        place = self.place
        awaited = queries.finished_among(self._database, [*place.running, *place.absent])
        fresh = queries.measured_after(self._database, place.last, _BATCH)
        for request, *_ in awaited:
            self._seen += request in place.absent
            place.absent.discard(request)
            place.running.pop(request, None)
        if fresh:
            last, _, started = fresh[-1][:3]
            skipped = {*range(max(place.last, last - _LATE_IDS) + 1, last)}.difference([row[0] for row in fresh])
            place.absent = {each for each in place.absent | skipped if each > last - _LATE_IDS}
            place.running = {each: at for each, at in place.running.items() if at > started - _LONGEST_SECONDS}
            self._seen, place.last = self._seen + len(fresh), last
        return [*self._steps(awaited + fresh)], len(fresh) == _BATCH

    def _steps(self, rows: list[Any]) -> Iterator[Finished]:
        if len(self._links) > _LINKS:
            self._links = dict([*self._links.items()][-_LINKS // 2 :])
        for row in rows:
            before = self._links.get(row[1]) or self._ancestor(row[1])
            link = self._link(row, before)
            step = tuple.__new__(Finished, (*row, link, before))
            if step.status is None:
                self.place.running[step.id] = step.started
            elif step.started >= self._since:
                yield step

    def _link(self, row: Sequence[Any], before: Handover) -> Handover:
        request, _, started, new_input, results, tools = row[:6]
        link = self._links[request] = Handover(started if new_input else before.task_began, _results(results), tools)
        return link

    def _ancestor(self, request: int | None) -> Handover:
        """Read back as far as the user's turn."""
        chain = []
        while request is not None and request not in self._links:
            found = queries.measured(self._database, [request])
            chain += found
            request = found[0][1] if found and not found[0][3] else None
        link = _NO_PARENT if request is None else self._links[request]
        for row in reversed(chain):
            link = self._link(row, link)
        return link


@lru_cache(1024)
def _results(stored: str) -> tuple[tuple[str, bool], ...]:
    return msgspec.json.decode(stored, type=tuple[tuple[str, bool], ...])
