"""Explaining keepwarm's own ledger."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from msgspec import structs

from keepwarm.analysis.explain import hazards
from keepwarm.analysis.explain.differences import first_line, tool_finding
from keepwarm.analysis.explain.misses import CAUSES, TOOL_CAUSES, Finding, Gap, diagnose, may_have_missed
from keepwarm.analysis.explain.report import ExplainedConversation, ExplainedRequest, Report
from keepwarm.api.bill import Bill, Pass, price_passes, read_passes
from keepwarm.api.profiles import Profiles
from keepwarm.planner.lineage import Candidate
from keepwarm.planner.state import Change, Trace, Turn
from keepwarm.store.ledger import Ledger, Row


def explain_ledger(
    ledger: Ledger, profiles: Profiles, progress: Callable[[int, int], None] | None = None, after: int = 0
) -> Report:
    """Every conversation, oldest first, from the rows whose id is greater than `after`."""
    by_conversation: defaultdict[str, list[Row]] = defaultdict(list)
    for row in ledger.rows("id > ?", (after,)):
        row.trace = None  # The trace is the bulk of a row, and is of no use here.
        by_conversation[row.conversation].append(row)
    explainer = _Explainer(ledger, profiles)
    conversations = []
    for rows in by_conversation.values():
        conversations.append(explainer.conversation(rows))
        if progress:
            progress(len(conversations), len(by_conversation))
    return Report.of(conversations)


def explain_conversation(rows: Iterable[Row], ledger: Ledger, profiles: Profiles) -> ExplainedConversation:
    """`rows` are one conversation's, oldest first, and at least one. Include its refresh rows to count their cost."""
    return _Explainer(ledger, profiles).conversation([*rows])


class _Explainer:
    def __init__(self, ledger: Ledger, profiles: Profiles) -> None:
        self._ledger, self._profiles = ledger, profiles
        self._stored = lru_cache(maxsize=256)(self._load)
        # An unproven parent is in another conversation, which is explained first.
        self._earlier: dict[int | None, tuple[Row, Bill | None]] = {}

    def _load(self, state: bytes, tools: bytes) -> Turn:
        return self._ledger.turn(Candidate(0, "", 0, 0, "", 0, Trace(), state, tools, None, None, True, True))

    def _turn(self, row: Row) -> Turn | None:
        return self._stored(row.state, row.tools) if row.state and row.tools else None

    def conversation(self, rows: list[Row]) -> ExplainedConversation:
        result = ExplainedConversation(rows[0].conversation, source=self._ledger.database.name, arm=rows[0].arm)
        earlier = self._earlier
        refreshed: dict[int | None, float] = {}
        for row in rows:
            paid, turn = self._bill(row), self._turn(row)
            step = ExplainedRequest(
                row.model, row.started, paid.total if paid else None, paid.cost_usd if paid else None, row=row.id
            )
            if row.kind == "refresh":
                result.refreshes.append(step)
                refreshed |= {row.parent: row.started} if row.read_tokens else {}
                continue
            step.changes, step.tools = tuple(row.change_list), turn.offered if turn else None
            parent, before = earlier.get(row.parent, (None, None))
            if parent and before and paid and may_have_missed(before.last, paid.first):
                # The stored `warm_at` may be that of a refresh which came after this request.
                gap = Gap(before.last, row.started - refreshed.get(parent.id, parent.started), parent.lifetime)
                model = self._profiles.get(row.model).model
                step.miss = diagnose(gap, paid, model, [*self._findings(parent, row)], row.miss_reason)
            earlier[row.id] = row, paid
            result.steps.append(step)
        if saved := [row.saved_usd for row in rows if row.saved_usd is not None]:
            result.saved_usd = sum(saved)
        result.number_misses()
        self._warn(result, rows)
        return result

    def _bill(self, row: Row) -> Bill | None:
        if (usage := row.usage) is None:
            return None
        passes = read_passes(row.passes) if row.passes else [Pass(row.model, usage)]
        paid = price_passes(passes, self._profiles)
        if row.cost_usd is not None:
            paid.cost_usd = row.cost_usd  # The stored cost is at the prices of its day.
        return paid

    def _warn(self, result: ExplainedConversation, rows: list[Row]) -> None:
        if turn := self._turn(rows[0]):
            result.warnings += hazards.head_warnings(result.id, turn.state.tools, turn.state.system.text, shared=False)
        marked = [(row.model, usage) for row in rows if row.lifetime and (usage := row.usage)]
        short = {model for model, usage in marked if usage.prompt and not usage.cached}
        result.warnings += [hazards.under_minimum(result.id, model, self._profiles) for model in sorted(short)]
        result.warnings += hazards.repeated_compaction(result)

    def _findings(self, parent: Row, row: Row) -> Iterator[Finding]:
        before, after = self._turn(parent), self._turn(row)
        live = row.arm == "keepwarm"
        for change in row.change_list:
            finding = _describe(change, before, after)
            if finding is None:
                continue
            if live and change.outcome in ("carried", "waiting"):
                detail = f"{finding.detail}; keepwarm carried it, yet the cache missed"
                fix = "Run `keepwarm doctor` to see which changes this upstream can take."
                finding = structs.replace(finding, detail=detail, fix=fix, weak=True, inferred=True)
            elif change.outcome == "rebased":
                fix = f"keepwarm {'had' if live else 'too would have'} to rebase: {row.reason}."
                finding = structs.replace(finding, fix=fix)
            elif change.outcome == "forwarded" and change.kind.startswith("tool_"):
                # The client appended this change itself, so it should have kept the cache.
                finding = structs.replace(finding, weak=True, inferred=True)
            yield finding
        if live and row.action == "rebased":
            fix = "Nothing to change: a rebase costs one miss, and drops what keepwarm had carried."
            yield Finding("history_changed", f"keepwarm rebased: {row.reason}", fix=fix)


def _describe(change: Change, before: Turn | None, after: Turn | None) -> Finding | None:
    name, detail = change.name, change.detail
    if change.kind == "thinking_stripped":
        return Finding("history_changed", detail, fix="Nothing to change: it happens once, after a rebase.")
    cause = next((cause for cause in CAUSES if cause == change.kind), None)
    if cause is None:
        return None
    if cause == "first_deferred_tool":
        return Finding(cause, f"{name} is the first deferred tool", name=name)
    if cause in TOOL_CAUSES:
        old, new = (
            next((t for t in turn.offered if t.name == name), None) if turn else None for turn in (before, after)
        )
        return tool_finding(old, new) or Finding(cause, "the tools, or their keys, are in another order")
    if cause == "system_changed":
        return Finding(cause, f"system {name} changed: {first_line(detail)}" if name else "system changed", detail)
    if cause == "marker_changed" and detail.endswith("-> unset"):
        return Finding("no_marker", "the request has no marker, so it reads nothing")
    if cause == "marker_changed" and (detail.startswith("unset") or detail == "1h -> 5m"):
        return None
    if cause == "compaction":
        return Finding(cause, "the history was compacted")
    return Finding(cause, f"{name} changed: {detail}" if name else f"the history changed {detail}", name=name)
