"""Lifetimes on the wire: the `ttl` of a marker, and the request that renews a head."""

from functools import lru_cache

from msgspec import structs

from keepwarm.api.codec import decode, encode, fields_of, hide_surrogates, marker_of, restore_surrogates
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


def head_alone(wire: bytes) -> bytes | None:
    """A request for the wire's tools, and its system up to the first marker. None if no marker lies there."""
    fields: dict[str, object] = {}
    for key, raw in fields_of(hide_surrogates(wire)).items():
        if key not in ("messages", "cache_control"):
            fields[key] = decode(raw) if key in ("system", "tools") else raw
    system, tools = fields.pop("system", None), fields.get("tools")
    marked = [index for index, block in enumerate(system) if marker_of(block)] if isinstance(system, list) else []
    if marked and isinstance(system, list):
        fields["system"] = system[: marked[0] + 1]
    elif not (isinstance(tools, list) and any(map(marker_of, tools))):
        return None
    return restore_surrogates(encode(fields | {"messages": [{"role": "user", "content": "."}]}))
