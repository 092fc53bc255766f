"""Reading a request's body within the limits."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, nullcontext

from aiohttp import compression_utils, web
from aiohttp.http import HttpProcessingError

from keepwarm.engine import Refusal
from keepwarm.gateway.memory import room_for_bodies
from keepwarm.settings import Settings

SLOWEST_BYTES_PER_SECOND = 100_000
_DECOMPRESSORS: dict[str, Callable[[], compression_utils.DecompressionBaseHandler]] = {
    "gzip": lambda: compression_utils.ZLibDecompressor("gzip"),
    "deflate": lambda: compression_utils.ZLibDecompressor("deflate"),
    "br": compression_utils.BrotliDecompressor,
    "zstd": compression_utils.ZSTDDecompressor,
}
_INFLATE_STEP = 2**20
_LARGE_SHARE = 1 / 16


class InFlight:
    """The bytes of all request bodies now in memory."""

    def __init__(self, settings: Settings) -> None:
        self.size = self.room = room_for_bodies(settings)
        self._turn = asyncio.Lock()

    def turn(self, body: bytes) -> AbstractAsyncContextManager[object]:
        """Rewriting a body briefly takes many times its size, so those that are large for this memory take turns."""
        return self._turn if len(body) > self.size * _LARGE_SHARE else nullcontext()


class Intake:
    """One request's share of the bytes in flight. `release` gives it back."""

    def __init__(self, in_flight: InFlight, settings: Settings, limit: int) -> None:
        self._in_flight, self._settings, self._limit = in_flight, settings, limit
        self._taken = 0

    def release(self) -> None:
        self._in_flight.room += self._taken
        self._taken = 0

    def _check(self, total: int, more: int) -> None:
        if total > self._limit or self._taken + more > self._in_flight.size:
            limit = min(self._limit, self._in_flight.size)
            advice = "" if limit == self._limit else ", or give the gateway more memory and raise max_in_flight_mb"
            raise Refusal(413, f"the request is larger than {limit / 2**20:.4g} MB. Send less{advice}.")
        if more > self._in_flight.room:
            raise Refusal(
                503,
                "the gateway has no room for this request until others have finished. Try again. "
                "If this happens often, give it more memory and raise max_in_flight_mb.",
            )

    def _take(self, total: int, more: int) -> None:
        self._check(total, more)
        self._in_flight.room -= more
        self._taken += more

    async def read(self, request: web.BaseRequest) -> bytes:
        self._check(request.content_length or 0, request.content_length or 0)
        chunks, size = [], 0
        async for chunk in arriving(request, self._settings.client_timeout_seconds):
            chunks.append(chunk)
            size += len(chunk)
            self._take(size, len(chunk))
        return b"".join(chunks)

    async def inflate(self, body: bytes, encoding: str) -> bytes | None:
        """None if it cannot be decompressed. It works in steps, so that a bomb is refused before it fills memory."""
        if encoding not in _DECOMPRESSORS:
            return None
        decompressor, chunks, size = _DECOMPRESSORS[encoding](), [], 0
        while body or decompressor.data_available:
            try:
                chunk, body = decompressor.decompress_sync(body, max_length=_INFLATE_STEP), b""
            except Exception:  # each codec has errors of its own
                return None
            chunks.append(chunk)
            size += len(chunk)
            self._take(size, len(chunk))
            await asyncio.sleep(0)
        return b"".join(chunks)


async def arriving(request: web.BaseRequest, patience: float) -> AsyncIterator[bytes]:
    """The body. After `patience` seconds of silence, or as many behind the slowest rate, the client is refused."""
    if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    content, left, taken = request.content, patience, 0
    try:
        # Other ways to read would join the chunks that are waiting, which copies them.
        while not content.at_eof():
            if content.total_bytes > taken:
                chunk, _ = await content.readchunk()
            else:
                began = time.monotonic()
                async with asyncio.timeout(left):
                    chunk, _ = await content.readchunk()
                left -= time.monotonic() - began
            left, taken = min(patience, left + len(chunk) / SLOWEST_BYTES_PER_SECOND), taken + len(chunk)
            yield chunk
    except TimeoutError as error:
        raise Refusal(408, "the request's body came too slowly. Send it again.") from error
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise Refusal(400, "the request's body is not valid HTTP. Check its length and chunking.") from error
