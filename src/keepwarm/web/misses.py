"""A miss as the pages show it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from keepwarm.analysis.explain.differences import first_difference
from keepwarm.analysis.explain.report import Miss
from keepwarm.analysis.spend.losses import misses_of
from keepwarm.analysis.tool_changes import whole_change
from keepwarm.api.codec import decode
from keepwarm.api.profiles import Profiles
from keepwarm.store import queries, versions
from keepwarm.store.ledger import Ledger, Row
from keepwarm.web.fixes import Fix, fix_for

_MOST_TOOLS = 12
_NUMBER = re.compile(r"\d+")
_NO_TEXT = "The store holds no message text to compare. With `record = true` it does, and the edit is shown here."


class ShownMiss(NamedTuple):
    miss: Miss
    diff: str
    note: str  # why there is no diff
    fix: Fix


class Alike(NamedTuple):
    """Misses with one cause, one difference and one fix."""

    members: list[ShownMiss]  # the dearest first
    cost_usd: float | None
    conversations: int


def grouped(misses: Sequence[ShownMiss]) -> list[Alike]:
    """The dearest group first. Differences that vary only in their numbers, as a clock's do, count as one."""
    groups = defaultdict[object, list[ShownMiss]](list)
    for shown in misses:
        groups[shown.miss.cause, _NUMBER.sub("0", shown.diff), shown.fix.action].append(shown)
    found = []
    for members in groups.values():
        costs = [each.miss.cost_usd for each in members if each.miss.cost_usd is not None]
        found.append(Alike(members, sum(costs) if costs else None, len({each.miss.conversation for each in members})))
    return sorted(found, key=lambda group: -(group.cost_usd or 0))


class Misses:
    def __init__(self, ledger: Ledger | None, profiles: Profiles) -> None:
        self._ledger, self._profiles = ledger, profiles

    def show(self, miss: Miss, row: Row | None) -> ShownMiss:
        diff, note = miss.diff, ""
        if row and not diff and miss.cause in ("history_changed", "compaction"):
            diff = self._recorded_edit(row)
            note = "" if diff or row.recording else _NO_TEXT
        if row and miss.cause == "tool_changed":
            diff = self._redefinitions(row) or diff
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

    def _redefinitions(self, row: Row) -> str:
        """In full, where the miss itself has only the first place that differs."""
        if not self._ledger:
            return ""
        database, diffs = self._ledger.database, []
        for change in [each for each in row.change_list if each.kind == "tool_changed"][:_MOST_TOOLS]:
            old, new = (versions.with_digest(database, digest) for digest in (change.old, change.new))
            diffs += whole_change(database, old, new) if old and new else []
        return "\n".join(diffs)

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
