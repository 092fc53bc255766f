"""A streamed reply as the SDK's caller reads it, with the driver behind it."""

import os
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import anyio
import httpx2

from keepwarm.engine import Driver
from keepwarm.middleware.transport import SyncChain
from keepwarm.stage.transport import run_now
from keepwarm.store.ledger import CLIENT_HUNG_UP


class Stream(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, source: httpx2.Response, driver: Driver, transport: SyncChain, keeps_open: object) -> None:
        self._source, self._driver, self._transport, self._keeps_open = source, driver, transport, keeps_open
        self._status, self._process = CLIENT_HUNG_UP, os.getpid()

    def __del__(self) -> None:
        """A stream that is dropped unread, as by a cancelled task, is never closed."""
        if not self._driver.is_finished and self._process == os.getpid():
            self._finish_elsewhere()

    def _finish_elsewhere(self) -> None:
        """The garbage collector may be running while this thread holds the store's lock."""
        if not sys.is_finalizing():
            with suppress(RuntimeError):  # The interpreter is exiting.
                threading.Thread(target=self._abandon, name="keepwarm-finish").start()

    def _abandon(self) -> None:
        self._driver.abandon(self._status)

    @property
    def _latest(self) -> httpx2.Response:
        """A paused turn that the driver resumed has had more than one response."""
        return self._transport.http or self._source

    @property
    def elapsed(self) -> timedelta:
        return self._source.elapsed

    def __iter__(self) -> Iterator[bytes]:
        with self._reading():
            while not self._driver.at_end:
                if chunk := run_now(self._driver.next_chunk()):
                    yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._reading():
            while not self._driver.at_end:
                if chunk := await self._driver.next_chunk():
                    yield chunk

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._status = self._transport.status_of(error)
            raise
        self._status = self._source.status_code

    def close(self) -> None:
        self._latest.close()
        if isinstance(sys.exception(), GeneratorExit) and not sys.is_finalizing():
            self._finish_elsewhere()  # The garbage collector is closing a dropped stream.
        else:
            run_now(self._driver.close(self._status))
            self._let_go()

    async def aclose(self) -> None:
        try:
            with anyio.CancelScope(shield=True):
                await self._latest.aclose()
        finally:
            await self._driver.close(self._status)
            self._let_go()

    def _let_go(self) -> None:
        """The caller may keep a finished response for long, and that must not keep a closed middleware at work."""
        self._keeps_open = None
