"""Runs the stages, and decides what happens to a request when one of them fails."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from functools import partial

from msgspec import structs

from keepwarm.api.batches import Batch
from keepwarm.api.binding import refusing_stale_thinking
from keepwarm.api.errors import Complaint, read_complaint
from keepwarm.api.request import TooDeep, Unreadable
from keepwarm.engine import holdout
from keepwarm.engine.backlog import Backlog, OthersAreCatchingUp
from keepwarm.engine.commit import as_it_came, as_refresh, commit
from keepwarm.engine.driver import Steps, run_blocking
from keepwarm.engine.outage import needs_the_store, retry_without_the_store, store_late, without_the_store
from keepwarm.engine.retry import after_refusal, would_drop_what_a_retry_keeps
from keepwarm.engine.stages import AFTER_THE_REPLY, BEFORE_SENDING, After, Before
from keepwarm.errors import StoreBusy, StoreError
from keepwarm.features.keep_alive.scheduler import KeepAlive
from keepwarm.features.patient.stages import hold_back_trims, second_thoughts
from keepwarm.labels import stored_labels
from keepwarm.settings import Settings
from keepwarm.stage.call import Call, Refusal
from keepwarm.stage.read import read
from keepwarm.stage.values import Exchange, Intent, Wire
from keepwarm.store.base import Database

log = logging.getLogger("keepwarm")


class Engine(Steps):
    """Only the driver calls `open`, `retry` and `finish`."""

    def __init__(
        self,
        settings: Settings,
        database: Database,
        clock: Callable[[], float] = time.time,
        before: Sequence[Before] = BEFORE_SENDING,
        after: Sequence[After] = AFTER_THE_REPLY,
    ) -> None:
        super().__init__(settings, database, clock)
        self._before, self._after = before, after
        self._has_met_a_batch = False
        self.keep_alive: KeepAlive | None = None
        self.backlog = Backlog()
        self._set_up_apps()

    def with_settings(self, settings: Settings) -> "Engine":
        """Its successor after a reload, which takes over the store, the caches and the prompts that are kept alive."""
        engine = copy(self)
        engine._take_settings(settings)
        engine._set_up_apps()
        return engine

    def for_call(self, call: Call) -> "Engine":
        """The engine that has the settings of the call's application."""
        if not self._apps:
            return self
        try:
            labels = (
                stored_labels(call.refreshes.labels) if call.refreshes else call.labels(self.settings.default_labels)
            )
        except Refusal:  # It is raised again where the request is handled.
            return self
        return self._apps.get(labels.get("app", ""), self)

    def _set_up_apps(self) -> None:
        apps = {name: self.settings.for_app(name) for name in self.settings.apps}
        if self.keep_alive:
            self.keep_alive.hand_over(self, partial(run_blocking, self))
        elif any(settings.keeps_alive for settings in (self.settings, *apps.values())):
            self.keep_alive = KeepAlive(self, partial(run_blocking, self))
        self._apps: dict[str, Engine] = {name: self._narrowed(settings) for name, settings in apps.items()}

    def _narrowed(self, settings: Settings) -> "Engine":
        engine = copy(self)
        engine._apps = {}
        engine._narrow_to(settings)
        return engine

    def store_problem(self) -> str | None:
        try:
            self.ledger.probe()
        except StoreError as error:
            log.error("%s", error)
            return "the store is unavailable"
        return None

    def catch_up(self) -> None:
        """Write the backlog of an outage, if the store is back."""
        entries = self.backlog.entries()
        if not (entries or self.backlog.store_is_down):
            return
        with suppress(StoreError):  # The requests that meet it report it.
            self.ledger.probe()
            self.backlog.note_that_the_store_answers()
            for entry in reversed(entries):  # The newest are the likeliest to be continued.
                store_late(self.for_call(entry.request.call), self.backlog, entry)

    def open(self, call: Call) -> Exchange:
        """A request that keepwarm cannot handle goes as it came, unless that could do harm. Then it raises Refusal.

        Just after an outage it may raise OthersAreCatchingUp, once for each call.
        """
        if call.refreshes:
            return as_refresh(self, call, call.refreshes)
        intent, stored = None, call.endpoint == "messages"
        try:
            if call.untouchable:
                raise Unreadable(call.untouchable)
            if call.endpoint == "batch":
                return self._open_batch(call)
            intent = read(self, call, call.body)
            return self._plan_and_store(intent)
        except (Refusal, StoreBusy, OthersAreCatchingUp):
            raise
        except MemoryError as error:
            raise Refusal(503, "there is too little memory for this request. Try again.") from error
        except TooDeep as error:
            raise Refusal(400, f"{error}. Flatten the deepest value.") from error
        except Unreadable as error:
            reason = call.untouchable or f"unreadable body: {error}"
            calls_no_tool = call.untouchable and call.endpoint == "count"
            if self.enforcing and not calls_no_tool:
                words = f"the tool policy cannot check this request, so it was not sent ({reason})."
                raise Refusal(400, words) from error
            return as_it_came(self, call, reason, stored=stored)
        except StoreError as error:
            log.error("%s", error)
            self.backlog.store_is_down = True
            if self.enforcing:
                raise needs_the_store(for_a_policy=True) from error
            return without_the_store(self.settings, self.backlog, call, intent)
        except Exception as error:
            log.exception("keepwarm failed while it planned a request. Please report this bug, with the traceback.")
            if self.enforcing:
                raise Refusal(
                    503, "the tool policy could not be applied, because of a bug. See keepwarm's log."
                ) from error
            return as_it_came(
                self, call, "keepwarm met a bug, so the request is passed on as sent; see its log", stored=stored
            )

    def retry(self, exchange: Exchange, status: int, error: bytes) -> Exchange | None:
        """None if the error is the client's to see. Raises Refusal if only the store could say what to send."""
        complaint, intent = read_complaint(status, error), exchange.intent
        if exchange.plain_wire:
            return retry_without_the_store(exchange, exchange.plain_wire, complaint)
        if intent is None or not (intent.arm == "keepwarm" or holdout.may_strip(intent)):
            return None
        try:
            return self._retry(exchange, intent, complaint)
        except StoreBusy:
            raise
        except StoreError as failure:
            log.error("%s", failure)
            if self.enforcing or complaint.stale_thinking:
                raise needs_the_store(for_a_policy=self.enforcing) from failure
            return without_the_store(
                self.settings, self.backlog, intent.call, read(self, intent.call, intent.call.body)
            )
        except Exception:
            log.exception("keepwarm failed while it prepared a retry, so the client gets the upstream's error.")
            return None

    def finish(self, exchange: Exchange) -> Exchange:
        for stage in self._after:
            exchange = stage(self, exchange)
        return exchange

    def _prepare(self, intent: Intent, first: Before | None = None) -> Intent:
        for stage in self._before[self._before.index(first) :] if first else self._before:
            intent = stage(self, intent)
        unheld = second_thoughts(intent)
        return self._prepare(unheld, hold_back_trims) if unheld else intent

    def _plan_and_store(self, intent: Intent) -> Exchange:
        if earlier := self.backlog.continued_by(intent.inputs.request):
            store_late(self.for_call(earlier.request.call), self.backlog, earlier)
        prepared = self._prepare(intent)
        may_wait = not intent.call.has_waited and _has_unknown_thinking(prepared)
        if may_wait and (seconds := self.backlog.seconds_until_others_are_done()) > 0:
            raise OthersAreCatchingUp(seconds)
        exchange = commit(self, prepared)
        self.backlog.note_that_the_store_answers()
        # Under `drop_block` no 400 would tell keepwarm that its state was lost, so it asks for one.
        return _strict(exchange, prepared) if would_drop_what_a_retry_keeps(self, prepared) else exchange

    def _retry(self, exchange: Exchange, intent: Intent, complaint: Complaint) -> Exchange | None:
        if intent.arm == "holdout":
            stripped = holdout.without_stale_thinking(self, intent, complaint)
            return commit(self, stripped, exchange.row) if stripped else None
        last_resort = exchange.last_resort
        again = after_refusal(self, intent, complaint, lambda unheld: self._prepare(unheld, hold_back_trims))
        if last_resort and complaint.stale_thinking and (again is None or again.inputs.strip_thinking):
            # No form keeps all of its thinking, so the API drops what the client expects it to.
            return commit(self, last_resort, exchange.row)
        if again is None:
            return None
        retried = commit(self, again, exchange.row)
        if last_resort is None:
            return retried
        return _strict(retried, last_resort if again.inputs.state_was_lost else again)

    def _open_batch(self, call: Call) -> Exchange:
        if not self._has_met_a_batch:
            self._has_met_a_batch = True
            log.warning("Batches are unmetered: their cost is in no ledger, total or metric. This is logged once.")
        batch, betas, changed = Batch(call.body), dict.fromkeys(call.betas), dict[int, bytes]()
        for index, body in enumerate(batch.bodies):
            wire = commit(self, self._prepare(read(self, call, body))).wire
            betas |= dict.fromkeys(wire.betas)
            if wire.body != body:
                changed[index] = wire.body
        body = batch.with_bodies(changed) if changed or self.enforcing else call.body
        reason = f"{len(changed)} of {len(batch.bodies)} batch items were rewritten"
        return Exchange(call, Wire(body, tuple(betas)), "carried" if changed else "unchanged", reason)


def _has_unknown_thinking(intent: Intent) -> bool:
    inputs = intent.inputs
    return intent.arm == "keepwarm" and inputs.parent is None and inputs.replays_bound_thinking(frozenset())


def _strict(exchange: Exchange, last_resort: Intent) -> Exchange:
    wire = Wire(refusing_stale_thinking(exchange.wire.body), exchange.wire.betas)
    return structs.replace(exchange, wire=wire, last_resort=last_resort)
