"""Following the ledger: each finished request once, with what only its ancestors can tell."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from keepwarm.store.database import Database

_BATCH = 500  # small, so that a gateway's event loop is never kept waiting for the interpreter
_LINKS = 50_000
_LATE_IDS = 1000  # on PostgreSQL a row can appear after one with a higher id
_GOES_ON = (None, "tool_use", "pause_turn", "compaction")
_LINK_COLUMNS = "id, parent, started, new_input, results, tools"
_SELECT = f"""SELECT {_LINK_COLUMNS}, conversation, kind, arm, model, action, status, error, stop_reason, input_tokens,
    read_tokens, write_5m_tokens + write_1h_tokens, output_tokens, cost_usd, saved_usd, first_output_ms, total_ms
    FROM requests"""


class Link(Struct, gc=False):
    """What a request hands down to the next."""

    task_began: float | None  # None if the user's turn is not in the ledger
    results: tuple[tuple[str, bool], ...]  # of the calls in its parent's reply: the tool, and whether it failed
    tools: bytes | None


class Step(NamedTuple):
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
    link: Link
    before: Link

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


_NO_PARENT = Link(None, (), None)


class Follower:
    """Reads the requests that started at `since` or later, however they were ordered in finishing."""

    def __init__(self, database: Database, since: float = 0) -> None:
        self._database, self._since = database, since
        earlier = "SELECT id FROM requests WHERE started < ? ORDER BY id DESC LIMIT 1"
        found = database.rows(earlier, (since,)) if since else []
        self._floor = self._last = max(0, found[0][0] - _LATE_IDS) if found else 0
        self._seen = 0
        self._running: set[int] = set()
        self._absent: set[int] = set()
        self._links: dict[int, Link] = {}

    def lost_rows(self) -> bool:
        """Whether something that it has read was deleted since."""
        query = "SELECT COUNT(*) FROM requests WHERE id > ? AND id <= ?"
        return bool(self._database.rows(query, (self._floor, self._last))[0][0] < self._seen)

    def new_steps(self) -> Iterator[Step]:
        waiting = sorted(self._running | self._absent)
        for start in range(0, len(waiting), _BATCH):
            ids = waiting[start : start + _BATCH]
            rows = self._database.rows(f"{_SELECT} WHERE id IN ({', '.join('?' * len(ids))}) ORDER BY id", ids)
            found = {row[0] for row in rows}
            self._seen += len(found & self._absent)
            self._absent -= found
            self._running -= found
            yield from self._steps(rows)
        while rows := self._database.rows(f"{_SELECT} WHERE id > ? ORDER BY id LIMIT {_BATCH}", (self._last,)):
            last = rows[-1][0]
            self._absent.update(range(max(self._last, last - _LATE_IDS) + 1, last))
            self._absent = {each for each in self._absent if each > last - _LATE_IDS} - {row[0] for row in rows}
            self._seen, self._last = self._seen + len(rows), last
            yield from self._steps(rows)

    def _steps(self, rows: list[Any]) -> Iterator[Step]:
        if len(self._links) > _LINKS:
            self._links = dict([*self._links.items()][-_LINKS // 2 :])
        for row in rows:
            before = self._links.get(row[1]) or self._ancestor(row[1])
            link = self._link(row, before)
            if row[11] is None:
                self._running.add(row[0])
            elif row[2] >= self._since:
                yield tuple.__new__(Step, (*row, link, before))

    def _link(self, row: Sequence[Any], before: Link) -> Link:
        request, _, started, new_input, results, tools = row[:6]
        link = self._links[request] = Link(started if new_input else before.task_began, _results(results), tools)
        return link

    def _ancestor(self, request: int | None) -> Link:
        """Read back as far as the user's turn."""
        chain = []
        while request is not None and request not in self._links:
            found = self._database.rows(f"SELECT {_LINK_COLUMNS} FROM requests WHERE id = ?", (request,))
            chain += found
            request = found[0][1] if found and not found[0][3] else None
        link = _NO_PARENT if request is None else self._links[request]
        for row in reversed(chain):
            link = self._link(row, link)
        return link


@lru_cache(1024)
def _results(stored: str) -> tuple[tuple[str, bool], ...]:
    return msgspec.json.decode(stored, type=tuple[tuple[str, bool], ...])
