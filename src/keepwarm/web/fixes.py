"""What to do about a miss: an action, where to take it, and its catch."""

from typing import NamedTuple

from keepwarm.analysis.explain.report import Miss
from keepwarm.api.profiles import Model
from keepwarm.store.ledger import Row

_APPLICATION, _SETTINGS = "your application", "keepwarm.toml, or a keyword of `Middleware`"
_HIDDEN_EXCHANGE = "It changes what the model sees, in a form that is recorded to work but is not the API's own."
# keepwarm prevents these by itself, unless it has to rebase.
_PREVENTED = {"tool_added", "tool_removed", "tool_changed", "tool_order", "first_deferred_tool", "system_changed"}
_PREVENTED |= {"no_marker", "lookback", "simultaneous_write", "prefix_not_shared"}


class Fix(NamedTuple):
    action: str
    where: str = ""
    catch: str = ""
    why: str = ""  # keepwarm could not prevent the miss


_HELD_OUT = Fix("None is needed. The conversation is held out for comparison, and keepwarm would have kept its cache.")
_HELD_OUT_ANYWAY = Fix("None is needed. The conversation is held out for comparison, so no setting applies to it.")
_OBSERVED = Fix(
    "Stop observing, and keepwarm prevents this miss.",
    "leave out `--observe`, or set `observe = false`",
    "keepwarm then rewrites requests. Keep a `holdout` to compare with.",
)
_ANY_MODEL = {
    "system_changed": Fix(
        'List the text that changes under `volatile`, or set `instructions = "supersede"`.',
        _SETTINGS,
        "It changes what the model sees: the earlier text can stay visible, marked as replaced.",
    ),
    "tool_added": Fix(
        "Declare the tool from the start with `defer_loading`.", _APPLICATION, "The model has to search for it."
    ),
    "tool_removed": Fix(
        "Leave the tool listed, and refuse its calls.", _APPLICATION, "The model can still see it and try to call it."
    ),
    "tool_changed": Fix(
        "Keep a definition fixed for a conversation, and put values that change in a message.",
        _APPLICATION,
        "Running conversations keep the old definition.",
    ),
    "history_changed": Fix(
        'Only append to the messages. If old ones are trimmed, set `history = "patient"`.',
        _SETTINGS,
        "The model sees trimmed text for longer, and keepwarm stores message text for the cache's lifetime.",
    ),
    "expired": Fix(
        'Run `keepwarm advise`, which says whether `ttl = "1h"` or `keep_alive = true` would have cost less.',
        catch="Both cost money even if nobody comes back, so letting the cache expire is often the cheapest.",
    ),
}
_OLDER_MODELS = _ANY_MODEL | {
    "tool_added": Fix(
        "Set `workarounds = true`, or move to a model that takes tool changes.", _SETTINGS, _HIDDEN_EXCHANGE
    ),
    "system_changed": Fix(
        "Put what changes in a user turn, or list it under `volatile` and set `workarounds = true`.",
        f"{_APPLICATION}; the settings in keepwarm.toml",
        "Either way the text has only a user's authority, since this model takes no system messages.",
    ),
}


def fix_for(miss: Miss, row: Row | None, model: Model) -> Fix:
    """`row` is the request in the ledger, if it came from one."""
    if row is None:
        return Fix(miss.fix)
    was_rebased = row.action == "rebased"
    if miss.cause in _PREVENTED and row.arm != "keepwarm" and not (was_rebased or miss.behind_tokens):
        return _HELD_OUT if row.arm == "holdout" else _OBSERVED
    fix = (_ANY_MODEL if model.system_messages else _OLDER_MODELS).get(miss.cause)
    if row.arm == "holdout" and (miss.cause == "expired" or (fix and fix.where != _APPLICATION)):
        return _HELD_OUT_ANYWAY
    if fix is None or not (was_rebased or miss.cause not in _PREVENTED):
        return Fix(miss.fix)
    return fix._replace(why=reason_of(row) if was_rebased else "")


def reason_of(row: Row) -> str:
    """Without the note on the markers that ends it, which the request's own page gives by itself."""
    reason = row.reason
    for change in row.change_list:
        if change.kind == "markers":
            reason = reason.replace(f"; {change.detail}", "")
    return reason
