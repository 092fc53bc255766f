"""keepwarm.Middleware."""

import logging
import time
from pathlib import Path
from typing import Any

import anthropic
import anyio
import anyio.from_thread
import anyio.lowlevel
import httpx2
from anthropic import APIRequest, APIResponse, AsyncAPIResponse, AsyncCallNext, CallNext

from keepwarm import forks
from keepwarm.api.profiles import UNKNOWN_PLATFORM
from keepwarm.engine import Refusal
from keepwarm.errors import KeepwarmError, StoreError
from keepwarm.middleware import sdk
from keepwarm.middleware.shared import Shared, share
from keepwarm.middleware.threads import in_thread
from keepwarm.middleware.trip import Refresh, Trip, status_of
from keepwarm.planner.recovery import REFUSALS
from keepwarm.planner.refresh import LEAD_SECONDS
from keepwarm.settings import load_settings

log = logging.getLogger("keepwarm")


class Middleware(anthropic.Middleware):
    """Keeps the prompt cache through changes of tools and context, for sync and async clients alike.

        client = anthropic.Anthropic(middleware=[keepwarm.Middleware()])

    Keywords are the keys of keepwarm.toml, and outrank it and the KEEPWARM_* variables. List it last.
    """

    def __init__(self, config: str | Path | None = None, **settings: Any) -> None:
        with forks.held_off():
            self._shared: Shared | None = share(load_settings(config, **settings))

    def close(self) -> None:
        """End keep-alive and let go of the store. Calls under way finish; later ones are an error."""
        self._shared = None

    def handle(self, request: APIRequest, call_next: CallNext) -> APIResponse[Any]:
        client = sdk.client_of(call_next)
        try:
            trip = self._open(request, client, lambda refresh: _whole(_http(call_next(refresh))))
        except Refusal as refusal:
            return sdk.refusal_response(refusal, request, client, APIResponse)
        if trip is None:
            return call_next(request)
        try:
            response = call_next(trip.outgoing())
            while (refused := _refused(response)) and (again := trip.retry(*_whole(refused))):
                response = call_next(again)
            if (http := sdk.http_of(response)) is None:
                trip.finish(200)
            elif tapped := trip.receive(http):
                response = sdk.with_http(response, tapped)
            else:
                trip.finish(*_whole(http))
        except BaseException as error:
            trip.finish(status_of(error))
            raise
        return response

    async def handle_async(self, request: APIRequest, call_next: AsyncCallNext) -> AsyncAPIResponse[Any]:
        client = sdk.client_of(call_next)
        refresh = _on_this_loop(call_next)
        trip: Trip | None = None

        def begin() -> APIRequest:
            nonlocal trip  # a task that is cancelled meanwhile gets no result, and must still finish its trip
            trip = self._open(request, client, refresh)
            return trip.outgoing() if trip else request

        try:
            try:
                outgoing = await in_thread(begin)
            except Refusal as refusal:
                return sdk.refusal_response(refusal, request, client, AsyncAPIResponse)
            await anyio.lowlevel.checkpoint_if_cancelled()
            response = await call_next(outgoing)
            if trip is None:
                return response
            while refused := _refused(response):
                if not (again := await in_thread(trip.retry, *await _awhole(refused))):
                    break
                response = await call_next(again)
            if (http := sdk.http_of(response)) is None:
                await in_thread(trip.finish, 200)
            elif tapped := trip.receive(http):
                response = sdk.with_http(response, tapped)
            else:
                await in_thread(trip.finish, *await _awhole(http))
        except BaseException as error:
            if trip:
                await in_thread(trip.finish, status_of(error))
            raise
        return response

    def _open(self, request: APIRequest, client: Any, refresh: Refresh) -> Trip | None:
        with forks.held_off():  # lazy imports and cached properties take locks too
            return self._new_trip(request, client, refresh)

    def _new_trip(self, request: APIRequest, client: Any, refresh: Refresh) -> Trip | None:
        shared = self._in_use()
        later = sdk.middleware_after(self, client)
        call = sdk.read_call(request, client, later, shared.engine.settings)
        if call is None:
            return None
        if shared.has_lost_its_store():
            shared = self._reopen(shared)
        shared.start_threads()
        if call.platform == UNKNOWN_PLATFORM and call.upstream not in shared.warned_of:
            shared.warned_of.add(call.upstream)
            log.warning(
                "keepwarm: the client's base URL is an unknown upstream, so no change will be carried. "
                'If it leads to Claude, name the platform, as in Middleware(platform="anthropic").'
            )

        def refresh_while_open(request: APIRequest) -> tuple[int, bytes]:
            self._in_use()
            return refresh(request)

        return Trip(shared, call, request, sdk.takes_bytes(client, later), refresh_while_open)

    def _reopen(self, lost: Shared) -> Shared:
        """No health check will restart an application. Calls under way stay with the old store, which refuses them."""
        try:
            self._shared = shared = share(lost.engine.settings)
        except StoreError as error:
            log.error("%s", error)
            return lost
        log.warning(
            "The store %s was deleted or replaced, and has been opened anew.", shared.engine.ledger.database.name
        )
        return shared

    def _in_use(self) -> Shared:
        if (shared := self._shared) is None:
            raise KeepwarmError("This keepwarm.Middleware is closed. Give the client a new one.")
        return shared


def _on_this_loop(call_next: AsyncCallNext) -> Refresh:
    """Keep-alive runs in a thread, and an async client's connections belong to its loop."""
    loop = anyio.lowlevel.current_token()

    async def send(request: APIRequest, asked: float) -> tuple[int, bytes]:
        if time.monotonic() - asked > LEAD_SECONDS / 2:
            raise TimeoutError  # the loop stood still, and by now this could pay for a write
        return await _awhole(_http(await call_next(request)))

    return lambda request: anyio.from_thread.run(send, request, time.monotonic(), token=loop)


def _refused(response: object) -> httpx2.Response | None:
    """The response, if keepwarm's rewrite may be why the API refused the request."""
    http = sdk.http_of(response)
    return http if http and http.status_code in REFUSALS else None


def _http(response: APIResponse[Any] | AsyncAPIResponse[Any]) -> httpx2.Response:
    return sdk.http_of(response) or response.http_response


def _whole(response: httpx2.Response) -> tuple[int, bytes]:
    return response.status_code, response.read()


async def _awhole(response: httpx2.Response) -> tuple[int, bytes]:
    return response.status_code, await response.aread()
