"""What runs beside the requests: retention and keep-alive."""

import logging
import threading
import time

from keepwarm.engine.engine import Engine
from keepwarm.errors import StoreError
from keepwarm.settings import Settings
from keepwarm.store import retention
from keepwarm.store.database import CHORE_SECONDS
from keepwarm.store.histories import SWEEP_EVERY_SECONDS

log = logging.getLogger("keepwarm")
_DAY_SECONDS = 86400
_RETENTION_EVERY_SECONDS = 3600
_LOOK_EVERY_SECONDS = 60


def start(engine: Engine) -> threading.Event:
    """Set the returned event to stop."""
    stop = threading.Event()
    threading.Thread(target=_housekeep, args=(engine, stop), name="keepwarm-store", daemon=True).start()
    if engine.keep_alive:
        threading.Thread(target=engine.keep_alive.run, args=(stop,), name="keepwarm-alive", daemon=True).start()
    return stop


def _housekeep(engine: Engine, stop: threading.Event) -> None:
    housekeeping = Housekeeping(engine)
    while not stop.wait(1):
        housekeeping.run_due()


class Housekeeping:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._next_look, self._scrubbed = 0.0, True

    def run_due(self) -> None:
        self._sweep_histories()
        if time.monotonic() < self._next_look:
            return
        every = min(_RETENTION_EVERY_SECONDS, self._engine.settings.retention_days * _DAY_SECONDS / 2)
        self._next_look = time.monotonic() + min(every, _LOOK_EVERY_SECONDS)
        try:
            # Under a moved clock, only what is old by both clocks may go.
            self._apply_retention(min(self._engine.clock(), time.time()), every)
        except StoreError as error:
            log.error("%s", error)
            self._next_look = max(self._next_look, time.monotonic() + 10)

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
        kept_for = retention.agree(database, days * _DAY_SECONDS, time.time(), is_default=is_default)
        if retention.claim(database, time.time(), every):
            if kept_for > days * _DAY_SECONDS and not is_default:
                log.warning("Another process has retention_days = %g, which applies.", kept_for / _DAY_SECONDS)
            with database.patiently(CHORE_SECONDS):
                count = retention.expire(database, now - kept_for)
            if count:
                log.info("Retention deleted %d idle conversations.", count)
            self._scrubbed = database.scrub(thorough=count > 0)
        self._scrubbed = self._scrubbed or database.scrub(thorough=False)
