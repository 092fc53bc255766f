"""Answering one HTTP request: guard it, read it, and hand it to the driver."""

import asyncio
import logging
import posixpath
import re
from functools import cache, partial
from typing import TYPE_CHECKING

from aiohttp import web
from multidict import CIMultiDict

from keepwarm import tracing
from keepwarm.api.limits import MAX_BATCH_BYTES, MAX_BODY_BYTES
from keepwarm.bedrock.driver import Bedrock, as_aws_error
from keepwarm.bedrock.routes import ModelRoute, route_of
from keepwarm.engine import Call, Driver, Engine, Refusal, endpoint_of, telemetry
from keepwarm.errors import StoreError
from keepwarm.gateway import guard, signing
from keepwarm.gateway.intake import Intake, arriving
from keepwarm.gateway.relay import relay, send_whole
from keepwarm.gateway.store_work import StoreWork
from keepwarm.gateway.transport import Forwarding, Shared
from keepwarm.gateway.upstream import end_to_end
from keepwarm.settings import Holder
from keepwarm.stage.call import Endpoint
from keepwarm.store.base import BUSY_SECONDS
from keepwarm.store.ledger import CLIENT_HUNG_UP
from keepwarm.text import printable

if TYPE_CHECKING:
    from keepwarm.analysis.metrics import Metrics

log = logging.getLogger("keepwarm.requests")
_OTHER_MODEL_PATHS = re.compile(r"/(invoke|converse)[\w-]*$|/chat/completions$|/v1/responses$")
_REFUSED = "keepwarm answered by itself, and the error says why"
_NOT_READ = "this is not a Messages request, so it is passed on as sent"
_PROBES = ("/livez", "/readyz", "/healthz")
_UNREAD_FORMATS = {
    "OpenAI Chat Completions": re.compile(r"/chat/completions$"),
    "OpenAI Responses": re.compile(r"/responses$"),
    "text completions": re.compile(r"(/v1/complete|(?<!/chat)/completions)$"),
    "Gemini": re.compile(r":(generateContent|streamGenerateContent)$"),
}


def _metrics_of(engine: Engine) -> "Metrics":
    from keepwarm.analysis.metrics import Metrics

    return Metrics(engine.ledger, engine.settings.profiles)


class Gateway:
    """Create it on the event loop that will run it."""

    def __init__(self, engine: Engine) -> None:
        self._platform = engine.settings.platform_name
        self._store = StoreWork(engine.ledger.database)
        self._shared = Shared(engine.settings, self._store)
        self._upstream = self._shared.upstream
        self.use(engine)
        self._running, self._draining = 0, False
        self._unlogged_formats = dict(_UNREAD_FORMATS)
        if tracing.is_asked_for() and not tracing.is_installed():
            log.warning(
                "The OTEL_ variables ask for spans, but none will be sent, because OpenTelemetry is not installed. "
                "Run: pip install 'keepwarm[otel]'"
            )
        self._loop = asyncio.get_running_loop()

    def use(self, engine: Engine) -> None:
        """For the requests that come from now on."""
        self._engine, self._settings, self._bedrock = engine, engine.settings, Bedrock(engine)
        self._store.use(engine.ledger.database)
        self._metrics = cache(partial(_metrics_of, engine))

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
        telemetry.flush()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._running += 1
        try:
            response = await self._route(request)
        except Refusal as refusal:
            log.warning("%s %s %s was refused: %s", refusal.status, request.method, printable(request.path), refusal)
            refusal = as_aws_error(refusal) if signing.is_for_aws(request) else refusal
            headers = {"keepwarm-action": "passed", "keepwarm-reason": _REFUSED} | refusal.headers
            response = web.Response(status=refusal.status, body=refusal.body, headers=headers)
        finally:
            self._running -= 1
        if self._draining or not request.content.at_eof():
            response.force_close()
        return response

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        path = posixpath.normpath(request.path)
        if path in _PROBES and request.method in ("GET", "HEAD"):
            return await self._probe(request, path)
        guard.check_origin(request, self._settings)
        holder = guard.check_token(request, self._settings, bearer=path == "/metrics")
        guard.check_target(request)
        if path == "/metrics" and request.method == "GET":
            return await self._metrics_page()
        if self._settings.sign:
            signing.check_signable(request.method, request.path)
        if endpoint := endpoint_of(request.method, path):
            return await self._reconcile(request, holder, *endpoint)
        if request.method == "POST" and (route := route_of(path)):
            return await self._reconcile(request, holder, "count" if route.counts else "messages", route.model, route)
        if self._engine.enforcing and request.method == "POST" and _OTHER_MODEL_PATHS.search(path):
            raise Refusal(400, "the tool policy cannot check requests in this format. Send them to /v1/messages.")
        if request.method == "POST":
            self._note_if_unmetered(path)
        return await self._pass(request)

    def _note_if_unmetered(self, path: str) -> None:
        for name in [name for name, pattern in self._unlogged_formats.items() if pattern.search(path)]:
            del self._unlogged_formats[name]
            log.warning(
                "Requests in the %s format are unmetered: they pass through unchanged, and are in no ledger, total or "
                "metric. Have the client or its proxy send them as /v1/messages. This is logged once.",
                name,
            )

    async def _probe(self, request: web.BaseRequest, path: str) -> web.Response:
        """Only /healthz asks the store. All replicas share it, so its outage is no reason to take one of them out."""
        if "origin" in request.headers:
            guard.check_origin(request, self._settings)
        problem = "draining" if self._draining and path != "/livez" else None
        if path == "/healthz" and not problem:
            problem = await self._store.problem(self._engine.store_problem)
        return web.json_response({"status": problem or "ok"}, status=503 if problem else 200)

    async def _metrics_page(self) -> web.Response:
        metrics = self._metrics
        try:
            body = await self._store.run(lambda: metrics().render(), heavy=True)
            return web.Response(body=body, headers={"content-type": "text/plain; version=0.0.4"})
        except StoreError as error:
            log.error("%s", error)
            raise Refusal(503, "the store is unavailable, and the metrics are kept in it. See the log.") from error

    async def _pass(self, request: web.BaseRequest) -> web.StreamResponse:
        body = arriving(request, self._settings.client_timeout_seconds) if request.body_exists else None
        headers = end_to_end(request.headers)
        async with await self._upstream.send(
            request.method, request.raw_path, headers, body, decompress=False
        ) as reply:
            headers = end_to_end(reply.headers)
            headers.update({"keepwarm-action": "passed", "keepwarm-reason": _NOT_READ})
            patience, download = self._settings.client_timeout_seconds, self._upstream.download(reply)
            response, status = await relay(request, reply, headers, patience, download.read_chunk, download.at_end)
        log.info("%s %s %s was passed on as sent.", status, request.method, printable(request.path))
        return response

    async def _reconcile(
        self,
        request: web.BaseRequest,
        holder: Holder | None,
        endpoint: Endpoint,
        model: str | None,
        route: ModelRoute | None = None,
    ) -> web.StreamResponse:
        limit = MAX_BATCH_BYTES if endpoint == "batch" else MAX_BODY_BYTES
        intake, headers = Intake(self._shared.in_flight, self._settings, limit), end_to_end(request.headers)
        transport = None
        try:
            call, compressed = await self._read(request, intake, headers, endpoint, model)
            call.fixed_labels = holder.labels if holder else None
            engine = self._engine.for_call(call)
            transport = Forwarding(self._shared, engine.settings, call, request.raw_path, headers, compressed)
            del compressed  # The transport lets go of it once it is sent.
            driver = self._bedrock.driver(route, call, transport) if route else Driver(engine, call, transport)
            body = await driver.start()
            if not call.body:
                intake.release()
            return await self._answer(request, driver, transport, body)
        except MemoryError as error:
            raise Refusal(503, "the gateway is short of memory. Try again.") from error
        finally:
            intake.release()
            if transport and transport.reply:
                transport.reply.http.release()

    async def _read(
        self, request: web.BaseRequest, intake: Intake, headers: CIMultiDict[str], endpoint: Endpoint, model: str | None
    ) -> tuple[Call, bytes | None]:
        """The call, and the body as it came if that was compressed."""
        body, compressed, untouchable = await intake.read(request), None, None
        seen = request.headers.copy()
        if len(betas := seen.getall("anthropic-beta", ())) > 1:
            seen["anthropic-beta"] = headers["anthropic-beta"] = ",".join(betas)
        identity = signing.take_identity(seen) if self._settings.sign else ""
        if not self._settings.sign and signing.is_signed(request):
            untouchable = signing.SIGNED_BY_THE_CALLER
            self._bedrock.warn_once(signing.CANNOT_HELP)
        elif (encoding := headers.get("content-encoding", "identity").lower()) != "identity":
            if (plain := await intake.inflate(body, encoding)) is None:
                untouchable = "unreadable body: it cannot be decompressed"
            else:
                body, compressed = plain, body
        call = Call(body, seen, self._settings.upstream, self._platform, endpoint, model, request.path, untouchable)
        call.identity = identity
        return call, compressed

    async def _answer(
        self, request: web.BaseRequest, driver: Driver, transport: Forwarding, body: bytes | None
    ) -> web.StreamResponse:
        assert transport.reply
        reply, patience = transport.reply.http, self._settings.client_timeout_seconds
        headers = end_to_end(reply.headers)
        headers.popall("content-encoding", None)
        headers.popall("content-length", None)
        headers.update(driver.headers)
        if body is not None:
            whole = web.Response(status=reply.status, reason=reply.reason, headers=headers, body=body)
            await send_whole(request, whole, len(body), patience)
            return whole
        status = CLIENT_HUNG_UP
        try:
            response, status = await relay(request, reply, headers, patience, driver.next_chunk, lambda: driver.at_end)
        finally:
            await driver.close(status)
        return response
