"""Carrying a change of effort as a per-message directive, since the top-level setting is part of the cache key."""

from typing import NamedTuple

from keepwarm.api.request import Request
from keepwarm.rewrite.compaction import may_be_summarised
from keepwarm.rewrite.inputs import Inputs, Rebase
from keepwarm.rewrite.reasons import Why
from keepwarm.rewrite.state import Insertion, State


def directs_effort_itself(request: Request) -> bool:
    return any(request.messages[index].effort for index in request.notable)


class Effort(NamedTuple):
    top_level: str | None  # for the wire
    directive: str | None = None  # to say at the tail
    waits: bool = False  # An earlier directive stays in force for now.


def carry_effort(inputs: Inputs, state: State, insertions: tuple[Insertion, ...], *, can_speak: bool) -> Effort:
    request, model = inputs.request, inputs.profile.model
    stated = request.effort
    compacted_at = request.compacted_at
    directives = [i.message.effort for i in insertions if i.message.effort and i.at > compacted_at]
    if not directives and stated == state.effort:
        return Effort(stated)
    wanted = stated or model.default_effort
    in_force = directives[-1] if directives else state.effort or model.default_effort
    # A summary ends the directives, and leaves the top-level effort to govern the rest of the reply.
    top_level = stated if may_be_summarised(inputs) else state.effort
    # A change of effort with thinking off is a 400.
    can_direct = request.thinks and not (directs_effort_itself(request) or request.fallbacks)
    if can_direct and wanted == in_force:
        return Effort(top_level if directives else stated)
    # No later directive can take a first one back if the model's default is unknown, nor in time within a tool loop.
    may_have_to_wait = bool(request.tools.entries) and not inputs.may_sign
    can_be_taken_back = bool(directives) or (bool(model.default_effort) and not may_have_to_wait)
    # A directive takes effect only after new user input: behind tool results it would come a turn late.
    if can_direct and wanted and can_speak and can_be_taken_back and inputs.may_use("effort", state.avoided):
        return Effort(top_level, wanted)
    if not directives:
        return Effort(stated)
    # The only other way to end a directive is to take it out, and that would void the thinking after it.
    if can_direct and not can_speak and model.binds_thinking and request.replays_thinking(state.stripped):
        return Effort(top_level, waits=True)
    raise Rebase(Why.effort_unsayable())
