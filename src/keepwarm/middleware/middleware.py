"""keepwarm.Middleware."""

import asyncio
import logging
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import anthropic
import anyio
import anyio.to_thread
import httpx2
from anthropic import APIRequest, APIResponse, AsyncAPIResponse, AsyncCallNext, CallNext

from keepwarm.core.profiles import UNKNOWN_PLATFORM
from keepwarm.middleware import sdk
from keepwarm.middleware.streams import Tapped
from keepwarm.pipeline import Exchange, Pipeline, Refusal, background
from keepwarm.pipeline.keep_alive import Send
from keepwarm.settings import load_settings
from keepwarm.store.database import open_database
from keepwarm.store.ledger import CLIENT_HUNG_UP

log = logging.getLogger("keepwarm")
_CONNECTION_FAILED = 502


class Middleware(anthropic.Middleware):
    """Keeps the prompt cache through changes of tools and context, for sync and async clients alike.

        client = anthropic.Anthropic(middleware=[keepwarm.Middleware()])

    Keywords are the keys of keepwarm.toml, and outrank it and the KEEPWARM_* variables. List it last.
    """

    def __init__(self, config: str | Path | None = None, **settings: Any) -> None:
        loaded = load_settings(config, **settings)
        self._pipeline = Pipeline(loaded, open_database(loaded.state))
        self._stop: threading.Event | None = None
        self._process = 0
        self._warned = False

    def close(self) -> None:
        """Stop the background work, keep-alive included. It also stops when the middleware is collected."""
        if self._stop:
            self._stop.set()

    def handle(self, request: APIRequest, call_next: CallNext) -> APIResponse[Any]:
        client = sdk.client_of(call_next)
        try:
            trip = self._open(request, client)
        except Refusal as refusal:
            return sdk.refusal_response(refusal, request, client, APIResponse)  # type: ignore[no-any-return]
        if trip is None:
            return call_next(request)
        finish = partial(self._finish, trip, lambda refresh: _whole(call_next(refresh).http_response))
        try:
            response = call_next(trip.outgoing())
            while response.status_code in (400, 413) and trip.exchange.retry(*_whole(response.http_response)):
                response = call_next(trip.outgoing())
            if not trip.receive(response, finish):
                trip.exchange.see_body(response.http_response.read())
                finish(response.status_code)
        except BaseException as error:
            finish(_status_of(error))
            raise
        return response

    async def handle_async(self, request: APIRequest, call_next: AsyncCallNext) -> AsyncAPIResponse[Any]:
        client, in_thread = sdk.client_of(call_next), anyio.to_thread.run_sync
        try:
            trip = await in_thread(self._open, request, client)
        except Refusal as refusal:
            return sdk.refusal_response(refusal, request, client, AsyncAPIResponse)  # type: ignore[no-any-return]
        if trip is None:
            return await call_next(request)
        loop = asyncio.get_running_loop() if self._pipeline.keep_alive else None

        async def refresh(request: APIRequest) -> tuple[int, bytes]:
            return await _whole_async((await call_next(request)).http_response)

        finish = partial(self._finish, trip, lambda r: asyncio.run_coroutine_threadsafe(refresh(r), loop).result(60))  # type: ignore[arg-type]
        try:
            response = await call_next(trip.outgoing())
            while response.status_code in (400, 413):
                if not await in_thread(trip.exchange.retry, *await _whole_async(response.http_response)):
                    break
                response = await call_next(trip.outgoing())
            if not trip.receive(response, finish):
                trip.exchange.see_body(await response.http_response.aread())
                await in_thread(finish, response.status_code)
        except BaseException as error:
            with anyio.CancelScope(shield=True):
                await in_thread(finish, _status_of(error))
            raise
        return response

    def _open(self, request: APIRequest, client: Any) -> "_Trip | None":
        call = sdk.read_call(request, client, self._pipeline.settings)
        if call is None:
            return None
        if self._process != os.getpid():  # threads do not survive a fork
            self._process, self._stop = os.getpid(), background.start(self._pipeline)
            weakref.finalize(self, self._stop.set)
        if call.platform == UNKNOWN_PLATFORM and not self._warned:
            self._warned = True
            log.warning(
                "keepwarm: the client's base URL is an unknown upstream, so no change will be carried. "
                'If it leads to Claude, name the platform, as in Middleware(platform="anthropic").'
            )
        last = client is not None and client.middleware[-1] is self
        return _Trip(request, client, last, self._pipeline.open(call))

    def _finish(self, trip: "_Trip", send: Callable[[APIRequest], tuple[int, bytes]], status: int) -> None:
        trip.exchange.finish(status)
        if self._pipeline.keep_alive:
            self._pipeline.keep_alive.hold(trip.exchange, trip.refresher(send))


@dataclass(slots=True)
class _Trip:
    request: APIRequest
    client: Any
    last: bool  # no other middleware will want to read the body
    exchange: Exchange

    def outgoing(self) -> APIRequest:
        return sdk.rewritten(self.request, self.client, self.last, self.exchange.body, self.exchange.betas)

    def receive(self, response: APIResponse[Any] | AsyncAPIResponse[Any], finish: Callable[[int], None]) -> bool:
        """True if the reply is a stream, which is now being tapped."""
        self.exchange.status = response.status_code
        self.exchange.release()
        streams = self.request.stream and response.http_response.is_success
        if streams:
            response.http_response = Tapped(response.http_response, self.exchange, finish).response()
        response.http_response.headers.update(self.exchange.response_headers())
        return streams

    def refresher(self, send: Callable[[APIRequest], tuple[int, bytes]]) -> Send:
        bare, client, last, betas = sdk.as_refresh(self.request), self.client, self.last, self.exchange.betas
        return lambda body: send(sdk.rewritten(bare, client, last, body, betas))


def _whole(response: httpx2.Response) -> tuple[int, bytes]:
    return response.status_code, response.read()


async def _whole_async(response: httpx2.Response) -> tuple[int, bytes]:
    return response.status_code, await response.aread()


def _status_of(error: BaseException) -> int:
    return _CONNECTION_FAILED if isinstance(error, Exception) else CLIENT_HUNG_UP
