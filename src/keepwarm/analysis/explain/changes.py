"""What changed between two rows of the ledger. The planner noted most of it, from its `Delta`."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import structs

from keepwarm.analysis.explain.differences import first_line, tool_finding
from keepwarm.analysis.explain.misses import (
    CAUSES,
    CLEARED_BY_THE_SERVER,
    FIXES,
    THINKING_DROPPED,
    TOOL_CAUSES,
    Finding,
    summarised,
)
from keepwarm.analysis.explain.report import Miss
from keepwarm.analysis.explain.rows import differing_messages, outlines_of
from keepwarm.api.messages import outline_has_image
from keepwarm.api.profiles import Model
from keepwarm.features.patient.patience import CHOSEN
from keepwarm.rewrite.changes import LAST_MARKER_DROPPED
from keepwarm.rewrite.state import Change, Trace, Turn
from keepwarm.store.ledger import CLEARED, Row


class Stored(NamedTuple):
    row: Row
    turn: Turn | None
    trace: Trace


def findings_between(before: Stored, after: Stored, model: Model, inferred: list[Finding]) -> list[Finding]:
    """`inferred` is what the caller has found beside the row."""
    findings = [*_recorded(before, after), *inferred] or [*_unrecorded(before.trace, after.trace)]
    return [*findings, *_made_by_the_server(after.row, model, after.turn, before.trace)]


def _recorded(before: Stored, after: Stored) -> Iterator[Finding]:
    parent, row = before.row, after.row
    live = row.arm == "keepwarm"
    if cut := chosen_cut(parent, row):
        yield Finding("rebased", cut.detail, fix="keepwarm made all the trims that it had held back.")
    for change in row.change_list:
        finding = _describe(change, before.turn, after.turn)
        if change.kind == "respelled" and not live:
            fix = "Send a tool's input back with its keys in the same order. keepwarm does this for you."
            finding = Finding("history_changed", "a message came back with its keys in another order", fix=fix)
        if finding is None:
            continue
        if finding.cause == "history_changed" and _was_summarised(before.trace, after.trace):
            finding = summarised(before.trace.end, after.trace.end)
        if live and change.outcome in ("carried", "waiting"):
            detail = f"{finding.detail}; keepwarm carried it, yet the cache missed"
            fix = "Run `keepwarm doctor` to see which changes this upstream can take."
            finding = structs.replace(finding, detail=detail, fix=fix, weak=True, inferred=True)
        elif change.outcome == "forwarded" and change.kind.startswith("tool_"):
            # The client appended this change itself, so it should have kept the cache.
            finding = structs.replace(finding, weak=True, inferred=True)
        yield finding
    if live and row.action == "rebased":
        # A rebase that the client's change forced is blamed on that change.
        was_chosen = after.trace.is_by_price
        was_forced = any(change.outcome == "rebased" for change in row.change_list) and not was_chosen
        was_forced |= parent.model != row.model
        yield Finding("rebased", f"keepwarm rebased: {_why_rebased(row)}", weak=was_forced)


def _was_summarised(before: Trace, after: Trace) -> bool:
    """The history begins with a new message, and is half as long or less."""
    opening = outlines_of(after).get(0)
    return bool(opening) and opening not in outlines_of(before).values() and 2 * after.end <= before.end


def note_the_rebase(miss: Miss, row: Row) -> None:
    """The usual fix for a change of tools or prompt says that keepwarm carries it, which is untrue after a rebase."""
    if row.action != "rebased":
        return
    miss.reason = row.reason_code
    if miss.cause in (*TOOL_CAUSES, "system_changed") and not miss.topic:
        could_not = "could not keep the cache" if row.arm == "keepwarm" else "would not have kept the cache either"
        miss.fix = f"{FIXES[miss.cause]} keepwarm {could_not}, because {_why_rebased(row)}."


def _why_rebased(row: Row) -> str:
    """The stored reason also says what was done to the markers, which caused no miss."""
    reason = row.reason
    for change in row.change_list:
        reason = reason.replace(f"; {change.detail}", "") if change.kind == "markers" else reason
    return reason


def chosen_cut(parent: Row, row: Row) -> Change | None:
    """The note on a request at which patient history let through the cuts that it had held back."""
    cut = next((each for each in row.change_list if (each.kind, each.name) == ("history_cut", CHOSEN)), None)
    return cut if cut and any(each.kind == "history_held" for each in parent.change_list) else None


def dropped_marker(row: Row) -> str:
    return next((c.detail for c in row.change_list if (c.kind, c.name) == ("markers", LAST_MARKER_DROPPED)), "")


def _unrecorded(before: Trace, after: Trace) -> Iterator[Finding]:
    """What the cache minds, though it is no change in what the request says."""
    had_images, has_images = (any(map(outline_has_image, outlines_of(each).values())) for each in (before, after))
    if before.outline and had_images != has_images:
        fix = "The API loses the cached messages when the first image comes or the last one goes. It happens once."
        yield Finding("parameter_changed", "images came or went", inferred=True, fix=fix, weak=True)
    elif others := differing_messages(before, after):
        detail = f"message {others[0]} came back in another form, such as without its thinking"
        yield Finding("history_changed", detail, inferred=True, weak=True)


def _made_by_the_server(row: Row, model: Model, turn: Turn | None, before: Trace) -> Iterator[Finding]:
    """Edits of the history that no request shows."""
    if row.miss_reason == CLEARED:
        yield CLEARED_BY_THE_SERVER
    thinks = turn is not None and turn.state.parameters.get("thinking", "disabled") != "disabled"
    if thinks and row.new_input and not model.keeps_earlier_thinking:
        yield structs.replace(THINKING_DROPPED, inferred=True, weak=True)
    if before.ends_in_a_prefill or any(spot.message >= before.end for spot in before.entries):
        detail = "the last marker was on a prefill, which came back as part of the reply"
        fix = "Also mark the block before the prefill, as keepwarm does."
        yield Finding("history_changed", detail, inferred=True, fix=fix, weak=True)


def _describe(change: Change, before: Turn | None, after: Turn | None) -> Finding | None:
    name, detail = change.name, change.detail
    if change.kind == "thinking_stripped" and change.outcome == "forwarded":
        fix = "Keep the prompt and the history as they were when the model thought, and stay on one model and account."
        return Finding("history_changed", detail, fix=fix, weak=True)
    if change.kind == "thinking_stripped":
        return Finding("rebased", detail, fix="It happens only once, after a rebase.", weak=True)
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
