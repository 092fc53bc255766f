"""Explaining keepwarm's own ledger."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache

from msgspec import json, structs

from keepwarm.analysis.explain import hazards, sharing
from keepwarm.analysis.explain.billing import loss_usd
from keepwarm.analysis.explain.changes import Stored, dropped_marker, findings_between, note_the_rebase
from keepwarm.analysis.explain.differences import is_another_head
from keepwarm.analysis.explain.misses import (
    WORTH_A_MARKER,
    Finding,
    Record,
    diagnose,
    may_have_missed,
    priced_miss,
    refusal,
)
from keepwarm.analysis.explain.pauses import price_pauses
from keepwarm.analysis.explain.report import ExplainedConversation, ExplainedRequest, Miss, Report
from keepwarm.analysis.explain.rows import own_deferred_tools, trace_of, turn_reader
from keepwarm.api.bill import Bill, Pass, price_passes, read_passes
from keepwarm.api.limits import LIFETIME_SECONDS
from keepwarm.api.profiles import Profile, Profiles
from keepwarm.cost.classes import Seen
from keepwarm.cost.sightings import read_sighting
from keepwarm.rewrite.reasons import Why
from keepwarm.rewrite.state import Trace, Turn
from keepwarm.stage.call import Call
from keepwarm.store.ledger import CLEARED, Ledger, Row
from keepwarm.store.neighbours import just_before
from keepwarm.store.queries import live_altered_conversations, rows_by_id

_LEARNING = 2  # keepwarm marks a prefix once it has seen that several conversations share it.
_read_labels = lru_cache(maxsize=1024)(json.Decoder(dict[str, str]).decode)
_NOT_RECOGNISED = Finding(
    "rebased",
    "the request went on with a conversation that began under another credential, as when a bearer token is refreshed",
    inferred=True,
    fix="Name the user in the keepwarm-user header. keepwarm then follows a conversation from one token to the next.",
    topic="not_recognised",
)


def explain_ledger(
    ledger: Ledger, profiles: Profiles, progress: Callable[[int, int], None] | None = None, after: int = 0
) -> Report:
    """Every conversation, oldest first, from the rows whose id is greater than `after`."""
    by_conversation: defaultdict[str, list[Row]] = defaultdict(list)
    for row in ledger.rows("id > ?", (after,)):
        row.trace = None  # It is the bulk of a row, and is read again where it is needed.
        by_conversation[row.conversation].append(row)
    explainer = Explainer(ledger, profiles)
    conversations = []
    for rows in by_conversation.values():
        conversations.append(explainer.conversation(rows))
        if progress:
            progress(len(conversations), len(by_conversation))
    pauses, altered = price_pauses(conversations, profiles), live_altered_conversations(ledger.database, time.time())
    return structs.replace(Report.of(conversations), pauses=pauses, altered_conversations=altered)


def explain_conversation(rows: Iterable[Row], ledger: Ledger, profiles: Profiles) -> ExplainedConversation:
    """`rows` are one conversation's, oldest first, and at least one. Include its refresh rows to count their cost."""
    return Explainer(ledger, profiles).conversation([*rows])


def misses_among(wanted: set[int], rows: Iterable[Row], ledger: Ledger, profiles: Profiles) -> dict[int, Miss]:
    """Of only these requests. `rows`, oldest first, also has what `queries.rows_with_their_past` adds."""
    explainer, by_conversation = Explainer(ledger, profiles), defaultdict[str, list[Row]](list)
    for row in rows:
        by_conversation[row.conversation].append(row)
    steps = [step for some in by_conversation.values() for step in explainer.conversation(some, wanted).steps]
    return {step.row: step.miss for step in steps if step.miss and step.row and step.row in wanted}


class Explainer:
    def __init__(self, ledger: Ledger, profiles: Profiles) -> None:
        self._ledger, self._profiles = ledger, profiles
        self._turn = turn_reader(ledger)
        # An unproven parent is in another conversation, which is explained first.
        self._earlier: dict[int | None, tuple[Row, Bill | None]] = {}

    def conversation(self, rows: list[Row], only: set[int] | None = None) -> ExplainedConversation:
        result = ExplainedConversation(rows[0].conversation, source=self._ledger.database.name, arm=rows[0].arm)
        renewed: dict[int | None, float] = {}  # when a refresh or a later request last read a row's entry
        newest: Row | None = None
        for row in rows:
            paid, turn = self._bill(row), self._turn(row)
            step = ExplainedRequest(
                row.model, row.started, paid.total if paid else None, paid.cost_usd if paid else None, row=row.id
            )
            step.labels, step.saved_usd = _read_labels(row.labels) if row.labels else None, row.saved_usd
            if row.kind == "refresh":
                result.refreshes.append(step)
                renewed |= {row.parent: row.started} if row.read_tokens else {}
                continue
            step.changes, step.tools = tuple(row.change_list), turn.offered if turn else None
            if paid is None:
                step.miss = refusal(row.miss_reason)
            else:
                if only is None or row.id in only:
                    step.miss = self._miss(row, paid, newest, renewed) if row.parent else self._first_miss(row, paid)
                if step.miss:
                    note_the_rebase(step.miss, row)
                newest = row
            self._earlier[row.id] = row, paid
            result.steps.append(step)
        if turn := self._turn(rows[0]):
            parameters = turn.state.parameters
            asks_for_an_hour = parameters.get("markers", "").startswith("1h")
            result.leaves_the_lifetime_to_keepwarm = result.arm == "keepwarm" and not asks_for_an_hour
            result.defers_its_tools = bool(own_deferred_tools(turn))
            call = Call(b"", {"anthropic-beta": parameters.get("betas", "")}, "", "")
            result.is_on_a_subscription = call.is_on_a_subscription
        result.number_misses()
        if only is None:
            self._warn(result, rows)
        return result

    def _miss(self, row: Row, paid: Bill, newest: Row | None, renewed: dict[int | None, float]) -> Miss | None:
        """`newest` is the last answered request of its conversation."""
        parent, before = self._parent(row)
        if parent is None:
            return None
        findings = []
        if parent is not newest and (passed_over := self._passed_over(row, parent, newest)):
            detail = "the history no longer matches the request before, as when it is trimmed or call ids are made anew"
            findings.append(Finding("history_changed", detail, inferred=True))
            parent, before = passed_over, self._bill(passed_over)
        if not (before and may_have_missed(before.last, paid.first)):
            return None
        # The stored `warm_at` may be that of a refresh which came after this request.
        warm_at = renewed.get(parent.id, parent.started)
        if newest and newest.id > parent.id and (newest.read_tokens or 0) >= before.last.cached:
            warm_at = max(warm_at, newest.started)  # A rewind finds its entry renewed by what went on from it.
        profile, is_live = self._profiles.get(row.model), row.arm == "keepwarm"
        old, new = (Stored(each, self._turn(each), self._trace(each)) for each in (parent, row))
        is_summed = any(each.kind == "sum" for each in before.passes)
        if is_summed and row.reread_tokens is None and not is_live:
            findings.append(Finding("no_marker", "no marker on the messages reads what the server cached"))
        left_text_uncached = is_live and before.last.input >= WORTH_A_MARKER
        record = Record(
            paid=paid,
            model=profile.model,
            before=before.last,
            idle=row.started - warm_at,
            lifetime=self._lifetime(parent),
            findings=findings_between(old, new, profile.model, findings),
            api_reason=None if row.miss_reason == CLEARED else row.miss_reason,
            summed=is_summed,
            by_keepwarm=is_live,
            ended_in_passing_text=left_text_uncached and bool(old.trace.parts),
            dropped_marker=dropped_marker(parent) if left_text_uncached else "",
            abandoned_head=_abandoned_head(old.turn, new.turn, profile),
        )
        return diagnose(record)

    def _parent(self, row: Row) -> tuple[Row | None, Bill | None]:
        if known := self._earlier.get(row.parent):
            return known
        parent = rows_by_id(self._ledger, [row.parent or 0]).get(row.parent or 0)
        return parent, self._bill(parent) if parent else None

    def _passed_over(self, row: Row, parent: Row, newest: Row | None) -> Row | None:
        """The request that this one really follows, if an edit left only an older one to be recognised."""
        end, parents_end = self._trace(row).end, self._trace(parent).end
        was_edited = any(change.kind == "history_changed" for change in row.change_list)
        if was_edited and newest and newest.id > parent.id:
            return newest
        if end <= parents_end + 2:  # It adds one reply and one answer, as a rewind or a fork does.
            return None
        for other in just_before(self._ledger.database, row, sharing.NEIGHBOURS):
            is_kin = other.conversation == row.conversation or other.parent == row.parent
            if is_kin and other.usage and other.id > parent.id and trace_of(other).end == end - 2:
                return other
        return None

    def _trace(self, row: Row) -> Trace:
        return trace_of(row if row.trace else rows_by_id(self._ledger, [row.id]).get(row.id, row))

    def _first_miss(self, row: Row, paid: Bill) -> Miss | None:
        if row.arm != "keepwarm" or row.reason_code != Why.unproven.name:
            return self.unshared(row, paid)
        # The earlier request may be another person's, so the row has no link to it. The saving shows what was lost.
        model, unread = self._profiles.get(row.model).model, paid.first.prompt - paid.first.read
        most = loss_usd(unread, paid, model)
        lost = round(unread * min(1, -(row.saved_usd or 0) / most)) if most else 0
        return priced_miss(_NOT_RECOGNISED, lost, paid, model) if lost >= WORTH_A_MARKER else self.unshared(row, paid)

    def unshared(self, row: Row, paid: Bill) -> Miss | None:
        """For a conversation's first request."""
        profile, database = self._profiles.get(row.model), self._ledger.database
        if not sharing.may_have_shared(paid, profile) or not (own := self._opening(row, row)):
            return None
        earlier = just_before(database, row, sharing.NEIGHBOURS, only_firsts=True) if own.sketch else []
        firsts = {first.conversation: opening for first in earlier if (opening := self._opening(first, row))}
        others: dict[str, sharing.Opening] = {}
        for other in just_before(database, row, sharing.NEIGHBOURS):
            if other.conversation not in others and (opening := self._opening(other, row)):
                sketch = firsts.get(other.conversation, opening).sketch
                others[other.conversation] = structs.replace(opening, sketch=sketch)
        trace = self._trace(row)
        own = structs.replace(own, seen_tokens=_seen_tokens(row, trace, paid), messages=trace.end)
        forgiven = _LEARNING if row.arm == "keepwarm" else 0
        return sharing.unshared(own, [*others.values()], [*firsts.values()], paid, profile, forgiven)

    def _opening(self, row: Row, later: Row) -> sharing.Opening | None:
        if not (turn := self._turn(row)):
            return None
        tools, age = tuple(tool for tool in turn.state.tools if not tool.deferred), later.started - row.started
        lifetime = self._lifetime(row)
        both_wrote = all(each.write_5m_tokens or each.write_1h_tokens for each in (row, later))
        had_not_begun = age < (row.first_token_ms or row.total_ms or 0) / 1000
        if row.status is None:  # The totals judge a request when it ends, and its neighbour may end later.
            both_wrote = bool(lifetime and (later.write_5m_tokens or later.write_1h_tokens))
            had_not_begun = age < (later.first_token_ms or later.total_ms or 0) / 1000
        later_turn = self._turn(later)
        has_the_same_parameters = later_turn is not None and later_turn.state.parameters == turn.state.parameters
        overlapped = both_wrote and had_not_begun and has_the_same_parameters and row is not later
        trace = self._trace(row)
        was_being_written = overlapped and (row.arm == "keepwarm" or not trace.head_is_unmarked)
        return sharing.Opening(tools, turn.state.system.text, age, lifetime, was_being_written, trace.sketch)

    def _lifetime(self, row: Row) -> int:
        """What its last marker really got. `row.lifetime` is what keepwarm asked for, or would have."""
        asked = row.lifetime
        if row.arm != "keepwarm" and (turn := self._turn(row)):
            asked = LIFETIME_SECONDS.get(turn.state.parameters.get("markers", "")[:2], 0)
        return min(asked, LIFETIME_SECONDS["5m"]) if row.write_5m_tokens else asked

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
        marked = [(row.model, usage) for row in rows if (usage := row.usage) and self._lifetime(row)]
        short = {model for model, usage in marked if usage.prompt and not usage.cached}
        result.warnings += [hazards.under_minimum(result.id, model, self._profiles) for model in sorted(short)]
        result.warnings += hazards.repeated_compaction(result)
        if rows[0].action == "passed" and not rows[0].state:
            result.warnings.append(hazards.unread(result.id, rows[0].reason))


def _abandoned_head(old: Turn | None, new: Turn | None, profile: Profile) -> int | None:
    """The tokens of the tools and prompt that a side call went without. It is None for any other request."""
    if not (old and new) or new.offered:
        return None
    is_a_side_call = is_another_head(len(old.offered), old.state.system.text, 0, new.state.system.text)
    return sharing.head_tokens(old.offered, old.state.system.text, profile) if is_a_side_call else None


def _seen_tokens(row: Row, trace: Trace, paid: Bill) -> int:
    """How far the planner found the request to agree with another conversation's. Older rows show only its reading."""
    if not trace.sighting:
        return row.tried_read_tokens or 0
    # Passages may come in the same order once by chance, so a front counts if it recurs or is most of the prompt.
    ends = [
        stretch.end
        for stretch in read_sighting(trace.sighting).stretches
        if isinstance(stretch.kind, Seen) and stretch.kind.is_shared
        if stretch.kind.is_frequent or stretch.end >= sharing.MOSTLY * trace.estimated_tokens
    ]
    return max(ends, default=0) * paid.first.prompt // max(1, trace.estimated_tokens)
