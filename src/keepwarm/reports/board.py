"""The dashboard's totals. One thread keeps them, reading only what is new, and only when a page asks."""

import logging
import threading
import time
from collections import defaultdict
from itertools import islice
from typing import NamedTuple

from keepwarm.core.profiles import Profiles
from keepwarm.errors import StoreError
from keepwarm.explain.ledger import explain_conversation
from keepwarm.reports.compare import Comparison
from keepwarm.reports.overview import Listed, Overview, summed
from keepwarm.reports.pilot import Pilot
from keepwarm.reports.steps import Follower
from keepwarm.reports.tables import Table, tables
from keepwarm.store.ledger import Ledger, Row

log = logging.getLogger("keepwarm")
_CHUNK = 5000  # requests
_AT_ONCE = 50  # conversations
_PATIENCE_SECONDS = 0.5
_ID_RANGE = "SELECT (SELECT COALESCE(MIN(id), 0) FROM requests), (SELECT COALESCE(MAX(id), 0) FROM requests)"


class Snapshot(NamedTuple):
    overview: Overview
    comparison: Comparison
    tables: list[Table]
    taken: float
    progress: float | None  # the share of the ledger that is in it, while that is not all


class Board:
    def __init__(self, ledger: Ledger, profiles: Profiles) -> None:
        self._ledger, self._profiles = ledger, profiles
        self._turn = threading.Condition()
        self._asked, self._answered, self._closed = 1, 0, False
        self._problem: str | None = None
        self._start_over()
        self._publish(0)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def snapshot(self, patience: float = _PATIENCE_SECONDS) -> Snapshot:
        """A fresh one if that is quick, or else the last."""
        with self._turn:
            self._asked = ticket = self._asked + 1
            self._turn.notify_all()
            if self._snapshot.progress in (None, 0):
                self._turn.wait_for(lambda: self._answered >= ticket, patience)
            if self._problem:
                raise StoreError(self._problem)
            return self._snapshot

    def close(self) -> None:
        with self._turn:
            self._closed = True
            self._turn.notify_all()
        self._thread.join()

    def _run(self) -> None:
        while True:
            with self._turn:
                self._turn.wait_for(lambda: self._closed or self._asked > self._answered)
                if self._closed:
                    return
                ticket, problem = self._asked, None
            try:
                self._catch_up()
            except StoreError as error:
                problem = str(error)
            except Exception:
                log.exception("A fault in keepwarm. Please report it with this traceback.")
                problem = "keepwarm could not read the ledger. Its terminal has the details."
            with self._turn:
                self._answered, self._problem = ticket, problem
                self._turn.notify_all()

    def _start_over(self) -> None:
        self._follower, self._pilot = Follower(self._ledger.database), Pilot(self._ledger)
        self._listed: dict[str, Listed] = {}
        self._explained_to: dict[str, int] = {}

    def _catch_up(self) -> None:
        if changed := bool(self._problem) or self._follower.lost_rows():
            self._start_over()
        first, last = self._ledger.database.rows(_ID_RANGE)[0]
        steps, due = self._follower.new_steps(), time.monotonic() + _PATIENCE_SECONDS * 0.8
        while not self._closed and (chunk := [*islice(steps, _CHUNK)]):
            changed = True
            for step in chunk:
                self._pilot.add(step)
            stale = [*{step.conversation for step in chunk if step.id > self._explained_to.get(step.conversation, 0)}]
            for start in range(0, len(stale), _AT_ONCE):
                self._explain(stale[start : start + _AT_ONCE])
            if len(chunk) == _CHUNK and (now := time.monotonic()) > due:
                self._publish(min(1, (chunk[-1].id - first) / (last - first + 1)))
                due = now + max(1, 10 * (time.monotonic() - now))
        if changed or self._snapshot.progress is not None:
            self._publish(None)

    def _explain(self, conversations: list[str]) -> None:
        found: dict[str, list[Row]] = defaultdict(list)
        for row in self._ledger.rows(f"conversation IN ({', '.join('?' * len(conversations))})", conversations):
            found[row.conversation].append(row)
        for name, rows in found.items():
            self._listed[name] = Listed.of(explain_conversation(rows, self._ledger, self._profiles))
            self._explained_to[name] = next((row.id - 1 for row in rows if row.status is None), rows[-1].id)

    def _publish(self, progress: float | None) -> None:
        overview = summed(self._listed.values())
        self._snapshot: Snapshot = Snapshot(
            overview, self._pilot.arms(), tables(self._pilot.measures), time.time(), progress
        )
