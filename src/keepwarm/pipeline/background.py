"""What runs beside the requests: store housekeeping, retention and keep-alive."""

import logging
import threading
import time

from keepwarm.errors import StoreError
from keepwarm.pipeline.pipeline import Pipeline
from keepwarm.store import retention

log = logging.getLogger("keepwarm")
_RETENTION_EVERY_SECONDS = 3600


def start(pipeline: Pipeline) -> threading.Event:
    """Set the returned event to stop."""
    stop = threading.Event()
    threading.Thread(target=_housekeep, args=(pipeline, stop), name="keepwarm-store", daemon=True).start()
    if pipeline.keep_alive:
        threading.Thread(target=pipeline.keep_alive.run, args=(stop,), name="keepwarm-alive", daemon=True).start()
    return stop


def _housekeep(pipeline: Pipeline, stop: threading.Event) -> None:
    database, retention_due = pipeline.ledger.database, 0.0
    while not stop.wait(1):
        try:
            if time.time() >= retention_due:
                retention_due = time.time() + _RETENTION_EVERY_SECONDS
                retention.expire(database, time.time() - pipeline.settings.retention_days * 86400)
            database.maintain()
        except StoreError as error:
            log.error("%s", error)
            stop.wait(60)
