"""Answering one HTTP request: guard, read, rewrite, forward, record."""

import asyncio
import logging
import posixpath
import re
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from keepwarm.api.limits import MAX_BATCH_BYTES, MAX_BODY_BYTES
from keepwarm.engine import Call, Engine, Exchange, Refusal, endpoint_of
from keepwarm.engine.call import Endpoint
from keepwarm.errors import StoreError
from keepwarm.gateway import guard
from keepwarm.gateway.intake import InFlight, Intake, arriving
from keepwarm.gateway.relay import relay, send_whole
from keepwarm.gateway.store_work import StoreWork, flushed
from keepwarm.gateway.upstream import NETWORK_ERRORS, Upstream, end_to_end, unreachable
from keepwarm.planner.recovery import REFUSALS
from keepwarm.store.database import BUSY_SECONDS
from keepwarm.store.ledger import CLIENT_HUNG_UP
from keepwarm.text import printable

if TYPE_CHECKING:
    from keepwarm.analysis.metrics import Metrics

log = logging.getLogger("keepwarm.requests")
_T = TypeVar("_T")
_INLINE_BYTES = 256 * 2**10  # more new text than this is read in a thread, so that it does not stall the others
_INLINE_HISTORY_BYTES = 2 * 2**20
_OTHER_MODEL_PATHS = re.compile(r"/(invoke|converse)[\w-]*$|/chat/completions$|/v1/responses$")


class Gateway:
    """Create it on the event loop that will run it."""

    def __init__(self, engine: Engine) -> None:
        self._pipeline, self._settings = engine, engine.settings
        self._platform = self._settings.platform_name
        self._upstream = Upstream(self._settings)
        self._in_flight = InFlight(self._settings)
        self._store = StoreWork(engine.ledger.database)
        self._running, self._draining = 0, False
        self._loop = asyncio.get_running_loop()

    async def drain(self) -> None:
        """Wait for the running requests. From now on each response closes its connection."""
        self._draining = True
        await self._until_idle(self._settings.drain_seconds)

    async def _until_idle(self, seconds: float) -> None:
        deadline = self._loop.time() + seconds
        while self._running and self._loop.time() < deadline:
            await asyncio.sleep(0.02)

    async def close(self) -> None:
        await self._until_idle(BUSY_SECONDS)  # the requests that were cut off are still being recorded
        await self._upstream.close()
        self._store.close()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._running += 1
        try:
            response = await self._route(request)
        except Refusal as refusal:
            log.warning("%s %s %s refused: %s", refusal.status, request.method, printable(request.path), refusal)
            headers = refusal.headers | {"keepwarm-action": "passed", "keepwarm-reason": "refused by keepwarm"}
            response = web.Response(status=refusal.status, body=refusal.body, headers=headers)
        finally:
            self._running -= 1
        if self._draining or not request.content.at_eof():
            response.force_close()
        return response

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        path = posixpath.normpath(request.path)
        if path == "/healthz" and request.method in ("GET", "HEAD"):
            return await self._health(request)
        guard.check_origin(request, self._settings)
        guard.check_token(request, self._settings, bearer=path == "/metrics")
        guard.check_target(request)
        if path == "/metrics" and request.method == "GET":
            return await self._store.run(self._metrics_page, heavy=True)
        if endpoint := endpoint_of(request.method, path):
            return await self._reconcile(request, *endpoint)
        if self._pipeline.enforcing and request.method == "POST" and _OTHER_MODEL_PATHS.search(path):
            raise Refusal(400, "the tool policy cannot check this endpoint. Use /v1/messages.")
        return await self._pass(request)

    async def _health(self, request: web.BaseRequest) -> web.Response:
        if "origin" in request.headers:
            guard.check_origin(request, self._settings)
        problem = "draining" if self._draining else await self._store.problem(self._pipeline.store_problem)
        return web.json_response({"status": problem or "ok"}, status=503 if problem else 200)

    @cached_property
    def _metrics(self) -> "Metrics":
        from keepwarm.analysis.metrics import Metrics

        return Metrics(self._pipeline.ledger, self._settings.profiles)

    def _metrics_page(self) -> web.Response:
        try:
            return web.Response(body=self._metrics.render(), headers={"content-type": "text/plain; version=0.0.4"})
        except StoreError as error:
            log.error("%s", error)
            raise Refusal(503, "the store is unavailable. See the gateway's log.") from error

    async def _pass(self, request: web.BaseRequest) -> web.StreamResponse:
        body = arriving(request, self._settings.client_timeout_seconds) if request.body_exists else None
        headers = end_to_end(request.headers)
        async with await self._upstream.send(
            request.method, request.raw_path, headers, body, decompress=False
        ) as reply:
            headers = end_to_end(reply.headers)
            headers.update({"keepwarm-action": "passed", "keepwarm-reason": "not a Messages request"})
            response, status = await relay(request, reply, headers, self._settings.client_timeout_seconds)
        log.info("%s %s %s passed", status, request.method, printable(request.path))
        return response

    async def _reconcile(self, request: web.BaseRequest, endpoint: Endpoint, model: str | None) -> web.StreamResponse:
        intake = Intake(self._in_flight, self._settings, MAX_BATCH_BYTES if endpoint == "batch" else MAX_BODY_BYTES)
        exchange, status, headers = None, CLIENT_HUNG_UP, end_to_end(request.headers)
        try:
            call, compressed = await self._read(request, intake, headers, endpoint, model)
            exchange = await self._rewrite(call, partial(self._pipeline.open, call))
            reply, error, flush = await self._send(request, exchange, headers, compressed)
            async with reply:
                exchange.status, compressed = reply.status, None
                exchange.release()
                if not call.body:
                    intake.release()
                await flushed(flush)
                response, status = await self._answer(request, exchange, reply, error)
            return response
        except Refusal as refusal:
            status = refusal.status
            raise
        except MemoryError as error:
            status = 503
            raise Refusal(status, "the gateway is short of memory. Try again.") from error
        except Exception:
            status = 500
            raise
        finally:
            intake.release()
            if exchange and not exchange.finished:
                await self._record(exchange, partial(exchange.finish, status))
            if exchange and self._pipeline.keep_alive:
                self._pipeline.keep_alive.hold(exchange, partial(self._refresh, request.raw_path, headers))

    async def _rewrite(self, call: Call, work: Callable[[], _T]) -> _T:
        """keepwarm's own work grows with the body. A user's pattern can be slow on any."""
        if _is_quick(call.body) and not self._settings.volatile:
            return await self._store.run(work)
        async with self._in_flight.turn(call.body):
            return await self._store.run(work, heavy=True)

    async def _record(self, exchange: Exchange, write: Callable[[], None]) -> None:
        await self._store.run(write, heavy=self._settings.record and len(exchange.call.body) > _INLINE_BYTES)

    async def _read(
        self, request: web.BaseRequest, intake: Intake, headers: CIMultiDict[str], endpoint: Endpoint, model: str | None
    ) -> tuple[Call, bytes | None]:
        """The call, and the body as it came if that was compressed."""
        body, compressed, untouchable = await intake.read(request), None, None
        seen = request.headers.copy()
        if len(betas := seen.getall("anthropic-beta", ())) > 1:
            seen["anthropic-beta"] = headers["anthropic-beta"] = ",".join(betas)
        if headers.get("authorization", "").startswith("AWS4-") or "X-Amz-Signature=" in request.raw_path:
            untouchable = "the body is signed (SigV4), so it cannot be changed; use keepwarm.Middleware"
        elif (encoding := headers.get("content-encoding", "identity").lower()) != "identity":
            if (plain := await intake.inflate(body, encoding)) is None:
                untouchable = "unreadable body: it cannot be decompressed"
            else:
                body, compressed = plain, body
        call = Call(body, seen, self._settings.upstream, self._platform, endpoint, model, request.path, untouchable)
        return call, compressed

    async def _send(
        self, request: web.BaseRequest, exchange: Exchange, headers: CIMultiDict[str], compressed: bytes | None
    ) -> tuple[aiohttp.ClientResponse, bytes | None, Future[None] | None]:
        """The upstream's last word, its body if that had to be read, and the flush of the request's state."""
        call = exchange.call
        headers.popall("content-length", None)
        if not call.untouchable:
            headers["accept-encoding"] = "identity"  # a compressor would hold events back
        while True:
            if compressed and exchange.body is not call.body:
                headers.popall("content-encoding", None)
                compressed = None
            if not call.untouchable and ",".join(exchange.betas) != headers.get("anthropic-beta", "").replace(" ", ""):
                headers["anthropic-beta"] = ",".join(exchange.betas)
                if not exchange.betas:
                    del headers["anthropic-beta"]
            body, flush = compressed or exchange.body, self._store.start_flush()
            reply = await self._upstream.send("POST", request.raw_path, headers, body, decompress=True)
            if reply.status not in REFUSALS:
                return reply, None, flush
            error = await _whole(reply)
            if not await self._rewrite(call, partial(exchange.retry, reply.status, error)):
                return reply, error, flush

    async def _answer(
        self, request: web.BaseRequest, exchange: Exchange, reply: aiohttp.ClientResponse, body: bytes | None
    ) -> tuple[web.StreamResponse, int]:
        headers = end_to_end(reply.headers)
        headers.popall("content-encoding", None)
        headers.popall("content-length", None)
        headers.update(exchange.response_headers())
        if body is None and reply.headers.get("content-type", "").startswith("text/event-stream"):
            patience = self._settings.client_timeout_seconds
            return await relay(
                request, reply, headers, patience, exchange.see_chunk, partial(self._record, exchange, exchange.save)
            )
        exchange.see_body(body := await _whole(reply) if body is None else body)
        await self._record(exchange, exchange.finish)
        response = web.Response(status=reply.status, reason=reply.reason, headers=headers, body=body)
        await send_whole(request, response, len(body), self._settings.client_timeout_seconds)
        return response, reply.status

    def _refresh(self, target: str, headers: CIMultiDict[str], body: bytes) -> tuple[int, bytes]:
        """Called from the keep-alive's thread."""

        async def send() -> tuple[int, bytes]:
            headers.popall("content-encoding", None)
            reply = await self._upstream.send(
                "POST", target.replace(":streamRaw", ":raw"), headers, body, decompress=True
            )
            return reply.status, await _whole(reply)

        return asyncio.run_coroutine_threadsafe(send(), self._loop).result()


def _is_quick(body: bytes) -> bool:
    """Small, or mostly earlier messages, which the reader remembers. A wrong guess costs only time."""
    if len(body) <= _INLINE_BYTES:
        return True
    if len(body) > _INLINE_HISTORY_BYTES:
        return False
    first, last = body.find(b'"role"', 0, _INLINE_BYTES), body.rfind(b'"role"', -_INLINE_BYTES)
    return min(first, last) >= 0 and len(body) - (last - first) <= _INLINE_BYTES


async def _whole(reply: aiohttp.ClientResponse) -> bytes:
    try:
        return await reply.read()
    except NETWORK_ERRORS as error:
        raise unreachable(error) from error
