"""Lifetimes on the wire: the `ttl` of a marker, and the request that renews a head."""

from functools import lru_cache

from msgspec import Raw, json, structs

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
    fields: dict[str, object] = dict(fields_of(hide_surrogates(wire)))
    system, tools = (_parts(fields.get(key)) for key in ("system", "tools"))
    through = next((count for count, block in enumerate(system, 1) if marker_of(decode(block))), 0)
    if not (through or any(marker_of(decode(tool)) for tool in tools)):
        return None
    fields |= {"system": system[:through], "messages": [{"role": "user", "content": "."}], "cache_control": None}
    return restore_surrogates(encode({key: value for key, value in fields.items() if value not in (None, [])}))


def _parts(field: object) -> list[Raw]:
    """None of a field that is absent, or a string."""
    return json.decode(field, type=list[Raw]) if isinstance(field, Raw) and bytes(field).startswith(b"[") else []
