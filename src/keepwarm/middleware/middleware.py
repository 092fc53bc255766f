"""keepwarm.Middleware."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anthropic
from anthropic import APIRequest, APIResponse, AsyncAPIResponse, AsyncCallNext, CallNext

from keepwarm import forks
from keepwarm.api.profiles import UNKNOWN_PLATFORM
from keepwarm.engine import Call, Driver, Refusal
from keepwarm.errors import KeepwarmError, StoreError
from keepwarm.middleware import sdk
from keepwarm.middleware.shared import Shared, share, share_as_asked
from keepwarm.middleware.stream import Stream
from keepwarm.middleware.threads import in_thread, is_on_a_loop
from keepwarm.middleware.transport import AsyncChain, SyncChain
from keepwarm.stage.transport import run_now

log = logging.getLogger("keepwarm")


class Middleware(anthropic.Middleware):
    """Keeps the prompt cache through changes of tools and context, for sync and async clients alike.

        client = anthropic.Anthropic(middleware=[keepwarm.Middleware()])

    Keywords are the keys of keepwarm.toml, and outrank it and the KEEPWARM_* variables. List it last.
    With a `clock`, which gives the time in seconds, nothing runs in the background: call `refresh_due` for keep-alive.
    """

    def __init__(
        self, config: str | Path | None = None, *, clock: Callable[[], float] | None = None, **settings: Any
    ) -> None:
        self._shared: Shared | None = share_as_asked(config, settings, clock)

    def refresh_due(self) -> int:
        """Send the keep-alive refreshes that are due, and return how many there were once they are done."""
        shared = self._in_use()
        if shared.serves_async and shared.engine.keep_alive and is_on_a_loop():
            raise KeepwarmError(
                "refresh_due() would block the event loop that must send the refreshes. "
                "Call it as `await asyncio.to_thread(middleware.refresh_due)`."
            )
        return shared.refresh_due()

    def close(self) -> None:
        """End keep-alive and let go of the store. Calls under way finish; later ones are an error."""
        self._shared = None

    def handle(self, request: APIRequest, call_next: CallNext) -> APIResponse[Any]:
        client = sdk.client_of(call_next)
        if (found := self._read(request, client)) is None:
            return call_next(request)
        return run_now(self._drive(*found, request, call_next, client, SyncChain))  # type: ignore[no-any-return]

    async def handle_async(self, request: APIRequest, call_next: AsyncCallNext) -> AsyncAPIResponse[Any]:
        client = sdk.client_of(call_next)
        if (found := await in_thread(self._read, request, client)) is None:
            return await call_next(request)
        return await self._drive(*found, request, call_next, client, AsyncChain)  # type: ignore[no-any-return]

    async def _drive(
        self, shared: Shared, call: Call, request: APIRequest, call_next: Any, client: Any, kind: type[SyncChain]
    ) -> Any:
        as_bytes = sdk.takes_bytes(client, sdk.middleware_after(self, client))
        chain = kind(request, call_next, as_bytes=as_bytes, untouchable=bool(call.untouchable), check_open=self._in_use)
        shared.serves_async |= kind is AsyncChain
        driver = Driver(shared.engine, call, chain)
        try:
            body = await driver.start()
        except Refusal as refusal:
            return sdk.refusal_response(refusal, request, client, is_async=kind is AsyncChain)
        if (http := sdk.http_of(chain.answer)) is None:
            return chain.answer
        http.headers.update(driver.headers)
        if body is None:
            return sdk.with_body(chain.answer, http, Stream(http, driver, chain, keeps_open=shared))
        return chain.answer if body is http.content else sdk.with_body(chain.answer, http, body)

    def _read(self, request: APIRequest, client: Any) -> tuple[Shared, Call] | None:
        """None for a request that keepwarm has no business with."""
        with forks.held_off():  # Lazy imports and cached properties take locks too.
            shared = self._in_use()
            call = sdk.read_call(request, client, sdk.middleware_after(self, client), shared.engine.settings)
            return (self._ready(shared, call), call) if call else None

    def _ready(self, shared: Shared, call: Call) -> Shared:
        if shared.has_lost_its_store():
            shared = self._reopen(shared)
        shared.start_threads()
        if call.platform == UNKNOWN_PLATFORM and call.upstream not in shared.warned_of:
            shared.warned_of.add(call.upstream)
            log.warning(
                "keepwarm: the client's base URL is an unknown upstream, so no change will be carried. "
                'If it leads to Claude, name the platform, as in Middleware(platform="anthropic").'
            )
        return shared

    def _reopen(self, lost: Shared) -> Shared:
        """No health check will restart an application. Calls under way stay with the old store, which refuses them."""
        try:
            self._shared = shared = share(lost.engine.settings, lost.clock)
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
