"""A miss as the pages show it."""

from collections.abc import Sequence
from typing import NamedTuple

from keepwarm.analysis.explain.differences import first_difference
from keepwarm.analysis.explain.report import Miss
from keepwarm.analysis.spend.losses import misses_of
from keepwarm.api.codec import decode
from keepwarm.api.profiles import Profiles
from keepwarm.store import queries
from keepwarm.store.ledger import Ledger, Row
from keepwarm.web.fixes import Fix, fix_for

_NO_TEXT = "The store holds no message text to compare. With `record = true` it does, and the edit is shown here."


class ShownMiss(NamedTuple):
    miss: Miss
    diff: str
    note: str  # why there is no diff
    fix: Fix


class Misses:
    def __init__(self, ledger: Ledger | None, profiles: Profiles) -> None:
        self._ledger, self._profiles = ledger, profiles

    def show(self, miss: Miss, row: Row | None) -> ShownMiss:
        diff, note = miss.diff, ""
        if row and not diff and miss.cause in ("history_changed", "compaction"):
            diff = self._recorded_edit(row)
            note = "" if diff or row.recording else _NO_TEXT
        return ShownMiss(miss, diff, note, fix_for(miss, row, self._profiles.get(row.model if row else "").model))

    def of_requests(self, requests: Sequence[int]) -> list[ShownMiss]:
        """In the same order."""
        assert self._ledger
        found, rows = misses_of(requests, self._ledger, self._profiles), queries.rows_by_id(self._ledger, requests)
        shown = []
        for request in (each for each in requests if each in found and each in rows):
            miss, row = found[request], rows[request]
            miss.conversation, miss.request = row.conversation, queries.number_of(self._ledger.database, row)
            shown.append(self.show(miss, row))
        return shown

    def _recorded_edit(self, row: Row) -> str:
        if not (self._ledger and row.recording and row.parent):
            return ""
        parent = queries.rows_by_id(self._ledger, [row.parent]).get(row.parent)
        before, after = self._ledger.recording(parent) if parent else None, self._ledger.recording(row)
        if not (before and after):
            return ""
        old, new = (decode(each.request)["messages"] for each in (before, after))
        found = first_difference(old, new[: len(old)], "messages")
        return f"  {found[0]}\n{found[1]}" if found else ""
