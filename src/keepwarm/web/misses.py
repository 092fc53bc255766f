"""A miss as the pages show it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keepwarm.analysis.explain.differences import first_difference
from keepwarm.analysis.explain.report import Miss
from keepwarm.analysis.spend.losses import misses_of
from keepwarm.analysis.tool_changes import whole_change
from keepwarm.api.codec import decode
from keepwarm.api.profiles import Profiles
from keepwarm.api.tool_edits import changed_fields
from keepwarm.api.tools import Tool
from keepwarm.store import queries, versions
from keepwarm.store.ledger import Ledger, Row
from keepwarm.web.fixes import Fix, fix_for

_MOST_TOOLS = 12
_NUMBER, _WORD = re.compile(r"\d+"), re.compile(r"\w+")
_ONE_EDITED_LINE = re.compile(r"- (.*)\n\+ (.*)")
_NO_TEXT = "The store holds no message text to compare. With `record = true` it does, and the edit is shown here."


class ShownMiss(NamedTuple):
    miss: Miss
    arm: str  # empty unless it is from a ledger
    detail: str
    diff: str
    note: str  # why there is no diff
    fix: Fix


class Alike(NamedTuple):
    """Misses with one cause, one difference and one fix, in one arm."""

    members: list[ShownMiss]  # the dearest first
    cost_usd: float | None
    conversations: int


def grouped(misses: Sequence[ShownMiss]) -> list[Alike]:
    """The dearest group first."""
    groups = defaultdict[object, list[ShownMiss]](list)
    for shown in misses:
        groups[shown.arm, shown.miss.cause, _likeness(shown), shown.fix.action].append(shown)
    found = []
    for members in groups.values():
        costs = [each.miss.cost_usd for each in members if each.miss.cost_usd is not None]
        found.append(Alike(members, sum(costs) if costs else None, len({each.miss.conversation for each in members})))
    return sorted(found, key=lambda group: -(group.cost_usd or 0))


def _likeness(shown: ShownMiss) -> str:
    """A clock or a name gives each miss its own difference, so an edited line counts by the words that stayed."""
    diff = _NUMBER.sub("0", shown.diff)
    is_in_the_prompt = shown.miss.cause in ("system_changed", "prefix_not_shared")
    if is_in_the_prompt and (edit := _ONE_EDITED_LINE.fullmatch(diff)):
        old, new = (_WORD.findall(line) for line in edit.groups())
        return " ".join(word for word in old if word in new) or diff
    return diff


def changed_at(old: Tool, new: Tool) -> str:
    fields = ", ".join(sorted(changed_fields(old, new))) or "the type of a value"
    return f"tool {new.name} changed at {fields}"


class Misses:
    def __init__(self, ledger: Ledger | None, profiles: Profiles) -> None:
        self._ledger, self._profiles = ledger, profiles

    def show(self, miss: Miss, row: Row | None) -> ShownMiss:
        detail, diff, note = miss.detail, miss.diff, ""
        if row and not diff and miss.cause in ("history_changed", "compaction"):
            diff = self._recorded_edit(row)
            note = "" if diff or row.recording else _NO_TEXT
        if row and miss.cause in ("tool_added", "tool_changed") and (whole := [*self._tools_in_full(row, miss.cause)]):
            details, diffs = zip(*whole, strict=True)
            detail = "; ".join(details) if miss.cause == "tool_changed" else detail
            diff = "\n".join(diffs)
        fix = fix_for(miss, row, self._profiles.get(row.model if row else "").model)
        return ShownMiss(miss, row.arm if row else "", detail, diff, note, fix)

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

    def _tools_in_full(self, row: Row, kind: str) -> Iterator[tuple[str, str]]:
        """The words and the diff of each such change. The miss itself has only the first place that differs."""
        assert self._ledger
        database = self._ledger.database
        for change in [each for each in row.change_list if each.kind == kind][:_MOST_TOOLS]:
            old, new = (versions.with_digest(database, digest) for digest in (change.old, change.new))
            before, after = (versions.definition(database, digest) for digest in (change.old, change.new))
            if not (new and after):
                continue
            if kind == "tool_added":
                yield "", "\n".join(whole_change(database, None, new))
            elif old and before and before.digest != after.digest:
                yield changed_at(before, after), "\n".join(whole_change(database, old, new))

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
