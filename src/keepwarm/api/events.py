"""A streamed reply as whole events, for the few features that have to change one."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import DecodeError, Raw

from keepwarm.api.codec import decode, encode, hide_surrogates, restore_surrogates

Event = dict[str, Any]
_ENDINGS = (b"\n\n", b"\n\r\n")
_EVENT = re.compile(rb".*?\n\r?\n|.+", re.DOTALL)
_DATA = re.compile(rb"^data:(.*)", re.MULTILINE)


class Framing:
    """Gives a stream in whole events, wherever its chunks end."""

    def __init__(self) -> None:
        self.held = bytearray()

    def whole_events(self, chunk: bytes, is_last: bool) -> bytes:
        held = self.held
        if not held and chunk.endswith(_ENDINGS):
            return chunk
        start = max(0, len(held) - 2)
        held += chunk
        ends = [at + len(ending) for ending in _ENDINGS if (at := held.rfind(ending, start)) >= 0]
        end = len(held) if is_last else max(ends, default=0)
        events = bytes(held[:end])
        del held[:end]
        return events


def read_json(source: bytes) -> Any:
    """None if it is not JSON."""
    try:
        return decode(hide_surrogates(source) if b"\\u" in source else source)
    except (DecodeError, UnicodeError, RecursionError):
        return None


def read_events(stream: bytes) -> Iterator[tuple[bytes, Event]]:
    """Each event's bytes, with what it says. A comment, or an event that cannot be read, says nothing."""
    for source in _EVENT.findall(stream):
        event = read_json(b"\n".join(_DATA.findall(source)))
        yield source, event if isinstance(event, dict) else {}


def write_event(event: Event) -> bytes:
    return restore_surrogates(b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event)))


class Assembly:
    """Puts blocks together from their events, as a client would to send them back."""

    def __init__(self) -> None:
        self.blocks: dict[int, dict[str, Any]] = {}
        self._inputs: dict[int, list[str]] = {}

    def add(self, event: Event) -> None:
        match event:
            case {"type": "content_block_start", "index": int(index), "content_block": dict(block)}:
                self.blocks[index] = dict(block)
            case {"type": "content_block_delta", "index": int(index), "delta": dict(delta)} if index in self.blocks:
                self._extend(index, delta)
            case {"type": "content_block_stop", "index": int(index)}:
                # A reply that runs out of tokens may leave half an input.
                arguments = "".join(self._inputs.pop(index, ())).encode()
                if read_json(arguments) is not None:
                    self.blocks[index]["input"] = Raw(arguments)

    def _extend(self, index: int, delta: dict[str, Any]) -> None:
        block = self.blocks[index]
        match delta:
            case {"partial_json": str(piece)}:
                self._inputs.setdefault(index, []).append(piece)
            case {"citation": citation}:
                block["citations"] = [*(block.get("citations") or ()), citation]
            case _:
                for name, value in delta.items():
                    if name != "type" and isinstance(value, str):
                        block[name] = (block.get(name) or "") + value
