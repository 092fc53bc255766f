"""What to do about a 400: it may be the client's, or the fault of something that keepwarm added."""

from typing import Literal, NamedTuple

from msgspec import structs

from keepwarm.api.errors import Complaint
from keepwarm.rewrite.inheritance import HANDED_ON
from keepwarm.rewrite.inputs import Inputs, Plan
from keepwarm.rewrite.state import Change, Route

# If the retry works, a route that the error `named` is turned off, and a `suspect` one if that keeps happening.
Blame = Literal["none", "suspect", "named"]
STRIPPED = Change("thinking_stripped", "applied", detail="thinking signed over an earlier rewrite was stripped")
_STRIPPED_OWN = Change("thinking_stripped", "applied", detail="thinking that the client's edit made stale was stripped")
_STATE_LOST = Change("state_lost", "rebased", detail="its thinking was refused as sent")


class Remedy(NamedTuple):
    """How to try again."""

    inputs: Inputs
    note: Change
    without: frozenset[Route] = frozenset()
    blame: Blame = "none"


def remedy(inputs: Inputs, plan: Plan, complaint: Complaint) -> Remedy | None:
    """None if the error is the client's to see."""
    request = inputs.request
    if complaint.stale_thinking:
        return _for_stale_thinking(inputs, plan)
    if inputs.force_rebase or not plan.added or request.repeat_token or complaint.about_a_parameter:
        return None
    if complaint.about_the_whole:
        return _rebase(inputs, plan.added, "none")
    named = frozenset(route for route in plan.added if route in complaint.features)
    if "beta" in complaint.words.lower() and plan.betas != request.betas:
        if any(beta in complaint.words for beta in request.betas):
            return None
        named = named or plan.added & {"tools", "effort", "turn-scoped"}
    if named:
        return _rebase(inputs, named, "named" if complaint.says_unsupported else "suspect")
    if complaint.message is not None:
        return _rebase(inputs, plan.carried or plan.added, "suspect") if complaint.message in plan.inserted_at else None
    # An error that names nothing is suspect only on a request that says something new.
    new = plan.carried if inputs.parent else plan.added
    return _rebase(inputs, new, "suspect") if new else None


def _rebase(inputs: Inputs, without: frozenset[Route], blame: Blame) -> Remedy:
    routes = " and ".join(sorted(without))
    why = f"the upstream rejected what keepwarm added ({routes})"
    again = structs.replace(inputs, force_rebase=why, rejected=inputs.rejected | without)
    return Remedy(again, Change("route_rejected", "rebased", routes, why), without, blame)


def _for_stale_thinking(inputs: Inputs, plan: Plan) -> Remedy | None:
    request, parent = inputs.request, inputs.parent
    if inputs.strip_thinking or request.thread:
        return None
    history_is_unknown = parent is None or parent.bypassed
    if history_is_unknown and not inputs.state_was_lost:
        return Remedy(structs.replace(inputs, state_was_lost=True), _STATE_LOST)
    start = plan.turn.trace.rewritten_from
    signed_over_a_rewrite = start is not None and request.replays_thinking(plan.turn.state.stripped, start)
    # Another person's history or not, it was keepwarm that chose to rebase it.
    signed_over_a_rewrite |= plan.reason.startswith(HANDED_ON)
    if request.wants_thinking_errors or not (signed_over_a_rewrite or inputs.options.stale_thinking == "strip"):
        return None
    return Remedy(structs.replace(inputs, strip_thinking=True), STRIPPED if signed_over_a_rewrite else _STRIPPED_OWN)
