"""The driver's transport for the SDK, in its sync and async forms: the rest of the middleware chain."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

import anyio.from_thread
import anyio.lowlevel
import httpx2
from anthropic import APIRequest, APIStatusError

from keepwarm import forks
from keepwarm.cost.forecast import REFRESH_LEAD_SECONDS
from keepwarm.engine import Transport, Whole, Wire
from keepwarm.middleware import sdk
from keepwarm.middleware.threads import in_thread
from keepwarm.stage.call import CUSTOMER_HEADER
from keepwarm.stage.transport import Response, Send

_T = TypeVar("_T")


class SyncChain(Transport):
    """`answer` is what the chain last returned, which the caller gets in the end."""

    answer: Any = None
    http: httpx2.Response | None = None  # the upstream's own response in that

    def __init__(
        self,
        request: APIRequest,
        call_next: Callable[[APIRequest], Any],
        *,
        as_bytes: bool,
        untouchable: bool,
        check_open: Callable[[], object],
    ) -> None:
        self._request, self._call_next, self._check_open = request, call_next, check_open
        self._as_bytes, self._untouchable = as_bytes, untouchable

    def _outgoing(self, wire: Wire) -> APIRequest:
        return (
            self._request if self._untouchable else sdk.rewritten(self._request, wire.body, wire.betas, self._as_bytes)
        )

    def _response(self, kind: type["_Sync"]) -> Response:
        http = self.http = sdk.http_of(self.answer)
        return kind(http, is_stream=self._request.stream and http.is_success) if http else Whole(200, b"")

    async def send(self, wire: Wire) -> Response:
        self.answer = self._call_next(self._outgoing(wire))
        return self._response(_Sync)

    async def work(self, work: Callable[[], _T], *, is_planning: bool) -> _T:
        return _unforked(work)

    def status_of(self, error: BaseException) -> int:
        return error.status_code if isinstance(error, APIStatusError) else super().status_of(error)

    def for_refreshes(self) -> Send:
        bare, as_bytes, check_open, post = sdk.as_refresh(self._request), self._as_bytes, self._check_open, self._post()

        def send(wire: Wire) -> Whole:
            check_open()
            request = sdk.without_header(bare, CUSTOMER_HEADER) if wire.is_for_all_users else bare
            return post(sdk.rewritten(request, wire.body, wire.betas, as_bytes))

        return send

    def _post(self) -> Callable[[APIRequest], Whole]:
        call_next = sdk.without_request(self._call_next)

        def post(request: APIRequest) -> Whole:
            http = _http(call_next(request))
            return Whole(http.status_code, http.read(), retry_after=http.headers.get("retry-after"))

        return post


class AsyncChain(SyncChain):
    """Create it on the client's event loop."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._loop = anyio.lowlevel.current_token()

    async def send(self, wire: Wire) -> Response:
        # Decoding a large body would hold up the loop.
        outgoing = self._outgoing(wire) if self._as_bytes else await in_thread(self._outgoing, wire)
        await anyio.lowlevel.checkpoint_if_cancelled()
        self.answer = await self._call_next(outgoing)
        return self._response(_Async)

    async def work(self, work: Callable[[], _T], *, is_planning: bool) -> _T:
        return await in_thread(_unforked, work)

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    def _post(self) -> Callable[[APIRequest], Whole]:
        """Keep-alive runs in a thread, and an async client's connections belong to its loop."""
        call_next, loop = sdk.without_request(self._call_next), self._loop

        async def post(request: APIRequest, asked: float) -> Whole:
            if time.monotonic() - asked > REFRESH_LEAD_SECONDS / 2:
                raise TimeoutError  # The loop stood still, and by now this could pay for a write.
            http = _http(await call_next(request))
            return Whole(http.status_code, await http.aread(), retry_after=http.headers.get("retry-after"))

        def from_thread(request: APIRequest) -> Whole:
            if isinstance(native := loop.native_token, asyncio.AbstractEventLoop) and not native.is_running():
                raise TimeoutError  # Nothing would ever send it.
            return anyio.from_thread.run(post, request, time.monotonic(), token=loop)

        return from_thread


class _Sync:
    def __init__(self, http: httpx2.Response, *, is_stream: bool) -> None:
        self._http, self.status, self.is_stream, self.at_end = http, http.status_code, is_stream, False
        self._chunks: Iterator[bytes] = http.iter_bytes()

    async def read(self) -> bytes:
        return self._http.read()

    async def read_chunk(self) -> bytes:
        chunk = next(self._chunks, None)
        self.at_end = chunk is None
        return chunk or b""


class _Async(_Sync):
    _async_chunks: AsyncIterator[bytes] | None = None

    async def read(self) -> bytes:
        return await self._http.aread()

    async def read_chunk(self) -> bytes:
        self._async_chunks = self._async_chunks or self._http.aiter_bytes()
        chunk = await anext(self._async_chunks, None)
        self.at_end = chunk is None
        return chunk or b""


def _unforked(work: Callable[[], _T]) -> _T:
    with forks.held_off():  # Lazy imports and cached properties take locks too.
        return work()


def _http(answer: Any) -> httpx2.Response:
    return sdk.http_of(answer) or answer.http_response
