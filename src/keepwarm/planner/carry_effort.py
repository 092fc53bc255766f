"""Carrying a change of effort as a per-message directive, since the top-level setting is part of the cache key."""

from keepwarm.api.request import Request
from keepwarm.planner.inputs import Inputs, Rebase
from keepwarm.planner.state import Insertion, State


def directs_effort_itself(request: Request) -> bool:
    return any(request.messages[index].effort for index in request.notable)


def carry_effort(
    inputs: Inputs, state: State, insertions: tuple[Insertion, ...], *, can_speak: bool
) -> tuple[str | None, str | None]:
    """The top-level effort for the wire, and the effort to say at the tail."""
    request = inputs.request
    stated = request.option("output_config", "effort")
    compacted_at = request.compacted_at
    directives = [i.message.effort for i in insertions if i.message.effort and i.at > compacted_at]
    if not directives and stated == state.effort:
        return stated, None
    default = inputs.profile.model.default_effort
    wanted, in_force = stated or default, directives[-1] if directives else state.effort or default
    ours = not (directs_effort_itself(request) or request.fallbacks)
    thinking = request.option("thinking", "type") not in ("disabled", "between_tools")
    if ours and thinking and wanted == in_force:
        return state.effort if directives else stated, None
    # A directive takes effect only after new user input: behind tool results it would come a turn late.
    if ours and thinking and wanted and can_speak and inputs.may_use("effort", state.avoided):
        return state.effort, wanted
    if directives:
        raise Rebase("the effort or thinking changed where a directive cannot say so, and an earlier one is in force")
    return stated, None
