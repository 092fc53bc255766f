"""Splitting a long text into several blocks, so that a marker can stand in the middle of it.

Each split depends only on the text before it. Two prompts that agree up to some point therefore have the same blocks
up to there, whoever splits them and whenever. The API joins blocks with nothing, so the model reads the same text.
Thinking is signed over the blocks, so the rule below must never change.
"""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from msgspec import Raw, Struct
from xxhash import xxh3_64

from keepwarm.api.codec import Json, decode, encode
from keepwarm.api.tokens import text_tokens

_SHORTEST_STEP = 800  # characters
_STEPS_TO_DOUBLE = 40  # Further in, a step is this fraction of the text so far, which bounds the number of blocks.


class SplitPoint(Struct, frozen=True, gc=False):
    """The front of a block, up to one of its splits."""

    key: bytes
    tokens: float


def split_offsets(text: str) -> list[int]:
    """The first line break after each step. No part is white space alone, which the API would refuse."""
    offsets: list[int] = []
    start, last_character = 0, len(text.rstrip())
    search_from = _SHORTEST_STEP
    while 0 < (end := text.find("\n", search_from) + 1) < last_character:
        if not text[start:end].isspace():
            offsets.append(end)
            start = end
        search_from = end + max(_SHORTEST_STEP, end // _STEPS_TO_DOUBLE)
    return offsets


def split_points(block: Mapping[str, Any]) -> tuple[SplitPoint, ...]:
    """Of a decoded block."""
    if not _is_plain_text(block):
        return ()
    text, digest, tokens = block["text"], xxh3_64(), 0.0
    points = []
    for start, end in pairwise([0, *split_offsets(text)]):
        part = text[start:end].encode()
        digest.update(part)
        tokens += text_tokens(part)
        points.append(SplitPoint(digest.digest(), tokens))
    return tuple(points)


def split_block(source: Json, markers: Mapping[int, bytes]) -> list[Raw]:
    """The block in parts. `markers` go on the parts with those numbers, and the block's own stays on the last."""
    block = decode(source)
    offsets = split_offsets(block["text"]) if _is_plain_text(block) else []
    if not offsets:
        return [Raw(source)]
    text = block["text"]
    parts: list[dict[str, Any]] = [{"type": "text", "text": text[a:b]} for a, b in pairwise([0, *offsets])]
    for number, control in markers.items():
        parts[number]["cache_control"] = Raw(control)
    parts.append(block | {"text": text[offsets[-1] :]})
    return [Raw(encode(part)) for part in parts]


def _is_plain_text(block: Mapping[str, Any]) -> bool:
    """Anything else in a block, such as citations, may refer to the text as a whole."""
    if block.get("type") != "text" or not isinstance(block.get("text"), str):
        return False
    return not any(value for name, value in block.items() if name not in ("type", "text", "cache_control"))
