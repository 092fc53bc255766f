"""Requests that were answered while the store was down, kept in memory until it is back.

Their thinking is signed over a head that the store may never have seen. If the conversation later changes that head,
keepwarm needs the old one in order to keep the thinking. The last request of each conversation is enough for that.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from keepwarm import forks
from keepwarm.api.request import Request
from keepwarm.stage.values import Exchange, Unstored

CATCH_UP_SECONDS = 3  # how long after the store's return another worker may need to write its backlog
_MAX_BYTES = 64 * 2**20
_BYTES_BESIDE_THE_BODY = 8 * 2**10  # its headers, and what was seen of its reply


class Answered(NamedTuple):
    request: Unstored
    clues: tuple[int, ...]  # the strong clues of its reply; the first is its key
    with_its_reply: Callable[[Exchange], Exchange]

    @property
    def size(self) -> int:
        return len(self.request.call.body) + _BYTES_BESIDE_THE_BODY


class OthersAreCatchingUp(Exception):
    """The request may continue one that is still in another worker's backlog. It should be opened again later."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class Backlog:
    """Safe to share between threads. When it is full, the conversation that has been quiet for longest goes."""

    def __init__(self) -> None:
        self._start_empty()
        forks.in_each_child(self._start_empty)

    def _start_empty(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[int, Answered] = {}
        self._by_clue: dict[int, Answered] = {}
        self._being_written: set[int] = set()
        self._bytes = 0
        self.store_is_down = False
        self._others_are_done_at = 0.0

    def add(self, entry: Answered) -> None:
        with self._lock:
            self._remove(entry.request.continues)
            self._remove(entry.clues[0])
            self._entries[entry.clues[0]] = entry
            self._by_clue |= dict.fromkeys(entry.clues, entry)
            self._bytes += entry.size
            while self._bytes > _MAX_BYTES:
                self._remove(next(iter(self._entries)))

    def entries(self) -> list[Answered]:
        with self._lock:
            return [*self._entries.values()]

    def continued_by(self, request: Request) -> Answered | None:
        """The newest entry whose reply this request sends back. It may be anybody's."""
        if not self._entries:
            return None
        clues = (clue for message in reversed(request.messages) for clue in message.clues)
        return next(filter(None, map(self._by_clue.get, clues)), None)

    @contextmanager
    def writing(self, entry: Answered) -> Iterator[bool]:
        """Gives False if another thread has the entry. It leaves the backlog unless the block raises."""
        key = entry.clues[0]
        with self._lock:
            is_free = key in self._entries and key not in self._being_written
            if is_free:
                self._being_written.add(key)
        if not is_free:
            yield False
            return
        try:
            yield True
            with self._lock:
                self._remove(key)
        finally:
            self._being_written.discard(key)

    def note_that_the_store_answers(self) -> None:
        if self.store_is_down:
            self._others_are_done_at, self.store_is_down = time.monotonic() + CATCH_UP_SECONDS, False

    def seconds_until_others_are_done(self) -> float:
        """Other workers met the same outage as this one, and see its end at about the same time."""
        return CATCH_UP_SECONDS if self.store_is_down else self._others_are_done_at - time.monotonic()

    def _remove(self, key: int | None) -> None:
        if key is not None and (entry := self._entries.pop(key, None)):
            self._bytes -= entry.size
            for clue in entry.clues:
                self._by_clue.pop(clue, None)
