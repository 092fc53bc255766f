"""What runs beside the requests: an outage's backlog, the totals, retention and keep-alive."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from keepwarm.api.limits import DAY_SECONDS
from keepwarm.engine.engine import Engine
from keepwarm.errors import StoreError
from keepwarm.settings import Settings
from keepwarm.store import prefixes, retention, sightings
from keepwarm.store.base import CHORE_SECONDS
from keepwarm.store.histories import SWEEP_EVERY_SECONDS

log = logging.getLogger("keepwarm")
_RETENTION_EVERY_SECONDS = 3600
_LOOK_EVERY_SECONDS = 60
_COUNT_EVERY_SECONDS = 5
_LAST_STEP_SECONDS = 3
_COUNT_FOR_SECONDS = 0.5  # at a stretch, so that a long backlog leaves most of the time to requests

# Adds a batch of requests to the totals, and gives the time up to which they are counted. Infinity means all of them.
Count = Callable[[], float]


class Running(NamedTuple):
    stop: threading.Event
    housekeeper: threading.Thread

    def wait_until_stopped(self) -> None:
        """Housekeeping may be in the middle of a step, and its store should not be closed under it."""
        self.housekeeper.join(_LAST_STEP_SECONDS)


def start(engine: Engine, count: Count = lambda: math.inf) -> Running:
    stop = threading.Event()
    housekeeper = threading.Thread(target=_housekeep, args=(engine, count, stop), name="keepwarm-store", daemon=True)
    housekeeper.start()
    if engine.keep_alive:
        threading.Thread(target=engine.keep_alive.run, args=(stop,), name="keepwarm-alive", daemon=True).start()
    return Running(stop, housekeeper)


def _housekeep(engine: Engine, count: Count, stop: threading.Event) -> None:
    housekeeping = Housekeeping(engine, count)
    while not stop.wait(1):
        housekeeping.run_due()


class Housekeeping:
    def __init__(self, engine: Engine, count: Count) -> None:
        self._engine, self._count = engine, count
        self._next_count, self._counted_until = 0.0, 0.0
        self._next_look, self._scrubbed = 0.0, True

    def run_due(self) -> None:
        self._engine.catch_up()
        self._sweep_histories()
        is_time_to_look = time.monotonic() >= self._next_look
        if is_time_to_look or time.monotonic() >= self._next_count:
            self._add_to_totals()
        if not is_time_to_look:
            return
        every = min(_RETENTION_EVERY_SECONDS, self._engine.settings.retention_days * DAY_SECONDS / 2)
        self._next_look = time.monotonic() + min(every, _LOOK_EVERY_SECONDS)
        try:
            prefixes.sweep(self._engine.ledger.database, self._engine.clock())
            sightings.sweep(self._engine.ledger.database, self._engine.clock())
            # Under a moved clock, only what is old by both clocks may go.
            self._apply_retention(min(self._engine.clock(), time.time()), every)
        except StoreError as error:
            log.error("%s", error)
            self._next_look = max(self._next_look, time.monotonic() + 10)

    def _add_to_totals(self) -> None:
        """Retention spares what is not counted yet, so that the totals outlive it."""
        began = time.monotonic()
        try:
            while (until := self._count()) < math.inf and time.monotonic() - began < _COUNT_FOR_SECONDS:
                pass
        except Exception as error:
            log.error(
                "The totals are behind, so reports and metrics may lack the newest requests. %s",
                error,
                exc_info=not isinstance(error, StoreError),
            )
            self._next_count = began + _LOOK_EVERY_SECONDS
            if isinstance(error, StoreError):  # So a worker without requests learns of an outage too.
                self._engine.backlog.store_is_down = True
        else:
            self._counted_until = min(until, self._engine.clock())
            self._next_count = began + (_COUNT_EVERY_SECONDS if until == math.inf else 0)

    def _sweep_histories(self) -> None:
        """Whatever this process's own setting, since the one that stored the text may have stopped."""
        histories, now = self._engine.histories, self._engine.clock()
        try:
            if abs(now - histories.swept_at) >= SWEEP_EVERY_SECONDS:
                histories.sweep(now)
        except StoreError as error:
            log.error("%s", error)
            histories.swept_at = now

    def _apply_retention(self, now: float, every: float) -> None:
        database, days = self._engine.ledger.database, self._engine.settings.retention_days
        is_default = days == Settings().retention_days
        kept_for = retention.agree(database, days * DAY_SECONDS, time.time(), is_default=is_default)
        if retention.claim(database, time.time(), every):
            if kept_for > days * DAY_SECONDS and not is_default:
                log.warning(
                    "Another process on this store has retention_days = %g. The longest setting applies to all.",
                    kept_for / DAY_SECONDS,
                )
            with database.patiently(CHORE_SECONDS):
                count = retention.expire(database, min(now - kept_for, self._counted_until))
            if count:
                log.info("Retention deleted %d idle conversations.", count)
            self._scrubbed = False
        self._scrubbed = self._scrubbed or retention.scrub(database)
