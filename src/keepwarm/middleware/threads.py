"""Blocking work on behalf of an async client."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import anyio
from anyio.lowlevel import RunVar, current_token
from anyio.to_thread import run_sync

_T = TypeVar("_T")
_THREADS = 40
# The default limiter also serves the application, which must not wait when the store does.
_limiter: RunVar[anyio.CapacityLimiter] = RunVar("keepwarm")


async def in_thread(work: Callable[..., _T], *arguments: object) -> _T:
    """The work runs once and to its end, so that no request is left half recorded. A cancellation takes effect then."""
    outcome: Future[_T] = Future()
    running = threading.Lock()

    def once() -> None:
        with running:
            if not outcome.done():
                try:
                    outcome.set_result(work(*arguments))
                except BaseException as error:
                    outcome.set_exception(error)

    if (limiter := _limiter.get(None)) is None:
        _limiter.set(limiter := anyio.CapacityLimiter(_THREADS))
    cancelled = None
    with anyio.CancelScope(shield=True):
        while not outcome.done():
            try:
                await run_sync(once, limiter=limiter)
            except anyio.get_cancelled_exc_class() as error:  # no scope shields from asyncio's own
                cancelled = error
    if cancelled:
        raise cancelled
    return outcome.result()


def is_on_a_loop() -> bool:
    try:
        current_token()
    except (RuntimeError, LookupError):
        return False
    return True
