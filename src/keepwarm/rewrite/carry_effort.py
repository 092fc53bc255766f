"""Carrying a change of effort as a per-message directive, since the top-level setting is part of the cache key."""

from keepwarm.api.request import Request
from keepwarm.rewrite.inputs import Inputs, Rebase
from keepwarm.rewrite.state import Insertion, State


def directs_effort_itself(request: Request) -> bool:
    return any(request.messages[index].effort for index in request.notable)


def carry_effort(
    inputs: Inputs, state: State, insertions: tuple[Insertion, ...], *, can_speak: bool
) -> tuple[str | None, str | None]:
    """The top-level effort for the wire, and the effort to say at the tail."""
    request = inputs.request
    stated = request.effort
    compacted_at = request.compacted_at
    directives = [i.message.effort for i in insertions if i.message.effort and i.at > compacted_at]
    if not directives and stated == state.effort:
        return stated, None
    default = inputs.profile.model.default_effort
    wanted, in_force = stated or default, directives[-1] if directives else state.effort or default
    ours = not (directs_effort_itself(request) or request.fallbacks)
    # A change of effort with thinking off is a 400.
    can_direct = ours and request.thinks
    if can_direct and wanted == in_force:
        return state.effort if directives else stated, None
    # A directive takes effect only after new user input: behind tool results it would come a turn late.
    if can_direct and wanted and can_speak and inputs.may_use("effort", state.avoided):
        return state.effort, wanted
    if directives:
        raise Rebase("the effort or thinking changed where a directive cannot say so, and an earlier one is in force")
    return stated, None
