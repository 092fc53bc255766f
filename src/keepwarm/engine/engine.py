"""Runs the stages, and decides what happens to a request when one of them fails."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from keepwarm.api.batches import Batch
from keepwarm.api.errors import read_complaint
from keepwarm.api.request import TooDeep, Unreadable
from keepwarm.engine.commit import as_it_came, as_refresh, commit
from keepwarm.engine.driver import run_blocking
from keepwarm.engine.plan import plan_again
from keepwarm.engine.stages import AFTER_THE_REPLY, BEFORE_SENDING, After, Before
from keepwarm.errors import StoreBusy, StoreError
from keepwarm.features.keep_alive.scheduler import KeepAlive
from keepwarm.features.patient.stages import hold_back_cuts, second_thoughts
from keepwarm.settings import Settings
from keepwarm.stage.call import Call, Refusal
from keepwarm.stage.read import read
from keepwarm.stage.services import Services
from keepwarm.stage.values import Exchange, Intent, Wire
from keepwarm.store.database import Database

log = logging.getLogger("keepwarm")


class Engine(Services):
    """Only the driver calls `open`, `retry` and `finish`. They block on the store, and may raise StoreBusy."""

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
        self.keep_alive = (
            KeepAlive(self, partial(run_blocking, self)) if settings.keep_alive and not settings.observe else None
        )

    def store_problem(self) -> str | None:
        try:
            self.ledger.probe()
        except StoreError as error:
            log.error("%s", error)
            return "the store is unavailable"
        return None

    def open(self, call: Call) -> Exchange:
        """A request that keepwarm cannot handle goes as it came, unless that could do harm. Then it raises Refusal."""
        if call.refreshes:
            return as_refresh(self, call, call.refreshes)
        intent, stored = None, call.endpoint == "messages"
        try:
            if call.untouchable:
                raise Unreadable(call.untouchable)
            if call.endpoint == "batch":
                return self._open_batch(call)
            intent = read(self, call, call.body)
            return commit(self, self._prepare(intent))
        except (Refusal, StoreBusy):
            raise
        except MemoryError as error:
            raise Refusal(503, "there is too little memory for this request. Try again.") from error
        except TooDeep as error:
            raise Refusal(400, f"{error}. Flatten the deepest value.") from error
        except Unreadable as error:
            reason = call.untouchable or f"unreadable body: {error}"
            if self.enforcing:
                raise Refusal(400, f"the tool policy cannot check this request ({reason}).") from error
            return as_it_came(self, call, reason, stored=stored)
        except StoreError as error:
            log.error("%s", error)
            if self.enforcing or (intent and self._needs_its_state(intent)):
                raise Refusal(503, "the store is unavailable, and this request needs it. Try again.") from error
            return as_it_came(self, call, "the store is unavailable", stored=False)
        except Exception as error:
            log.exception("A fault in keepwarm. Please report it with this traceback.")
            if self.enforcing:
                raise Refusal(503, "the tool policy could not be applied. See the gateway's log.") from error
            return as_it_came(self, call, "a fault in keepwarm; see its log", stored=stored)

    def retry(self, exchange: Exchange, status: int, error: bytes) -> Exchange | None:
        if exchange.intent is None or exchange.intent.arm != "keepwarm":
            return None
        try:
            intent = self._after_refusal(exchange.intent, status, error)
            return commit(self, intent, exchange.row) if intent else None
        except StoreBusy:
            raise
        except Exception:
            log.exception("Could not prepare the retry, so the upstream's error goes to the client.")
            return None

    def finish(self, exchange: Exchange) -> Exchange:
        for stage in self._after:
            exchange = stage(self, exchange)
        return exchange

    def _prepare(self, intent: Intent, first: Before | None = None) -> Intent:
        for stage in self._before[self._before.index(first) :] if first else self._before:
            intent = stage(self, intent)
        unheld = second_thoughts(intent)
        return self._prepare(unheld, hold_back_cuts) if unheld else intent

    def _after_refusal(self, intent: Intent, status: int, error: bytes) -> Intent | None:
        """What patient history held back is the first suspect, unless the error names something else."""
        complaint = read_complaint(status, error)
        unheld = second_thoughts(intent, complaint)
        names_another = complaint.stale_thinking or complaint.features
        if (names_another or not unheld) and (again := plan_again(self, intent, status, error)):
            return again
        return self._prepare(unheld, hold_back_cuts) if unheld else None

    def _needs_its_state(self, intent: Intent) -> bool:
        checks_thinking = intent.inputs.profile.model.binds_thinking
        return checks_thinking and not self.settings.observe and intent.inputs.request.replays_thinking()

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
