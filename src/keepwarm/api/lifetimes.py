"""A marker's `ttl`: whether the client left it open, and how to set it."""

from functools import lru_cache

from msgspec import structs

from keepwarm.api.codec import decode, encode
from keepwarm.api.markers import Marker
from keepwarm.api.request import Request


def is_own(request: Request, marker: Marker) -> bool:
    """Whether keepwarm added it."""
    return marker.origin == "own" or (marker.origin == "top" and not request.fields.get("cache_control"))


def is_open(marker: Marker) -> bool:
    """It says nothing of how long its entry should live, and keepwarm can rewrite it."""
    return marker.origin != "deep" and _for_an_hour(marker.control) is not None


def for_an_hour(marker: Marker) -> Marker:
    return structs.replace(marker, control=_for_an_hour(marker.control) or marker.control)


@lru_cache(64)
def _for_an_hour(control: bytes) -> bytes | None:
    fields = decode(control)
    if not isinstance(fields, dict) or fields.keys() - {"type", "scope"}:
        return None
    return encode(fields | {"ttl": "1h"})
