"""Which forms of a request are faithful: the one that is sent by default, and whether others may take its place."""

from keepwarm.api.markers import MESSAGES, SYSTEM
from keepwarm.api.request import Request
from keepwarm.api.system import BOUNDARY
from keepwarm.rewrite.forms import Form, adopt, begin, extend, repeat
from keepwarm.rewrite.inputs import Inputs, Rebase
from keepwarm.rewrite.offering import Offering
from keepwarm.rewrite.reasons import Why
from keepwarm.rewrite.signing import has_the_same_signed_head
from keepwarm.rewrite.state import ALL_TEXT, NO_TEXT, Parent, State


def default_form(inputs: Inputs, wanted: Offering) -> Form:
    """The parent's wire extended, wherever that can say what the client wants."""
    request, parent = inputs.request, inputs.parent
    if request.thread:
        return adopt(inputs, "passed", Why.thread())
    if inputs.purpose == "count" and not inputs.profile.platform.counts_deferred_tools and request.tools.loaded:
        return adopt(inputs, "passed", Why.uncountable())
    if inputs.state_was_lost:
        return begin(inputs, wanted, "rebased", Why.state_lost())
    if parent is None:
        return _first_form(inputs, wanted)
    if parent.turn.trace.head_unknown or (parent.bypassed and not _thinking_needs_its_head(inputs, parent)):
        return begin(inputs, wanted, "rebased", Why.bypassed())
    if inputs.force_rebase:
        return begin(inputs, wanted, "rebased", inputs.force_rebase)
    try:
        form = repeat(inputs, parent) or extend(inputs, parent, wanted)
        if inputs.purpose == "count" and form.absent_servers:
            raise Rebase(Why.server_uncountable())
    except Rebase as rebase:
        return begin(inputs, wanted, "rebased", rebase.reason, rebase.quote)
    if _would_sign_on_a_guess(inputs, parent, form):
        return begin(inputs, wanted, "rebased", Why.unproven())
    if _would_be_the_first_to_sign(inputs, parent, form):
        return begin(inputs, wanted, "rebased", Why.unsigned_change())
    return begin(inputs, wanted, form.action, None) if _is_free_to_prepare(inputs, parent, form) else form


def _thinking_needs_its_head(inputs: Inputs, parent: Parent) -> bool:
    """After a gap, the client has another head than its parent had, and replays thinking.

    The API would have refused that thinking if the head had changed within the gap, so it most likely changes now.
    """
    request, before = inputs.request, parent.turn
    has_changed = not before.trace.has_the_head_of(request)
    went_as_the_gap_did = not (before.trace.altered or before.state.split)
    return has_changed and went_as_the_gap_did and inputs.replays_bound_thinking(before.state.stripped)


def _first_form(inputs: Inputs, wanted: Offering) -> Form:
    if inputs.purpose == "batch":
        return adopt(inputs, "new", Why.batch_item())
    if inputs.request.repeat_token:
        return adopt(inputs, "new", Why.repeats_unseen())
    if inputs.force_rebase:
        return begin(inputs, wanted, "rebased", inputs.force_rebase)
    return begin(inputs, wanted, "new", Why.first_request())


def _would_sign_on_a_guess(inputs: Inputs, parent: Parent, form: Form) -> bool:
    """If the guess is wrong, what looks like a change is the unchanged head of another conversation."""
    is_tied_anyway = inputs.may_sign or inputs.preface.sent_forms or form.state.split
    if not parent.is_a_guess or is_tied_anyway:
        return False
    return bool(form.state.insertions) or not has_the_same_signed_head(inputs.request, form.state)


def _would_be_the_first_to_sign(inputs: Inputs, parent: Parent, form: Form) -> bool:
    """Whether carrying would tie a conversation to keepwarm, though it could still go direct with its thinking."""
    if not form.carried or inputs.may_sign or parent.turn.trace.altered:
        return False
    a_new_head_is_rewritten = inputs.governed or inputs.request.events or BOUNDARY in inputs.request.system.text
    return not a_new_head_is_rewritten and has_the_same_signed_head(inputs.request, parent.turn.state)


def _is_free_to_prepare(inputs: Inputs, parent: Parent, form: Form) -> bool:
    """A conversation that moves to a model which takes tool changes has nothing cached there yet."""
    request, state = inputs.request, form.state
    if not (parent.turn.trace.could_not_change_tools and inputs.profile.can.tool_changes_by_reference):
        return False
    would_be_divided = state.split is None and BOUNDARY in request.system.text
    has_something_to_keep = state.prepared or state.insertions or form.keeps_thinking or form.repeats
    return has_the_clients_head(request, state) and not (would_be_divided or has_something_to_keep)


def has_the_clients_head(request: Request, state: State) -> bool:
    return (state.in_prompt.tools, state.system.form) == (request.tools.loaded, request.system.form)


def may_rebase(inputs: Inputs, form: Form) -> bool:
    """Valid thinking outranks price, and a request that the API compares with an earlier one has no choice."""
    return inputs.purpose == "messages" and not (form.keeps_thinking or form.repeats)


def _has_changed_what_is_signed(inputs: Inputs) -> bool:
    """Whether this client has itself changed its head, now or earlier, and so is no agent that changes nothing."""
    parent, request = inputs.parent, inputs.request
    if parent is None or parent.kinship != "conversation" or parent.is_a_guess:
        return False
    # Its text may have been split only because the earlier model checked no thinking.
    has_moved = parent.turn.state.parameters.get("model") != request.model
    if parent.turn.trace.altered and (parent.turn.state.insertions or not has_moved):
        return True
    has_changed = parent.turn.trace.system_form != request.system.form
    return has_changed and not has_the_same_signed_head(request, parent.turn.state)


def _thinking_needs_its_blocks(inputs: Inputs, form: Form) -> bool:
    """Even if this model checks no thinking, a router may send the next request to one that does."""
    request, parent, stripped = inputs.request, inputs.parent, form.state.stripped
    if inputs.replays_bound_thinking(stripped):
        return True
    return request.replays_thinking(stripped) and (parent is None or parent.turn.trace.has_the_head_of(request))


def ways_to_split(inputs: Inputs, form: Form) -> list[frozenset[int]]:
    """The sets of sections whose long texts may be split. The first is the form's own."""
    own = form.state.split_sections
    is_fixed = form.repeats or form.action == "passed" or inputs.purpose != "messages" or inputs.state_was_lost
    if is_fixed or _thinking_needs_its_blocks(inputs, form):
        return [own]
    platform = inputs.profile.platform
    takes_splits = platform.joins_text_blocks and not platform.takes_only_markers
    may_sign = inputs.may_sign or _has_changed_what_is_signed(inputs)
    if not (takes_splits and may_sign and inputs.may_place_markers):
        return [NO_TEXT]
    if inputs.thinking_is_at_stake:
        # With its state lost, a request is tried again just once, so there is only one way in which it can be split.
        is_altered_already = form.state.split or inputs.preface.sent_forms
        ways = [NO_TEXT] if is_altered_already else [NO_TEXT, ALL_TEXT]
    else:
        ways = [NO_TEXT, frozenset({SYSTEM}), frozenset({MESSAGES}), ALL_TEXT]
    return sorted(ways, key=lambda way: way != own)
