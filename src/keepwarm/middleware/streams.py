"""Showing a streamed reply to its exchange while the caller reads it."""

from collections.abc import AsyncIterator, Callable, Iterator

import anyio
import anyio.to_thread
import httpx2

from keepwarm.pipeline import Exchange
from keepwarm.store.ledger import CLIENT_HUNG_UP


class Tapped(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, source: httpx2.Response, exchange: Exchange, finish: Callable[[int], None]) -> None:
        self._source, self._exchange, self._finish = source, exchange, finish
        self._status = CLIENT_HUNG_UP

    def response(self) -> httpx2.Response:
        """The source, decoded. It takes the source's place."""
        source = self._source
        headers = [(k, v) for k, v in source.headers.multi_items() if k not in ("content-encoding", "content-length")]
        return httpx2.Response(
            source.status_code, headers=headers, stream=self, request=source.request, extensions=source.extensions
        )

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._source.iter_bytes():
            if self._exchange.see_chunk(chunk):
                self._exchange.save()
            yield chunk
        self._status = self._source.status_code

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._source.aiter_bytes():
            if self._exchange.see_chunk(chunk):
                await anyio.to_thread.run_sync(self._exchange.save)
            yield chunk
        self._status = self._source.status_code

    def close(self) -> None:
        self._source.close()
        self._finish(self._status)

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._source.aclose()
            await anyio.to_thread.run_sync(self._finish, self._status)
