"""The front of a head, which conversations are likeliest to share: the tools, and the system up to its first marker."""

from collections.abc import Sequence
from typing import NamedTuple

from keepwarm.api.codec import fingerprint
from keepwarm.api.layout import Layout
from keepwarm.api.limits import LONG, SHORT
from keepwarm.api.markers import SYSTEM, TOOLS, Marker
from keepwarm.api.request import Request
from keepwarm.rewrite.inputs import Inputs
from keepwarm.rewrite.state import Turn

_ROOM_FOR_ERROR = 1.25  # of an estimate of tokens


class Head(NamedTuple):
    digest: int
    tokens: int  # estimated
    lifetime: int  # that its marker asks for; 0 if it has none, or may be too short to be cached


def count_in_head(markers: Sequence[Marker]) -> int:
    """How many of these markers, which are in prompt order, lie on it."""
    return sum(marker.section == TOOLS for marker in markers) + any(marker.section == SYSTEM for marker in markers)


def whole_size(request: Request) -> int:
    """Of the tools and the system prompt, in bytes."""
    return request.tools.size + request.system.size


def head_of(inputs: Inputs, turn: Turn, layout: Layout | None = None) -> Head:
    """As it goes on the wire. Without a marker it is the whole head. Only its `layout` shows whether it is cached."""
    request, state = inputs.request, turn.state
    markers = sorted(turn.trace.markers) or [
        Marker(section, index, 0, "explicit", control)
        for section, marked in ((TOOLS, request.tools.markers), (SYSTEM, request.system_markers))
        for index, control in marked
    ]
    count = count_in_head(markers)
    last, blocks = markers[count - 1] if count else None, state.split.blocks if state.split else state.system.blocks
    if last:
        blocks = blocks[: last.entry + 1] if last.section == SYSTEM else ()
    tokens = inputs.profile.tokens(request.tools.size + sum(map(len, blocks)))
    is_cached = last and layout and layout.is_cacheable(layout.place_of(last), _ROOM_FOR_ERROR)
    lifetime = (LONG if last.is_long else SHORT) if last and is_cached else 0
    parts = [b"%d" % inputs.app, inputs.profile.model_id.encode(), "".join([t.digest for t in state.tools]).encode()]
    return Head(fingerprint(b" ".join([*parts, *blocks])), tokens, lifetime)
