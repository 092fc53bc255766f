"""The top-level system prompt."""

import re
from collections.abc import Iterable
from typing import Any

from msgspec import Raw, Struct
from xxhash import xxh3_64_digest

from keepwarm.api.codec import canonical, decode, encode, fingerprint, marker_of, with_field, with_marker
from keepwarm.api.splitting import SplitPoint, split_points
from keepwarm.api.tokens import text_tokens

BOUNDARY = "__SYSTEM_PROMPT_DYNAMIC_BOUNDARY__"
BOUNDARY_LINE = re.compile(rf"^[ \t]*{BOUNDARY}[ \t]*\r?$", re.MULTILINE)

# Claude Code's first block. The API discards it, and its text changes from request to request.
_BILLING = re.compile(rb'"text"\s*:\s*"x-anthropic-billing-header:')


class Piece(Struct, frozen=True, gc=False):
    """One block, as the cache sees it."""

    key: bytes
    tokens: float
    splits: tuple[SplitPoint, ...] = ()


class System(Struct, frozen=True):
    blocks: tuple[bytes, ...] = ()  # without markers
    is_string: bool = False
    text: str = ""
    form: int = 0  # of the blocks, however the JSON was written
    extras: bytes = b""  # whatever the blocks hold besides text
    size: int = 0
    shape: int = 0  # of the text without its digits, so that it outlasts most ticks of a clock
    pieces: tuple[Piece, ...] = ()

    def as_signed(self) -> list[str]:
        """What thinking is signed over: each block that has text, less its outer white space."""
        texts = (decode(block).get("text", "").strip() for block in self.blocks)
        return [text for text in texts if text]


class Split(Struct, frozen=True):
    """A system prompt divided at the boundary line, or where an earlier release divided it."""

    blocks: tuple[bytes, ...]
    origins: tuple[int, ...]  # the client's block that each came from
    static: int  # how many lie before the division
    pieces: tuple[Piece, ...]

    @classmethod
    def of(cls, blocks: Iterable[bytes], origins: Iterable[int], static: int) -> "Split":
        blocks = tuple(blocks)
        return cls(blocks, tuple(origins), static, tuple(_piece(decode(block)) for block in blocks))


def _piece(block: dict[str, Any]) -> Piece:
    return Piece(xxh3_64_digest(canonical(block)), text_tokens(block["text"].encode()), split_points(block))


def is_billing_block(block: Raw) -> bool:
    return _BILLING.search(memoryview(block)[:200]) is not None


def read_system(source: str | list[Raw]) -> tuple[System, tuple[tuple[int, bytes], ...]]:
    """The prompt, and its markers by block."""
    is_string = isinstance(source, str)
    if isinstance(source, str):
        source = [Raw(encode({"type": "text", "text": source}))] if source else []
    decoded = [decode(block) for block in source]
    markers = tuple((index, control) for index, block in enumerate(decoded) if (control := marker_of(block)))
    form, pieces = fingerprint(canonical(decoded)), tuple(map(_piece, decoded))
    text = "\n\n".join(block.pop("text") for block in decoded)
    extras = [{key: value for key, value in block.items() if value and key != "type"} for block in decoded]
    blocks = tuple(with_marker(block, None) for block in source)
    size, shape = sum(map(len, blocks)), fingerprint(text.encode().translate(None, b"0123456789"))
    return System(blocks, is_string, text, form, canonical([*filter(None, extras)]), size, shape, pieces), markers


def _end_the_line(pieces: list[tuple[bytes, int]]) -> None:
    """The API joins blocks with nothing, so the text on the two sides of a boundary line needs a break between it."""
    for block, origin in pieces[-1:]:
        if not (text := decode(block)["text"]).endswith("\n"):
            pieces[-1] = with_field(block, "text", f"{text}\n"), origin


def split_at_boundary(system: System) -> Split | None:
    if BOUNDARY not in system.text or not BOUNDARY_LINE.search(system.text):
        return None
    pieces: list[tuple[bytes, int]] = []
    static = None
    for origin, block in enumerate(system.blocks):
        first, *rest = BOUNDARY_LINE.split(decode(block)["text"])
        if not rest:
            pieces.append((block, origin))
            continue
        for index, part in enumerate([first, *rest]):
            if index:
                _end_the_line(pieces)
                static = len(pieces) if static is None else static
            if part.strip():
                pieces.append((with_field(block, "text", part.removeprefix("\n") if index else part), origin))
    return Split.of((block for block, _ in pieces), (origin for _, origin in pieces), static or 0)
