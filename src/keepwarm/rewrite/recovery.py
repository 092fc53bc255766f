"""What to do about a 400: it may be the client's, or the fault of something that keepwarm added."""

from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from msgspec import structs

from keepwarm.api.errors import Complaint
from keepwarm.rewrite.inputs import Inputs, Plan
from keepwarm.rewrite.reasons import Why
from keepwarm.rewrite.state import Change, Route, State
from keepwarm.text import counted

# If the retry works, a route that the error `named` is turned off, and a `suspect` one if that keeps happening.
Blame = Literal["none", "suspect", "named"]
STRIPPED = Change(
    "thinking_stripped",
    "applied",
    detail="earlier thinking was stripped, since it is valid only with a prompt that keepwarm no longer sends",
)
_STRIPPED_OWN = Change("thinking_stripped", "applied", detail="thinking that the client's edit made stale was stripped")
_STATE_LOST = Change("state_lost", "rebased", detail="the API refused the thinking in the first attempt")


class Remedy(NamedTuple):
    """How to try again."""

    inputs: Inputs
    note: Change
    without: frozenset[Route] = frozenset()
    blame: Blame = "none"
    may_cost_thinking: bool = False  # What it undoes can cause this very error, so nothing else would help.


def remedies(inputs: Inputs, plan: Plan, complaint: Complaint) -> Iterator[Remedy]:
    """In the order in which to try them. There are none if the error is the client's to see."""
    if complaint.stale_thinking:
        yield from _for_stale_thinking(inputs, plan)
        return
    rebase = _rebase_for(inputs, plan, complaint)
    own_markers = _with_its_own_markers(inputs, plan, complaint)
    # An upstream may refuse markers in any words, and giving them up costs no thinking. So they go first,
    # unless the error points at something else that can be undone for free.
    is_altered = plan.turn.trace.altered
    points_elsewhere = rebase and rebase.may_cost_thinking and (is_altered or rebase.blame != "none")
    is_free_to_rebase = not (is_altered and has_thinking_to_lose(inputs, plan))
    rebase_is_first = points_elsewhere and is_free_to_rebase and "markers" not in complaint.features
    yield from filter(None, [rebase, own_markers] if rebase_is_first else [own_markers, rebase])


def for_lost_state(inputs: Inputs) -> Remedy | None:
    """A history that this store has not seen all of may have been begun by keepwarm, on another store."""
    history_is_unknown = inputs.parent is None or inputs.parent.bypassed
    if not history_is_unknown or inputs.state_was_lost or inputs.request.thread:
        return None
    return Remedy(structs.replace(inputs, state_was_lost=True), _STATE_LOST)


def dropped_by_the_api(reasons: Mapping[str, str]) -> Change:
    """For the ledger. `reasons` has one entry for each block."""
    blocks = counted(len(reasons), "thinking block")
    why = ", ".join(sorted(set(reasons.values()))[:4])
    return Change(STRIPPED.kind, "forwarded", detail=f"the API dropped {blocks} ({why})")


def has_thinking_to_lose(inputs: Inputs, plan: Plan) -> bool:
    return inputs.profile.model.binds_thinking and inputs.request.replays_thinking(plan.turn.state.stripped)


def signs_alike(one: Plan, other: Plan) -> bool:
    """Whether thinking that is valid under one plan of a request is valid under the other."""
    return _signed(one.turn.state) == _signed(other.turn.state)


def on_trial(inputs: Inputs, plan: Plan) -> frozenset[Route]:
    """The routes that the upstream has not yet taken in this conversation. Markers are new on every request."""
    return plan.carried | (plan.added & {"markers"}) if inputs.parent else plan.added


def _signed(state: State) -> object:
    """The state less all that is known not to be signed."""
    tools = {tool.digest for tool in state.in_prompt.tools}
    rest = structs.asdict(state)
    for name in ("tools", "deferred", "effort", "prepared", "betas", "tool_betas", "avoided", "touched", "parameters"):
        del rest[name]
    return tools, rest | {"system": state.system.form}


def _with_its_own_markers(inputs: Inputs, plan: Plan, complaint: Complaint) -> Remedy | None:
    if "markers" not in plan.added or "markers" in inputs.rejected or complaint.has_another_cause:
        return None
    is_named = "markers" in complaint.features
    is_about_a_clients_message = complaint.message is not None and complaint.message not in plan.inserted_at
    if is_about_a_clients_message and not (is_named or complaint.says_unsupported):
        return None
    note = Change("route_rejected", "applied", "markers", "the upstream rejected the request with keepwarm's markers")
    again = structs.replace(inputs, rejected=inputs.rejected | {"markers"})
    blame: Blame = "named" if is_named and complaint.says_unsupported else "suspect"
    return Remedy(again, note, frozenset({"markers"}), blame)


def _rebase_for(inputs: Inputs, plan: Plan, complaint: Complaint) -> Remedy | None:
    request, added = inputs.request, plan.added - {"markers"}
    if inputs.force_rebase or not added or request.repeat_token or complaint.about_a_parameter:
        return None
    if complaint.from_elsewhere:
        removed = _removed_servers(inputs, plan.turn.state)
        is_about_one = any(server in complaint.words for server in removed)
        return _rebase(inputs, added, "none", may_cost_thinking=is_about_one) if removed else None
    if complaint.about_the_whole:
        return _rebase(inputs, added, "none", may_cost_thinking=True)
    named = frozenset(route for route in added if route in complaint.features)
    if "beta" in complaint.words.lower() and plan.betas != request.betas:
        if any(beta in complaint.words for beta in request.betas):
            return None
        named = named or added & {"tools", "effort", "turn-scoped"}
    if named:
        return _rebase(inputs, named, "named" if complaint.says_unsupported else "suspect", may_cost_thinking=True)
    if complaint.message is not None:
        is_about_ours = complaint.message in plan.inserted_at
        return _rebase(inputs, plan.carried or added, "suspect", may_cost_thinking=True) if is_about_ours else None
    # An error that names nothing is suspect only on a request that says something new.
    new = on_trial(inputs, plan) - {"markers"}
    return _rebase(inputs, new, "suspect", may_cost_thinking=False) if new else None


def _removed_servers(inputs: Inputs, state: State) -> set[str]:
    """MCP servers that the client has dropped, for which the wire has a stand-in."""
    return {tool.server for tool in state.definitions if tool.server} - inputs.request.mcp_servers


def _rebase(inputs: Inputs, without: frozenset[Route], blame: Blame, *, may_cost_thinking: bool) -> Remedy:
    routes = " and ".join(sorted(without))
    why = Why.route_rejected(routes)
    again = structs.replace(inputs, force_rebase=why, rejected=inputs.rejected | without)
    return Remedy(again, Change("route_rejected", "rebased", routes, str(why)), without, blame, may_cost_thinking)


def _for_stale_thinking(inputs: Inputs, plan: Plan) -> Iterator[Remedy]:
    request = inputs.request
    if inputs.strip_thinking or request.thread:
        return
    if inputs.parent and inputs.parent.bypassed and plan.action != "rebased":
        yield Remedy(structs.replace(inputs, force_rebase=Why.bypassed()), _STATE_LOST)
    if as_begun := for_lost_state(inputs):
        yield as_begun
        inputs = as_begun.inputs
    start = 0 if inputs.state_was_lost else plan.turn.trace.rewritten_from
    signed_over_a_rewrite = start is not None and request.replays_thinking(plan.turn.state.stripped, start)
    # Another person's history or not, it was keepwarm that chose to rebase it.
    signed_over_a_rewrite |= plan.reason.is_because(Why.handed_on)
    if not request.wants_thinking_errors and (signed_over_a_rewrite or inputs.options.stale_thinking == "strip"):
        yield Remedy(structs.replace(inputs, strip_thinking=True), STRIPPED if signed_over_a_rewrite else _STRIPPED_OWN)
