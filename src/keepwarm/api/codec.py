"""JSON, one level at a time, so that bytes which keepwarm does not change are never re-encoded."""

import re
from typing import Any

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_intdigest

Json = bytes | Raw
# A body, or its pieces in order. Most of a long one is the client's own text, which is then sent without being copied.
Pieces = bytes | tuple[bytes | memoryview, ...]

decode = msgspec.json.Decoder(float_hook=float).decode
encode = msgspec.json.Encoder().encode
canonical = msgspec.json.Encoder(order="sorted").encode
fields_of = msgspec.json.Decoder(dict[str, Raw]).decode
items_of = msgspec.json.Decoder(list[Raw]).decode

# JavaScript clients cut strings between the halves of a surrogate pair, which msgspec refuses to read.
# Such an escape is hidden behind two private-use characters while keepwarm works, and restored for the wire.
_DISGUISE = "\U0010fffd\U0010fffc".encode()
_ESCAPE = re.compile(rb"\\\\|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u(?i:(d[89a-f][0-9a-f]{2}))")


def hide_surrogates(body: bytes) -> bytes:
    return _ESCAPE.sub(lambda escape: _DISGUISE + escape[1] if escape[1] else escape[0], body)


def restore_surrogates(body: bytes) -> bytes:
    return body.replace(_DISGUISE, b"\\u") if _DISGUISE[:1] in body else body


def joined(pieces: Pieces) -> bytes:
    return pieces if isinstance(pieces, bytes) else b"".join(pieces)


def fingerprint(data: bytes | memoryview) -> int:
    """Detects change, and fits a SQL BIGINT. It is stored, so it must never vary between releases."""
    return xxh3_64_intdigest(data) >> 1


def with_field(source: Json, key: str, value: Any) -> bytes:
    """The object with one key set, or removed if `value` is None."""
    fields: dict[str, Any] = fields_of(source)
    if value is None:
        fields.pop(key, None)
    else:
        fields[key] = value
    return encode(fields)


def with_marker(source: Json, control: bytes | None) -> bytes:
    return with_field(source, "cache_control", control and Raw(control))


def marker_of(block: dict[str, Any]) -> bytes | None:
    """Takes the cache marker out of a decoded block."""
    control = block.pop("cache_control", None)
    return encode(control) if control else None
