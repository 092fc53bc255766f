"""Lifetimes on the wire: the `ttl` of a marker, and the request that renews a head."""

from functools import lru_cache

from msgspec import Raw, json, structs

from keepwarm.api.codec import decode, encode, fields_of, hide_surrogates, restore_surrogates, with_marker
from keepwarm.api.markers import Marker
from keepwarm.api.tools import read_tool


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


def head_alone(wire: bytes, system_blocks: int | None, control: bytes) -> bytes:
    """A request for the wire's tools and so many of its system blocks, or all, with one marker at their end."""
    fields: dict[str, object] = dict(fields_of(hide_surrogates(wire)))
    tools = [with_marker(tool, None) for tool in _parts(fields.get("tools"))]
    system = [with_marker(block, None) for block in _parts(fields.get("system"))[:system_blocks]]
    if system:
        system[-1] = with_marker(system[-1], control)
    else:
        last = max(index for index, tool in enumerate(tools) if not read_tool(tool).deferred)
        tools[last] = with_marker(tools[last], control)
    fields |= {"tools": [*map(Raw, tools)], "system": [*map(Raw, system)], "cache_control": None}
    fields |= {"billing_policy": None, "metadata": None}  # It serves all users, so it is in the name of none.
    fields["messages"] = [{"role": "user", "content": "."}]
    return restore_surrogates(encode({key: value for key, value in fields.items() if value not in (None, [])}))


def _parts(field: object) -> list[Raw]:
    """A string is one text block."""
    value = json.decode(field, type=list[Raw] | str | None) if isinstance(field, Raw) else None
    return [Raw(encode({"type": "text", "text": value}))] if value and isinstance(value, str) else list(value or ())
