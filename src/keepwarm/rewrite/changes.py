"""What the client changed since the parent request, for the ledger."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from msgspec import structs

from keepwarm.api.request import Request
from keepwarm.api.tools import Tool
from keepwarm.rewrite import wire
from keepwarm.rewrite.carry_text import text_in_force
from keepwarm.rewrite.delta import OUTLINED, Delta
from keepwarm.rewrite.forms import Form
from keepwarm.rewrite.inputs import Inputs
from keepwarm.rewrite.reasons import Reason, Why
from keepwarm.rewrite.state import Change, Parent, State
from keepwarm.rewrite.text_diff import diff
from keepwarm.text import shorten

Outcome = Literal["carried", "rebased", "waiting", "forwarded"]
LAST_MARKER_DROPPED = "dropped"  # the name on a note about markers, if the client's last one was taken off
_MAX_DIFF_LINES = 6
_MOST_NAMED = 8  # changes in one reason
_OF_ONE_TOOL = ("tool_added", "tool_removed", "tool_changed", "tool_restated")
_KINDS = {"model": "model_changed", "betas": "betas_changed", "markers": "marker_changed"}


def since(
    inputs: Inputs,
    delta: Delta,
    parent: Parent,
    form: Form,
    state: State,
    offered: tuple[Tool, ...],
    betas: tuple[str, ...],
) -> list[Change]:
    request, before = inputs.request, parent.turn
    handled: Outcome = "rebased" if form.action == "rebased" else "forwarded" if form.action == "passed" else "carried"
    changes: list[Change] = []
    outcomes: dict[str, Outcome] = dict.fromkeys(form.tools.names, handled)
    outcomes.update((name, "waiting") for name in form.tools.waiting)
    if offered is not before.offered or outcomes:
        changes += tool_changes(before.offered, offered, outcomes, "rebased" if handled == "rebased" else "forwarded")
    if inputs.preface.deferral:  # What the model's own search has loaded is no change of the client's.
        changes = [c for c in changes if c.outcome != "forwarded" or c.name not in request.tools.by_name]
    if delta.tools_changed and not changes:
        changes.append(Change("tool_order", handled))
    if request.tools.deferred and not before.state.deferred and not any(tool.deferred for tool in before.declared):
        covered = any(tool.deferred for tool in before.state.tools)
        changes.append(
            Change("first_deferred_tool", handled if covered else "forwarded", request.tools.deferred[0].name)
        )
    if delta.system_changed or form.carried & {"text", "turn-scoped"}:
        outcome = "waiting" if form.text_waits else handled
        if parent.trusted:
            old = text_in_force(before.state, before.state.insertions, before.trace.compacted_at)
            changes.append(_system_change(old, request.system.text, outcome, inputs.preface.lines_added))
        else:  # the earlier text may be another conversation's
            changes.append(Change("system_changed", outcome))
    changes += _history_change(request, parent, delta)
    if delta.parameters_changed:
        # The client may add or drop a beta that keepwarm sends anyway.
        earlier = {*before.state.parameters.get("betas", "").split(","), *before.state.betas} - {""}
        ours = set(wire.betas(structs.replace(inputs, request=replace(request, betas=tuple(earlier))), before.state))
        kept = {"betas": ours == set(betas), "effort": "effort" in form.carried}
        changes += _parameter_changes(before.state.parameters, state.parameters, kept)
    return changes


def without_particulars(changes: list[Change]) -> list[Change]:
    """For an earlier request that may be someone else's: only the kinds of change, and what this request declares."""
    return [
        c if c.kind == "markers" else Change(c.kind, c.outcome, c.name if c.new else "", new=c.new) for c in changes
    ]


def obstacles(changes: list[Change]) -> set[str]:
    """The kinds of change that went as sent and lose the cache."""
    return {c.kind for c in changes if c.outcome == "forwarded" and not c.kind.startswith("tool_")}


def _parameter_changes(before: dict[str, str], after: dict[str, str], kept: dict[str, bool]) -> Iterator[Change]:
    for name in dict.fromkeys([*before, *after]):
        old, new = before.get(name, "unset"), after.get(name, "unset")
        if old != new:
            outcome: Outcome = "carried" if kept.get(name) else "forwarded"
            yield Change(_KINDS.get(name, "parameter_changed"), outcome, name, shorten(f"{old} -> {new}", 400))


def tool_changes(
    before: tuple[Tool, ...], after: tuple[Tool, ...], outcomes: dict[str, Outcome], otherwise: Outcome
) -> Iterator[Change]:
    old, new = ({tool.name: tool.digest for tool in tools} for tools in (before, after))
    for name in dict.fromkeys([*old, *new, *outcomes]):
        was, now = old.get(name, ""), new.get(name, "")
        if was != now:
            kind = "tool_changed" if was and now else "tool_added" if now else "tool_removed"
            yield Change(kind, outcomes.get(name, otherwise), name, old=was, new=now)
        elif name in outcomes:
            yield Change("tool_restated", outcomes[name], name, new=now)


def _system_change(before: str, after: str, outcome: Outcome, lines_added: int) -> Change:
    old, new = before.split("\n"), after.split("\n")
    hunks = diff(old, new)
    lines = [
        shorten(sign + side[index], 200)
        for hunk in hunks[:_MAX_DIFF_LINES]
        for sign, side, span in (("- ", old, hunk.old), ("+ ", new, hunk.new))
        for index in span[: _MAX_DIFF_LINES // 2]
    ]
    name = f"line {hunks[0].new.start + 1 - lines_added}" if hunks else ""
    return Change("system_changed", outcome, name, "\n".join(lines[:_MAX_DIFF_LINES]))


def _history_change(request: Request, parent: Parent, delta: Delta) -> Iterator[Change]:
    trace, rebuilt = parent.turn.trace, delta.rebuilt_blocks
    if request.compacted_at >= parent.echo or (rebuilt is None and request.compacted_at >= 0):
        yield Change("compaction", "forwarded")
    elif rebuilt is None:
        # Only the newest messages are outlined, so an edit before them has no exact place.
        is_exact = bool(delta.edited_at) or (bool(trace.outline) and trace.end <= OUTLINED)
        latest = trace.end - OUTLINED if trace.outline else trace.tail[-1].message
        place = f"at message {delta.edited_at}" if is_exact else f"at or before message {latest}"
        yield Change("history_changed", "forwarded", detail=place)
    elif rebuilt:
        yield Change("history_changed", "forwarded", detail=f"from message {trace.tail[rebuilt - 1].message}")


def summary(changes: list[Change]) -> Reason | None:
    """None if nothing changed."""
    reasons = [*dict.fromkeys(_as_a_reason(change) for change in changes if change.kind != "markers")]
    if len(reasons) > _MOST_NAMED:
        reasons[_MOST_NAMED:] = [Why.more_changes(str(len(reasons) - _MOST_NAMED))]
    reasons = reasons or [Why.in_words(change.detail) for change in changes]
    return Why.several(*reasons) if len(reasons) > 1 else next(iter(reasons), None)


def _as_a_reason(change: Change) -> Reason:
    """Each kind of change has a code of the same name. An earlier request that may be another's gives no names."""
    reason = Why[change.kind](change.name)
    if change.kind == "system_changed" and change.name:
        reason = Why.system_changed_at(change.name)
    elif change.kind in _OF_ONE_TOOL and not change.name:
        reason = Why.a_tool_changed()
    elif change.kind == "parameter_changed" and not change.name:
        reason = Why.a_parameter_changed()
    if change.outcome == "waiting":
        return Why.text_waits(reason) if change.kind == "system_changed" else Why.waits(reason)
    return Why.as_sent(reason) if change.outcome == "forwarded" else reason


def standing(state: State) -> Reason:
    """For a request that changes nothing, and whose wire differs from it only as its parent's did."""
    differences = {
        Why.still_carrying: state.insertions,
        Why.still_prepared: state.prepared or state.betas,
        Why.still_split: state.split or state.split_sections,
        Why.still_stripped: state.stripped,
    }
    lasting = [why() for why, holds in differences.items() if holds]
    return Why.still_altered(Why.several(*lasting) if lasting else Why.still_in_first_form())
