"""The order of sending, retrying, tapping and finishing one request. Every caller gives it a transport."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import partial

from msgspec import structs

from keepwarm.api.errors import REFUSALS
from keepwarm.api.prompt import BINDING_BETA
from keepwarm.engine import fan_out
from keepwarm.engine.backlog import Answered, Backlog, OthersAreCatchingUp
from keepwarm.engine.peeking import Peeked
from keepwarm.engine.tap import Tap
from keepwarm.features.defer.resuming import Resuming
from keepwarm.features.defer.search_blocks import SearchHider
from keepwarm.features.keep_alive.scheduler import KeepAlive
from keepwarm.stage.call import Call
from keepwarm.stage.services import Services
from keepwarm.stage.transport import Blocking, Response, Send, Transport, run_now
from keepwarm.stage.values import Exchange, Rewriter
from keepwarm.text import header_safe


class Steps(Services, ABC):
    """What the driver asks of the engine. These block on the store, and may raise StoreBusy."""

    keep_alive: KeepAlive | None = None
    backlog: Backlog

    @abstractmethod
    def for_call(self, call: Call) -> "Steps": ...

    @abstractmethod
    def open(self, call: Call) -> Exchange: ...

    @abstractmethod
    def retry(self, exchange: Exchange, status: int, error: bytes) -> Exchange | None: ...

    @abstractmethod
    def finish(self, exchange: Exchange) -> Exchange: ...


class Driver:
    """Call `start`. If that gives no body the reply is a stream: call `next_chunk` until `at_end`, and then `close`."""

    exchange: Exchange
    response: Response

    def __init__(self, engine: Steps, call: Call, transport: Transport) -> None:
        self._engine, self._call, self._transport = engine.for_call(call), call, transport
        self._tap: Tap | None = None  # None until there is an exchange to finish
        self._rewriters: list[Rewriter] = []
        self._finishing = threading.Lock()
        self._began = 0.0
        self._may_skip = False  # Nothing needs the bytes from the middle of a block.
        self._opens_with_a_drop = False  # The stream's first event says that the API left thinking out.
        self.is_finished = self.at_end = False

    async def start(self) -> bytes | None:
        """Raises Refusal if keepwarm answers by itself."""
        try:
            await self._open_when_ready()
            await self._wait_for_its_turn()
            body = await self._send()
            self._began = self._engine.clock()
            if self.exchange.claims and self.response.is_stream and self.response.status < 300:
                await self._transport.work(
                    partial(fan_out.let_others_go, self._engine, self.exchange), is_planning=False
                )
            if body is None and self.response.is_stream:
                await self._look_for_dropped_thinking()
            self._prepare_for_the_reply()
            self._let_go_of_the_request()
            if body is None and self.response.is_stream:
                return None
            shown = body = await self._read() if body is None else body
            for rewriter in self._rewriters if self.response.status < 300 else ():
                shown = rewriter.whole(shown)
            await self._transport.work(partial(self._finish, self.response.status, body), is_planning=False)
        except GeneratorExit:
            raise  # The garbage collector may be running while this thread holds the store's lock.
        except BaseException as error:
            await self.close(self._transport.status_of(error))
            raise
        return shown

    async def next_chunk(self) -> bytes:
        """It may be empty. What the next request needs of it is stored before the client gets it."""
        chunk, tap = await self.response.read_chunk(), self._tap
        self.at_end, shown = self.response.at_end, chunk
        if self._may_skip and tap and tap.can_skip(chunk):
            return chunk
        for rewriter in self._rewriters:
            shown = rewriter.chunk(shown, is_last=self.at_end)
        self._may_skip = not self._engine.settings.record and all(map(_is_idle, self._rewriters))
        if tap and chunk and not self.is_finished:
            tap.see_chunk(chunk)
            if tap.is_complete or tap.has_failed:
                await self.close(self.response.status)
            elif tap.has_new_clues:
                await self._transport.work(
                    partial(tap.save_clues, self.exchange, self._engine.ledger), is_planning=False
                )
        return shown

    async def close(self, status: int) -> None:
        """Record how the request ended. Only the first call counts."""
        if self._tap and not self.is_finished:
            await self._transport.work(partial(self._finish, status), is_planning=False)

    def abandon(self, status: int) -> None:
        """`close`, from a thread of its own, for a stream that its caller dropped."""
        self._finish(status)

    @property
    def headers(self) -> dict[str, str]:
        """What keepwarm adds to the response."""
        exchange, intent = self.exchange, self.exchange.intent
        if intent and self.response.status in (401, 403):  # The caller may have named an account that is not its own.
            return {"keepwarm-action": "passed", "keepwarm-reason": "the upstream refused the credential"}
        quote = f"; the changed line is: {intent.plan.quote}" if intent and intent.plan and intent.plan.quote else ""
        headers = {"keepwarm-action": exchange.action, "keepwarm-reason": header_safe(exchange.reason + quote)}
        if exchange.row:
            headers["keepwarm-conversation"] = exchange.row.conversation
        was_stripped = intent and intent.inputs.strip_thinking
        if was_stripped or self._opens_with_a_drop or (self._tap and self._tap.has_dropped_thinking):
            headers["keepwarm-recovery"] = "thinking-stripped"
        return headers

    async def _open_when_ready(self) -> None:
        try:
            await self._transport.work(self._open, is_planning=True)
        except OthersAreCatchingUp as wait:
            await self._transport.sleep(wait.seconds)
            self._call.has_waited = True
            await self._transport.work(self._open, is_planning=True)

    async def _wait_for_its_turn(self) -> None:
        if sizes := fan_out.cold_prefixes(self._engine, self.exchange):
            deadline = time.monotonic() + self._engine.settings.fan_out_wait_seconds
            while not await self._transport.work(partial(self._take_turn, sizes), is_planning=False):
                if time.monotonic() >= deadline:
                    return
                await self._transport.sleep(fan_out.POLL_SECONDS)

    async def _send(self) -> bytes | None:
        """Send until the upstream accepts, or no remedy is left. Gives the body of a refusal, which had to be read."""
        while True:
            self.response = await self._transport.send(self.exchange.wire)
            if self.response.status not in REFUSALS:
                return None
            error = await self.response.read()
            if not await self._transport.work(partial(self._retry, error), is_planning=True):
                return error

    async def _look_for_dropped_thinking(self) -> None:
        """The API reports it only under a beta, and only thinking that was sent can be dropped."""
        intent = self.exchange.intent
        if BINDING_BETA in self.exchange.wire.betas and (intent is None or intent.as_sent.replays_thinking()):
            self.response = peeked = Peeked(self.response)
            self._opens_with_a_drop = bool((await peeked.peek()).dropped_thinking)

    def _prepare_for_the_reply(self) -> None:
        intent = self.exchange.intent
        if not (intent and intent.rewriters and self._tap and self.response.status < 300):
            return
        self._rewriters = [make() for make in intent.rewriters]
        self._tap.hider = next((each for each in self._rewriters if isinstance(each, SearchHider)), None)
        if self._tap.hider:
            self.response = Resuming(self.response, self.exchange.wire, self._transport)

    async def _read(self) -> bytes:
        try:
            return await self.response.read()
        finally:
            if isinstance(self.response, Resuming) and self.response.unfinished and self._tap:
                self._tap.see_unfinished(self.response.unfinished)

    # The transport's `work` runs the next four. They keep their own results, since a cancelled task gets none.

    def _open(self) -> None:
        self.exchange = self._engine.open(self._call)
        self._tap = Tap(records=self._engine.settings.record and self.exchange.row is not None)

    def _take_turn(self, sizes: Mapping[int, float]) -> bool:
        claims = fan_out.take_turn(self._engine, self.exchange, sizes)
        self.exchange = structs.replace(
            self.exchange, claims=claims or (), waited=self.exchange.waited or claims is None
        )
        return claims is not None

    def _retry(self, error: bytes) -> bool:
        again = self._engine.retry(self.exchange, self.response.status, error)
        self.exchange = structs.replace(again, claims=self.exchange.claims) if again else self.exchange
        return again is not None

    def _finish(self, status: int, body: bytes | None = None) -> None:
        with self._finishing:
            if self.is_finished or self._tap is None:
                return
            if body is not None and not self._tap.has_the_body:
                self._tap.see_body(status, body)
            self.exchange = self._engine.finish(self._tap.answered(self.exchange, status, self._began))
            self.is_finished = True
            if self.exchange.unstored and (clues := self._tap.unsaved_clues):
                with_its_reply = partial(self._tap.answered, status=status, began=self._began)
                self._engine.backlog.add(Answered(self.exchange.unstored, clues, with_its_reply))
        keep_alive = self._engine.keep_alive if self._engine.settings.keeps_alive else None
        may_be_refreshed = self.exchange.intent and not self._call.is_on_a_subscription
        if keep_alive and may_be_refreshed and (send := self._transport.for_refreshes()):
            keep_alive.hold(self.exchange, send)

    def _let_go_of_the_request(self) -> None:
        """Once the upstream has taken it, so that a long stream holds little memory."""
        exchange, settings = self.exchange, self._engine.settings
        if settings.record or settings.keep_alive:
            return
        self._call.body, intent = b"", exchange.intent
        if intent and intent.plan:
            for request in filter(None, (intent.inputs.request, intent.unprefaced, intent.original)):
                request.forget_text()
            intent = structs.replace(intent, plan=structs.replace(intent.plan, pieces=b""), patience=None)
        wire = exchange.wire._replace(pieces=b"")
        self.exchange = structs.replace(exchange, wire=wire, intent=intent, plain_wire=None, last_resort=None)


def _is_idle(rewriter: Rewriter) -> bool:
    return isinstance(rewriter, SearchHider) and not rewriter.has_searched


def run_blocking(engine: Steps, call: Call, send: Send) -> tuple[Driver, bytes]:
    """One request from start to finish, for a caller that has whole responses. Also gives the client's reply."""
    driver = Driver(engine, call, Blocking(send))
    if (body := run_now(driver.start())) is None:
        body = b""
        while not driver.at_end:
            body += run_now(driver.next_chunk())
        run_now(driver.close(driver.response.status))
    return driver, body
