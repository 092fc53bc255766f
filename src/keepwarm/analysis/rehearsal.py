"""Putting past requests through the real engine again, on a store of their own and at their own times."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msgspec import structs

from keepwarm.analysis.explain.prompts import MALFORMED
from keepwarm.analysis.explain.report import ExplainedRequest
from keepwarm.analysis.supposed_search import search_before
from keepwarm.api.cache import PromptCache
from keepwarm.api.codec import decode, encode
from keepwarm.api.context_edits import render_as_edited
from keepwarm.api.profiles import Profile
from keepwarm.api.prompt import Json, blocks_of
from keepwarm.api.request import Request
from keepwarm.api.usage import Usage
from keepwarm.engine import Call, Engine, Exchange, Intent, Whole, Wire, run_blocking
from keepwarm.engine.foresee import foresee
from keepwarm.engine.log import log_exchange
from keepwarm.engine.stages import AFTER_THE_REPLY, BEFORE_SENDING, After, Before
from keepwarm.engine.telemetry import report_span
from keepwarm.settings import Settings
from keepwarm.stage.services import Services
from keepwarm.stage.transport import Send
from keepwarm.store import upgrading
from keepwarm.store.base import Database
from keepwarm.store.sqlite import SQLite

_TICK_SECONDS = 10  # how often keep-alive looks at the clock


@dataclass(slots=True, eq=False)
class Past:
    """A request that was answered, with all that it takes to send it again."""

    call: Call
    request: Request
    profile: Profile
    started: float
    reply: bytes  # a message as JSON or as server-sent events, or empty if none is known
    step: ExplainedRequest
    parent: "Past | None" = None
    app: int = 0  # as in the ledger
    leaves_thinking_behind: bool = False  # as keepwarm had learnt of its application by then
    is_filler: bool = False  # Its messages only stand in for the real ones.


class _Scratch(SQLite):
    def flush(self) -> None:
        """Nothing here has to outlive a power cut."""


@contextmanager
def temporary_store() -> Iterator[Database]:
    with TemporaryDirectory(prefix="keepwarm-") as folder, closing(_Scratch(Path(folder, "state.db"))) as store:
        upgrading.make_ready(store)
        yield store


def changed(settings: Settings, **changes: Any) -> Settings:
    result = structs.replace(settings, **changes)
    result.profiles = settings.profiles
    return result


class Rehearsal:
    def __init__(
        self,
        settings: Settings,
        store: Database,
        before: Sequence[Before] = BEFORE_SENDING,
        first: Sequence[After] = (),
    ) -> None:
        """`first` are stages that see each reply before it is accounted for."""
        self._now = 0.0
        after = [*first, *(stage for stage in AFTER_THE_REPLY if stage not in (log_exchange, report_span))]
        self.engine = Engine(
            changed(settings, holdout=0, record=False, webhook=None, apps={}), store, lambda: self._now, before, after
        )

    def send(self, call: Call, now: float, upstream: Send) -> Exchange:
        self.wait_until(now)
        return run_blocking(self.engine, call, upstream)[0].exchange

    def wait_until(self, now: float) -> None:
        keep_alive = self.engine.keep_alive
        # The ticks are on the clock's own round numbers, so that busy traffic does not put them off.
        tick = (self._now // _TICK_SECONDS + 1) * _TICK_SECONDS
        while keep_alive and keep_alive.held.by_key and tick <= now:
            self._now, tick = tick, tick + _TICK_SECONDS
            keep_alive.refresh_due()
        self._now = now


class BilledRehearsal(Rehearsal):
    """Its upstream is the cache model, which bills the input of each request, and gives the reply of the time."""

    def __init__(self, settings: Settings, store: Database) -> None:
        before = [self._as_learnt if stage is foresee else stage for stage in BEFORE_SENDING]
        super().__init__(changed(settings, policy={}), store, before, first=[self._as_billed])
        self.cache = PromptCache()
        self._billing = threading.Lock()  # Refreshes come from threads of their own.
        self._passes: dict[int, list[Usage]] = {}  # by thread

    def send_again(self, past: Past, follower: Past | None) -> Exchange:
        """Its `follower` shows which tools the reply called."""
        self._leaves_thinking_behind = past.leaves_thinking_behind
        # The engine empties the call that it gets.
        return self.send(replace(past.call), past.started, partial(self._answer, past, follower))

    def _as_learnt(self, services: Services, intent: Intent) -> Intent:
        """A sample is too short to show whether an application sends its thinking back, and filler has none."""
        inputs = structs.replace(intent.inputs, leaves_thinking_behind=self._leaves_thinking_behind)
        return structs.replace(intent, inputs=inputs)

    def _answer(self, past: Past, follower: Past | None, wire: Wire) -> Whole:
        prompts, reply = [], past.reply
        with suppress(*MALFORMED):
            body = decode(wire.body)
            prompts = [render_as_edited(body, wire.betas, past.profile)]
            said = _said_before(follower) if follower and not past.request.tools.deferred else []
            if body.get("max_tokens") == 0:
                reply = b'{"content":[]}'
            elif search := search_before(said, body):
                prompts.append(render_as_edited(search.request, wire.betas, past.profile))
                reply = encode({"content": [*search.blocks, *said]})
        with self._billing:
            self._passes[threading.get_ident()] = [self.cache.bill(prompt, self._now) for prompt in prompts]
        return Whole.recorded(200, reply)

    def _as_billed(self, services: Services, exchange: Exchange) -> Exchange:
        """The `usage` in the reply is that of the request as it was sent then."""
        passes = self._passes.get(threading.get_ident(), [])
        usage = sum(passes, Usage()).as_reported()
        if len(passes) > 1:
            usage["iterations"] = [each.as_reported() for each in passes]
        return structs.replace(exchange, reply=structs.replace(exchange.reply, usage=usage, course=None))


def _said_before(follower: Past) -> list[Json]:
    """The newest reply that a request sends back."""
    request = follower.request
    turns = (index for index in reversed(range(request.end)) if request.messages[index].role == "assistant")
    return next((blocks_of(decode(request.history[index]).get("content")) for index in turns), [])
