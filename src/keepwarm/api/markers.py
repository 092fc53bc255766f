"""Cache markers, the API's `cache_control`: where a request has them, and how long they last."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from keepwarm.api.codec import decode, encode
from keepwarm.api.limits import LONG, SHORT
from keepwarm.api.request import Request

TOOLS, SYSTEM, MESSAGES = 0, 1, 2

Place = tuple[int, int]  # a message of the client's, and a block in it


class Marker(Struct, frozen=True, array_like=True, order=True, gc=False):
    """Sorts by its block. In `messages`, `entry` counts the client's messages only."""

    section: int  # TOOLS, SYSTEM or MESSAGES
    entry: int
    block: int
    origin: Literal["deep", "explicit", "own", "top"]  # `top` is the top-level field; `deep` is inside a block
    control: bytes
    split: int | None = None  # If it stands inside the block, the number of the split that it is at.

    @property
    def is_long(self) -> bool:
        return b'"1h"' in self.control

    @property
    def scope(self) -> str | None:
        return str(decode(self.control).get("scope")) if b'"scope"' in self.control else None


def control_for(seconds: int) -> bytes:
    """The `cache_control` that asks for this lifetime."""
    return b'{"type":"ephemeral","ttl":"1h"}' if seconds > SHORT else b'{"type":"ephemeral"}'


def lifetime(markers: list[Marker]) -> int:
    """Of the last marker, in seconds."""
    if not markers:
        return 0
    return LONG if all(marker.is_long for marker in markers) else SHORT


def places_backwards(request: Request, count: int) -> Iterator[Place]:
    for index in range(count - 1, -1, -1):
        for block in range(len(request.messages[index].blocks) - 1, -1, -1):
            yield index, block


def first_markable(request: Request, places: Iterator[Place]) -> Place | None:
    return next(((index, block) for index, block in places if request.messages[index].blocks[block].markable), None)


def message_markers(request: Request) -> list[Marker]:
    """The client's markers in `messages`. The API puts a top-level one on the last block that can take it."""
    markers = [
        Marker(MESSAGES, index, block, "deep" if deep else "explicit", control)
        for index in request.notable
        for block, control, deep in request.messages[index].markers
    ]
    if control := request.fields.get("cache_control"):
        last = first_markable(request, places_backwards(request, len(request.messages))) or (0, 0)
        markers.append(Marker(MESSAGES, *last, "top", encode(control)))
    return markers


def is_misplaced(request: Request, marker: Marker) -> bool:
    """The block can take a marker, but not where the client put it."""
    return marker.origin == "deep" and marker.block in request.messages[marker.entry].misplaced


def sent_markers(request: Request) -> list[Marker]:
    """All of the client's markers, on its own request."""
    on_tools = [Marker(TOOLS, index, 0, "explicit", control) for index, control in request.tools.markers]
    on_system = [Marker(SYSTEM, index, 0, "explicit", control) for index, control in request.system_markers]
    return [*on_tools, *on_system, *message_markers(request)]
