"""The dashboard's totals. One thread keeps them, reading only what is new, and only when a page asks."""

import logging
import threading
import time
from collections import defaultdict
from itertools import islice, takewhile
from typing import NamedTuple

from keepwarm.analysis.explain.ledger import explain_conversation
from keepwarm.analysis.pilot.compare import Comparison
from keepwarm.analysis.pilot.reading import Pilot
from keepwarm.analysis.pilot.steps import Follower
from keepwarm.analysis.pilot.tables import Table, tables
from keepwarm.api.profiles import Profiles
from keepwarm.errors import StoreError
from keepwarm.store import queries
from keepwarm.store.ledger import Ledger, Row
from keepwarm.web.overview import Listed, Overview, summed

log = logging.getLogger("keepwarm")
_CHUNK = 2000  # requests
_AT_ONCE = 50  # conversations
_PATIENCE_SECONDS = 0.5
_EXPLAINING = 0.75  # This share of the first reading goes on explaining, and the rest on the pilot measures.


class Snapshot(NamedTuple):
    overview: Overview
    comparison: Comparison
    tables: list[Table]
    taken: float
    progress: float | None  # while the ledger is still being read


class Snapshots:
    def __init__(self, ledger: Ledger, profiles: Profiles) -> None:
        self._ledger, self._profiles = ledger, profiles
        self._turn = threading.Condition()
        self._asked, self._answered, self._closed = 1, 0, False
        self._problem: str | None = None
        self._follower, self._pilot = Follower(ledger.database), Pilot(ledger)
        self._listed: dict[str, Listed] = {}
        self._explained_to: dict[str, int] = {}
        self._due = 0.0
        self._publish(0)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def latest(self, patience: float = _PATIENCE_SECONDS) -> Snapshot:
        """Returns a fresh snapshot if one is ready within `patience` seconds, or else the last one."""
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

    def _catch_up(self) -> None:
        self._due = time.monotonic() + _PATIENCE_SECONDS * 0.8
        first, last = queries.id_range(self._ledger.database)
        was_cut_short = self._snapshot.progress is not None or bool(self._problem)
        if changed := was_cut_short or self._follower.lost_rows():
            self._follower, self._pilot = Follower(self._ledger.database), Pilot(self._ledger)
            self._explain_all(first, last)
        steps = self._follower.new_steps()
        while not self._closed and (chunk := [*islice(steps, _CHUNK)]):
            changed = True
            for step in chunk:
                self._pilot.add(step)
            self._explain(
                {each.conversation for each in chunk if each.id > self._explained_to.get(each.conversation, 0)}
            )
            if len(chunk) == _CHUNK:
                self._report(1 - (1 - _EXPLAINING) * max(0, last - chunk[-1].id) / (last - first + 1))
        if changed:
            self._publish(None)

    def _explain_all(self, first: int, last: int) -> None:
        """The newest first, since those are what a waiting user came for. Deleted conversations are dropped."""
        present: set[str] = set()
        for top in takewhile(lambda _: not self._closed, range(last, first - 1, -_CHUNK)):
            found = queries.conversations_between(self._ledger.database, top - _CHUNK, top)
            self._explain({name for name in found if name not in self._listed})
            present |= found
            self._report(_EXPLAINING * min(1, (last - top + _CHUNK) / (last - first + 1)))
        for name in self._listed.keys() - present:
            del self._listed[name], self._explained_to[name]

    def _explain(self, conversations: set[str]) -> None:
        names = sorted(conversations)
        for start in range(0, len(names), _AT_ONCE):
            some, found = names[start : start + _AT_ONCE], defaultdict[str, list[Row]](list)
            for row in queries.rows_of(self._ledger, *some):
                found[row.conversation].append(row)
            for name, rows in found.items():
                self._listed[name] = Listed.of(explain_conversation(rows, self._ledger, self._profiles))
                self._explained_to[name] = next((row.id - 1 for row in rows if row.status is None), rows[-1].id)

    def _report(self, progress: float) -> None:
        """Summing up takes a while too, so it gets a small share of the time."""
        if (now := time.monotonic()) > self._due:
            self._publish(progress)
            self._due = now + max(2, 20 * (time.monotonic() - now))

    def _publish(self, progress: float | None) -> None:
        overview = summed(self._listed.values())
        self._snapshot: Snapshot = Snapshot(
            overview, self._pilot.arms(), tables(self._pilot.measures), time.time(), progress
        )
