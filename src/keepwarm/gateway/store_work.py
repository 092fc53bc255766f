"""Store work on behalf of the event loop, which must never wait for a lock, a disk or a network."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from keepwarm.errors import StoreBusy, StoreError
from keepwarm.store.database import Database

log = logging.getLogger("keepwarm")
_T = TypeVar("_T")
_THREADS = 8  # and so PostgreSQL connections, per worker


class StoreWork:
    """Create it on the event loop that will use it."""

    def __init__(self, database: Database) -> None:
        self._database, self._is_local = database, database.never_wait()
        self._threads, self._flusher = ThreadPoolExecutor(_THREADS), ThreadPoolExecutor(1)
        self._flush: Future[None] | None = None

    async def run(self, work: Callable[[], _T], *, heavy: bool = False) -> _T:
        """A local store answers in less time than a hand-over to a thread takes, unless another writer has it."""
        if self._is_local and not heavy:
            try:
                return work()
            except StoreBusy:
                pass
        future = asyncio.wrap_future(self._threads.submit(work))
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            # A thread cannot be stopped, so the caller gets its result and is cancelled at its next wait.
            await asyncio.wait([future])
            if task := asyncio.current_task():
                task.cancel()
            return future.result()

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
        self._threads.shutdown()
        self._flusher.shutdown()


async def flushed(flush: Future[None] | None) -> None:
    if flush and not flush.done():
        await asyncio.shield(asyncio.wrap_future(flush))
