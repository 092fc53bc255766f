"""Store work on behalf of the event loop, which must never wait for a lock, a disk, a network or long work."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from keepwarm.errors import StoreBusy, StoreError
from keepwarm.store.base import BUSY_SECONDS, Database

log = logging.getLogger("keepwarm")
_T = TypeVar("_T")
_THREADS = 8
_HEAVY_THREADS = 32  # apart from the others, and enough that a few slow requests hold up nobody


class StoreWork:
    """Create it on the event loop that will use it."""

    def __init__(self, database: Database) -> None:
        self.use(database)
        self._threads, self._flusher = ThreadPoolExecutor(_THREADS), ThreadPoolExecutor(1)
        self._heavy, self._prober = ThreadPoolExecutor(_HEAVY_THREADS), ThreadPoolExecutor(1)
        self._probe: asyncio.Future[str | None] | None = None
        self._flush: Future[None] | None = None

    def use(self, database: Database) -> None:
        self._database, self._is_local = database, database.never_wait()

    async def run(self, work: Callable[[], _T], *, heavy: bool = False) -> _T:
        """A local store answers in less time than a hand-over to a thread takes, unless another writer has it."""
        if self._is_local and not heavy:
            try:
                return work()
            except StoreBusy:
                pass
        future = asyncio.wrap_future((self._heavy if heavy else self._threads).submit(work))
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            # A thread cannot be stopped, so the caller gets its result and is cancelled at its next wait.
            await asyncio.wait([future])
            if task := asyncio.current_task():
                task.cancel()
            return future.result()

    async def problem(self, probe: Callable[[], str | None]) -> str | None:
        """What `probe` finds wrong. It queues behind no request, and callers who come together share one."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.wrap_future(self._prober.submit(probe))
        done, _ = await asyncio.wait([self._probe], timeout=BUSY_SECONDS + 0.5)
        if not done:
            return "the store is not answering"
        found = done.pop().result()
        return f"the store {self._database.unfit}" if found and self._database.unfit else found

    def start_flush(self) -> Future[None] | None:
        """Puts new state on the disk while the upstream works. Callers share one that has not begun."""
        if not self._database.owes_flush:
            return None
        self._database.owes_flush = False
        if self._flush is None or self._flush.running() or self._flush.done():
            self._flush = self._flusher.submit(self._flush_now)
        return self._flush

    def _flush_now(self) -> None:
        try:
            self._database.flush()
        except StoreError as error:
            log.error("%s", error)

    def close(self) -> None:
        for threads in (self._threads, self._heavy, self._prober, self._flusher):
            threads.shutdown()


async def flushed(flush: Future[None] | None) -> None:
    if flush and not flush.done():
        done, _ = await asyncio.wait([asyncio.wrap_future(flush)], timeout=BUSY_SECONDS)
        if not done:
            log.error(
                "The store's disk is not answering, so a reply was sent before its conversation was safely on disk. "
                "A power cut now could cost that conversation its thinking."
            )
