"""One attempt of the SDK's, tied to its exchange: what to send, and showing it the reply as the caller reads."""

import os
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import anyio
import httpx2
from anthropic import APIRequest, APIStatusError

from keepwarm import forks
from keepwarm.engine import Call
from keepwarm.middleware import sdk
from keepwarm.middleware.shared import Shared
from keepwarm.middleware.threads import in_thread
from keepwarm.store.ledger import CLIENT_HUNG_UP

Refresh = Callable[[APIRequest], tuple[int, bytes]]
_CONNECTION_FAILED = 502


class Trip:
    """Making one, `retry` and `finish` block on the store, and `outgoing` may decode the whole body."""

    def __init__(self, shared: Shared, call: Call, request: APIRequest, as_bytes: bool, refresh: Refresh) -> None:
        self.exchange = shared.engine.open(call)
        self._shared, self._request, self._as_bytes, self._refresh = shared, request, as_bytes, refresh
        self._finishing = threading.Lock()

    def outgoing(self) -> APIRequest:
        exchange = self.exchange
        if exchange.call.untouchable:
            return self._request
        return sdk.rewritten(self._request, exchange.body, exchange.betas, self._as_bytes)

    def retry(self, status: int, body: bytes) -> APIRequest | None:
        """What to send in place of a request that the API refused, if anything."""
        with forks.held_off():
            return self.outgoing() if self.exchange.retry(status, body) else None

    def receive(self, response: httpx2.Response) -> httpx2.Response | None:
        """For a stream, the tapped response that takes its place and will finish the trip."""
        self.exchange.status = response.status_code
        self.exchange.release()
        response.headers.update(self.exchange.response_headers())
        return _Tapped(response, self).response() if self._request.stream and response.is_success else None

    def finish(self, status: int, body: bytes | None = None) -> None:
        """Only the first call counts."""
        if not self._finishing.acquire(blocking=False):
            return
        with forks.held_off():
            if body is not None:
                self.exchange.see_body(body)
            self.exchange.finish(status)
        if keep_alive := self._shared.engine.keep_alive:
            # What is held must not refer to this trip, which would keep the engine's threads running.
            bare, betas, as_bytes = sdk.as_refresh(self._request), self.exchange.betas, self._as_bytes
            refresh = self._refresh
            keep_alive.hold(self.exchange, lambda wire: refresh(sdk.rewritten(bare, wire, betas, as_bytes)))


def status_of(error: BaseException) -> int:
    if isinstance(error, APIStatusError):
        return error.status_code
    return _CONNECTION_FAILED if isinstance(error, Exception) else CLIENT_HUNG_UP


class _Tapped(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, source: httpx2.Response, trip: Trip) -> None:
        self._source, self._trip, self._exchange = source, trip, trip.exchange
        self._status, self._process = CLIENT_HUNG_UP, os.getpid()

    def __del__(self) -> None:
        """A stream that is dropped unread, as by a cancelled task, is never closed."""
        if not self._exchange.finished and self._process == os.getpid():
            self._finish_elsewhere()

    def _finish_elsewhere(self) -> None:
        """The garbage collector may be running while this thread holds the store's lock."""
        if not sys.is_finalizing():
            with suppress(RuntimeError):  # the interpreter is exiting
                threading.Thread(target=self._trip.finish, args=(self._status,), name="keepwarm-finish").start()

    def response(self) -> httpx2.Response:
        """The source, decoded. It takes the source's place."""
        source = self._source
        headers = [(k, v) for k, v in source.headers.raw if k.lower() not in (b"content-encoding", b"content-length")]
        return httpx2.Response(
            source.status_code, headers=headers, stream=self, request=source.request, extensions=source.extensions
        )

    @property
    def elapsed(self) -> timedelta:
        return self._source.elapsed

    def __iter__(self) -> Iterator[bytes]:
        with self._reading():
            for chunk in self._source.iter_bytes():
                if self._exchange.see_chunk(chunk):
                    self._exchange.save()
                yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with self._reading():
            async for chunk in self._source.aiter_bytes():
                if self._exchange.see_chunk(chunk):
                    await in_thread(self._exchange.save)
                yield chunk

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._status = status_of(error)
            raise
        self._status = self._source.status_code

    def close(self) -> None:
        self._source.close()
        if isinstance(sys.exception(), GeneratorExit) and not sys.is_finalizing():
            self._finish_elsewhere()  # the garbage collector is closing a dropped stream
        else:
            self._trip.finish(self._status)

    async def aclose(self) -> None:
        try:
            with anyio.CancelScope(shield=True):
                await self._source.aclose()
        finally:
            await in_thread(self._trip.finish, self._status)
