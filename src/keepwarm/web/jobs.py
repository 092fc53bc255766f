"""Work that takes too long for a page to wait: the advice, and the pilot measures."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from keepwarm.analysis.advise import NEWEST, QUICK, THOROUGH, Advice, advise_ledger
from keepwarm.analysis.pilot.compare import Comparison
from keepwarm.analysis.pilot.reading import Pilot, has_labels
from keepwarm.analysis.pilot.steps import Finished, Follower
from keepwarm.analysis.pilot.tables import Table, tables
from keepwarm.errors import StoreError
from keepwarm.settings import Settings
from keepwarm.store import queries
from keepwarm.store.base import Database
from keepwarm.store.ledger import Ledger
from keepwarm.store.spending import Selection

log = logging.getLogger("keepwarm")
_T = TypeVar("_T")
_RESTS = 10  # The advice is worked out again only after this many times as long as it took.


class Job(Generic[_T]):
    """Runs in a thread, once at a time, and only when a page asks."""

    def __init__(self, work: Callable[[], _T]) -> None:
        self._work, self._lock = work, threading.Lock()
        self._thread: threading.Thread | None = None
        self.result: _T | None = None
        self.problem = ""

    def latest(self, patience: float) -> _T | None:
        """A fresh result if one is ready within `patience` seconds, or else the last one, if there is any."""
        with self._lock:
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()
            thread = self._thread
        thread.join(patience)
        return self.result

    def _run(self) -> None:
        try:
            self.result, self.problem = self._work(), ""
        except StoreError as error:
            self.problem = str(error)
        except Exception:
            log.exception("A fault in keepwarm. Please report it with this traceback.")
            self.problem = "keepwarm could not read the ledger. Its terminal has the details."


def is_sampled(database: Database) -> bool:
    """Whether the ledger has more rows than are read for the advice."""
    first, last = queries.id_range(database)
    return last - first >= NEWEST


class Adviser:
    """The advice takes some seconds on any ledger. Unless it is a sample anyway, it is that of `keepwarm advise`."""

    def __init__(self, ledger: Ledger, settings: Settings, labels: Mapping[str, str]) -> None:
        self._advise = partial(advise_ledger, ledger, settings, labels=labels)
        self._database, self._job = ledger.database, Job(self._work)
        self._basis = (-1, 0.0)  # of the last advice: the newest request, and when something was last forgotten
        self._rest_until = 0.0

    @property
    def newest_row(self) -> int:
        """The last that the ledger had when the advice was begun."""
        return self._basis[0]

    def latest(self, patience: float) -> tuple[Advice | None, str]:
        """With the problem, if there is one. It waits only if there is no advice yet."""
        forgotten = queries.last_forgetting(self._database)
        is_usable = self._job.result is not None and self._basis[1] == forgotten  # It may quote what was forgotten.
        is_current = self._basis[0] == queries.id_range(self._database)[1] or time.monotonic() < self._rest_until
        if not (is_usable and is_current):
            self._job.latest(0 if is_usable else patience)
        return self._job.result if self._basis[1] == forgotten else None, self._job.problem

    def _work(self) -> Advice:
        began, basis = time.monotonic(), (queries.id_range(self._database)[1], queries.last_forgetting(self._database))
        self._job.result = advice = self._advise(budget=QUICK if is_sampled(self._database) else THOROUGH)
        self._basis, self._rest_until = basis, began + _RESTS * (time.monotonic() - began)
        return advice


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
            read = Follower(self._ledger.database, self._selection.since or 0), Pilot(self._ledger)
        follower, pilot = read
        for step in filter(self._is_selected, follower.new_steps()):
            pilot.add(step)
        self._read = read
        return Measured(pilot.arms(), tables(pilot.measures), taken)

    def _is_selected(self, step: Finished) -> bool:
        wanted = self._selection
        is_in_time = wanted.until is None or step.started < wanted.until
        return is_in_time and wanted.model in ("", step.model) and has_labels(step, wanted.labels)
