"""The driver's transport for the gateway: one client's request, forwarded on the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

import aiohttp
from multidict import CIMultiDict

from keepwarm.bedrock import frames
from keepwarm.bedrock.routes import without_a_stream
from keepwarm.engine import Call, Refusal, Transport, Whole, Wire
from keepwarm.gateway.intake import InFlight
from keepwarm.gateway.signing import SigningUpstream
from keepwarm.gateway.store_work import StoreWork, flushed
from keepwarm.gateway.upstream import NETWORK_ERRORS, Upstream, unreachable
from keepwarm.settings import Settings
from keepwarm.stage.call import CUSTOMER_HEADER
from keepwarm.stage.transport import Send
from keepwarm.store.ledger import CLIENT_HUNG_UP

_T = TypeVar("_T")
_INLINE_BYTES = 256 * 2**10  # More new text than this is read in a thread, so that it does not stall the others.
_INLINE_HISTORY_BYTES = 2 * 2**20
_STREAMS = ("text/event-stream", frames.CONTENT_TYPE)


class Shared:
    """What all requests of one gateway use. Create it on the event loop that will run them."""

    def __init__(self, settings: Settings, store: StoreWork) -> None:
        self.store, self.loop = store, asyncio.get_running_loop()
        self.upstream = SigningUpstream(settings) if settings.sign else Upstream(settings)
        self.in_flight = InFlight(settings)


class Arriving:
    def __init__(self, http: aiohttp.ClientResponse, upstream: Upstream) -> None:
        self.http, self.status, self._body = http, http.status, upstream.download(http)
        self.is_stream = http.headers.get("content-type", "").startswith(_STREAMS)

    @property
    def at_end(self) -> bool:
        return self._body.at_end()

    async def read(self) -> bytes:
        try:
            return await self._body.read()
        except NETWORK_ERRORS as error:
            raise unreachable(error) from error

    async def read_chunk(self) -> bytes:
        return await self._body.read_chunk()


class Forwarding(Transport):
    """`settings` are its application's. `compressed` is the body as it came, to send if keepwarm changes nothing."""

    reply: Arriving | None = None

    def __init__(
        self,
        shared: Shared,
        settings: Settings,
        call: Call,
        target: str,
        headers: CIMultiDict[str],
        compressed: bytes | None,
    ) -> None:
        self._shared, self._settings, self._call, self._target = shared, settings, call, target
        self._headers, self._compressed = headers, compressed
        self._is_inflated = compressed is not None
        headers.popall("content-length", None)
        if not call.untouchable:
            headers["accept-encoding"] = "identity"  # A compressor would hold events back.

    async def send(self, wire: Wire) -> Arriving:
        headers, call, compressed = self._headers, self._call, self._compressed
        self._compressed = None
        if self._is_inflated and not (compressed and wire.pieces is call.body):
            headers.popall("content-encoding", None)
            compressed = None
        if not call.untouchable and ",".join(wire.betas) != headers.get("anthropic-beta", "").replace(" ", ""):
            headers["anthropic-beta"] = ",".join(wire.betas)
            if not wire.betas:
                del headers["anthropic-beta"]
        flush = self._shared.store.start_flush()
        body = compressed or wire.pieces
        http = await self._shared.upstream.send("POST", self._target, headers, body, decompress=True)
        self.reply = Arriving(http, self._shared.upstream)
        await flushed(flush)
        return self.reply

    async def work(self, work: Callable[[], _T], *, is_planning: bool) -> _T:
        """keepwarm's own work grows with the body. A user's pattern can be slow on any."""
        shared, body = self._shared, self._call.body
        if not is_planning:
            return await shared.store.run(work, heavy=self._settings.record and len(body) > _INLINE_BYTES)
        if _is_quick(body) and not self._settings.volatile:
            return await shared.store.run(work)
        async with shared.in_flight.turn(body):
            return await shared.store.run(work, heavy=True)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    def status_of(self, error: BaseException) -> int:
        if isinstance(error, Refusal):
            return error.status
        return 503 if isinstance(error, MemoryError) else 500 if isinstance(error, Exception) else CLIENT_HUNG_UP

    def for_refreshes(self) -> Send:
        shared, own_headers = self._shared, self._headers
        target = without_a_stream(self._target.replace(":streamRaw", ":raw"))

        async def send(wire: Wire) -> Whole:
            headers = own_headers.copy()
            headers.popall("content-encoding", None)
            if wire.is_for_all_users:
                headers.popall(CUSTOMER_HEADER, None)
            headers["accept"] = "application/json"
            async with await shared.upstream.send("POST", target, headers, wire.body, decompress=True) as http:
                body = await Arriving(http, shared.upstream).read()
            return Whole(http.status, body, retry_after=http.headers.get("retry-after"))

        return lambda wire: asyncio.run_coroutine_threadsafe(send(wire), shared.loop).result()


def _is_quick(body: bytes) -> bool:
    """Small, or mostly earlier messages, which the reader remembers. A wrong guess costs only time."""
    if len(body) <= _INLINE_BYTES:
        return True
    if len(body) > _INLINE_HISTORY_BYTES:
        return False
    last = body.rfind(b'"role"', -_INLINE_BYTES)
    room_before_the_first = _INLINE_BYTES - (len(body) - last)
    return last >= 0 and body.rfind(b'"role"', 0, room_before_the_first) >= 0
