"""The one change that is made to a request in the holdout: `stale_thinking = "strip"`.

The API refuses thinking from before a change of tools. Without this, a pilot's holdout would end at its first change.
"""

from msgspec import structs

from keepwarm.api.errors import Complaint
from keepwarm.api.markers import sent_markers
from keepwarm.api.writing import Rewrite, write
from keepwarm.engine.plan import plan
from keepwarm.rewrite.recovery import STRIPPED
from keepwarm.stage.services import Services
from keepwarm.stage.values import Intent, Wire

_STRIPPED = structs.replace(STRIPPED, detail="the API refused the holdout's earlier thinking, so it was left out")


def may_strip(intent: Intent) -> bool:
    request, is_wanted = intent.inputs.request, intent.inputs.options.stale_thinking == "strip"
    return intent.arm == "holdout" and is_wanted and not (request.wants_thinking_errors or request.thread)


def without_stale_thinking(services: Services, intent: Intent, complaint: Complaint) -> Intent | None:
    """The retry of a held-out request. None if the error is the client's to see."""
    if not complaint.stale_thinking or intent.inputs.strip_thinking:
        return None
    inputs = structs.replace(intent.inputs, strip_thinking=True)
    return plan(services, structs.replace(intent, inputs=inputs, notes=(*intent.notes, _STRIPPED)))


def wire_as_sent(intent: Intent) -> Wire:
    """The client's own request, less the thinking that the API has refused in this conversation."""
    request = intent.as_sent
    stripped = intent.plan.turn.state.stripped if intent.plan else None
    if not (stripped and may_strip(intent)):
        return Wire(request.body, request.betas)
    only_stripped = Rewrite(
        tools=request.tools.entries,
        system=request.system,
        split=None,
        markers=sent_markers(request),
        insertions=[],
        stripped=stripped,
        effort=request.effort,
        absent_servers=[],
        split_sections=frozenset(),
        betas=request.betas,
    )
    return Wire(write(request, only_stripped), request.betas)
