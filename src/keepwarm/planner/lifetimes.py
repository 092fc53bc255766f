"""How long each marker of a request asks its entry to live."""

from typing import NamedTuple

from msgspec import structs

from keepwarm.api.lifetimes import is_own
from keepwarm.api.limits import LIFETIME_SECONDS
from keepwarm.api.markers import CONTROLS, Marker
from keepwarm.planner.inputs import Inputs


class Readable(NamedTuple):
    """The warm entry that a request can read."""

    lifetime: int  # in seconds; 0 if there is none
    tokens: int
    prompt_tokens: int  # of the whole request


def usual(inputs: Inputs) -> int:
    """The lifetime, in seconds, that a marker of keepwarm's own is likely to get."""
    return LIFETIME_SECONDS["1h" if inputs.options.ttl == "1h" else "5m"]


def choose(inputs: Inputs, markers: list[Marker], readable: Readable) -> list[Marker]:
    """The same markers, which must be in prompt order, with their lifetimes. One-hour ones all come first."""
    last_long = max((index for index, marker in enumerate(markers) if marker.is_long), default=-1)
    may_be_long = inputs.options.ttl == "1h"
    chosen = []
    for index, marker in enumerate(markers):
        if is_own(inputs.request, marker) and (may_be_long or index < last_long):
            marker = structs.replace(marker, control=CONTROLS["1h"])
        may_be_long = may_be_long and marker.is_long
        chosen.append(marker)
    return chosen


def after_placing(inputs: Inputs, markers: list[Marker], *, extends: bool) -> list[Marker]:
    """`choose`, for markers in any order, with the parent's entry as the one that can be read."""
    parent, size = inputs.parent, inputs.profile.tokens(len(inputs.request.body))
    readable = Readable(0, 0, size)
    if parent and parent.warm and parent.usage and extends:
        readable = Readable(parent.turn.trace.lifetime, parent.usage.cached, size)
    chosen = choose(inputs, sorted(markers), readable)
    return markers if chosen == sorted(markers) else chosen
