"""The one seam between the driver and the network."""

import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from keepwarm.api.reply import is_whole
from keepwarm.stage.values import Wire
from keepwarm.store.ledger import CLIENT_HUNG_UP

_T = TypeVar("_T")
CONNECTION_FAILED = 502


class Response(Protocol):
    status: int
    is_stream: bool

    @property
    def at_end(self) -> bool:
        """The last chunk has been read."""

    async def read(self) -> bytes:
        """The whole body."""

    async def read_chunk(self) -> bytes: ...


@dataclass(slots=True)
class Whole:
    """A response that has already arrived."""

    status: int
    body: bytes
    is_stream: bool = False
    at_end: bool = True
    retry_after: str | None = None  # the header

    @classmethod
    def recorded(cls, status: int, body: bytes) -> "Whole":
        """For a reply that was kept without its headers."""
        return cls(status, body, is_stream=not is_whole(body))

    async def read(self) -> bytes:
        return self.body

    read_chunk = read


Send = Callable[[Wire], Whole]


class Transport:
    """Subclasses say how to send. The defaults suit one that blocks, whose coroutines `run_now` can run."""

    async def send(self, wire: Wire) -> Response:
        raise NotImplementedError

    async def work(self, work: Callable[[], _T], *, is_planning: bool) -> _T:
        """Run keepwarm's own work, which blocks on the store. It must run to its end, even if the task is cancelled."""
        return work()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def status_of(self, error: BaseException) -> int:
        """The status to record for a request that ends in this error."""
        return CONNECTION_FAILED if isinstance(error, Exception) else CLIENT_HUNG_UP

    def for_refreshes(self) -> Send | None:
        """Sends from keep-alive's thread, with this request's address and headers. It must not hold the request."""
        return None


class Blocking(Transport):
    def __init__(self, send: Send) -> None:
        self._send = send

    async def send(self, wire: Wire) -> Response:
        return self._send(wire)

    def for_refreshes(self) -> Send:
        return self._send


def run_now(steps: Coroutine[Any, Any, _T]) -> _T:
    """The result of a coroutine that never waits on a loop. The driver is written once so, for both kinds of caller."""
    try:
        steps.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise RuntimeError("A blocking transport must not wait on an event loop.")
