"""Work that takes too long for a page to wait: the advice, and the pilot measures."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from keepwarm.analysis.advise import Advice, advise_ledger
from keepwarm.analysis.pilot.compare import Comparison
from keepwarm.analysis.pilot.reading import Pilot, has_labels
from keepwarm.analysis.pilot.steps import Finished, Follower
from keepwarm.analysis.pilot.tables import Table, tables
from keepwarm.errors import StoreError
from keepwarm.settings import Settings
from keepwarm.store import queries
from keepwarm.store.ledger import Ledger
from keepwarm.store.spending import Selection
from keepwarm.store.totals import DAY_SECONDS

log = logging.getLogger("keepwarm")
_T = TypeVar("_T")
_QUICK_ADVICE_ROWS = 1000
_RESTS = 10  # The advice is worked out again only after this many times as long as it took.


class Job(Generic[_T]):
    """Runs in a thread, once at a time, and only when a page asks."""

    def __init__(self, work: Callable[[], _T]) -> None:
        self._work, self._lock = work, threading.Lock()
        self._thread: threading.Thread | None = None
        self._result: _T | None = None
        self.problem = ""

    def latest(self, patience: float) -> _T | None:
        """A fresh result if one is ready within `patience` seconds, or else the last one, if there is any."""
        with self._lock:
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()
            thread = self._thread
        thread.join(patience)
        return self._result

    def _run(self) -> None:
        try:
            self._result, self.problem = self._work(), ""
        except StoreError as error:
            self.problem = str(error)
        except Exception:
            log.exception("A fault in keepwarm. Please report it with this traceback.")
            self.problem = "keepwarm could not read the ledger. Its terminal has the details."


class Adviser:
    """The first advice is on few requests, so that the first page has some."""

    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self._ledger, self._settings = ledger, settings
        self._advice: Advice | None = None
        self._basis: tuple[int, int] | None = None
        self._rest_until = 0.0

    def __call__(self) -> Advice:
        database, began = self._ledger.database, time.monotonic()
        first, last = queries.id_range(database)
        basis = last, queries.deletions(database)
        if self._advice and self._basis and basis[1] != self._basis[1]:
            self._advice = None  # It may quote what has been forgotten.
        if self._advice is None and last - first >= _QUICK_ADVICE_ROWS:
            self._advice, self._basis = advise_ledger(self._ledger, self._settings, _QUICK_ADVICE_ROWS), (0, basis[1])
        elif self._advice is None or (basis != self._basis and began >= self._rest_until):
            self._advice, self._basis = advise_ledger(self._ledger, self._settings), basis
            self._rest_until = began + _RESTS * (time.monotonic() - began)
        return self._advice


class Measured(NamedTuple):
    comparison: Comparison
    tables: list[Table]
    taken: float


class Measurer:
    """The pilot measures of the selected requests. After the first time it reads only what is new."""

    def __init__(self, ledger: Ledger, selection: Selection) -> None:
        self._ledger, self._selection = ledger, selection
        self._read: tuple[Follower, Pilot] | None = None

    def __call__(self) -> Measured:
        read, self._read, taken = self._read, None, time.time()  # If this fails halfway, the next time starts afresh.
        if read is None or read[0].lost_rows():
            read = Follower(self._ledger.database, (self._selection.first_day or 0) * DAY_SECONDS), Pilot(self._ledger)
        follower, pilot = read
        for step in filter(self._is_selected, follower.new_steps()):
            pilot.add(step)
        self._read = read
        return Measured(pilot.arms(), tables(pilot.measures), taken)

    def _is_selected(self, step: Finished) -> bool:
        wanted = self._selection
        is_in_time = wanted.last_day is None or step.started // DAY_SECONDS <= wanted.last_day
        return is_in_time and wanted.model in ("", step.model) and has_labels(step, wanted.labels)
