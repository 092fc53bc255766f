"""A request's messages. The opening that an earlier request also had is known by one hash, and is not split again."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

from msgspec import DecodeError, Raw
from xxhash import xxh3_128_digest

from keepwarm.api.memo import Memo
from keepwarm.api.messages import Message

KEY_BYTES = 2**16  # an opening is filed under the hash of this much of it; a shorter one is quick to split anyway
_UNSETTLED = 6  # the last messages, among which clients move their markers
_GROWS_BY = 8  # messages
_LIST_START = re.compile(rb'"messages":( ?)\[')

Stretch = Raw | memoryview  # One message, or a view of several in the opening, exactly as the client wrote them.


class Opening(NamedTuple):
    """Facts about some first messages, each followed by `separator`. It holds none of their text."""

    digest: bytes = b""
    separator: bytes = b","
    offsets: tuple[int, ...] = (0,)  # of each message, and of the end
    messages: tuple[Message, ...] = ()
    digests: bytes = b""
    notable: tuple[int, ...] = ()
    weight: int = 0
    keys: bytes = b""
    tokens_before: tuple[float, ...] = (0.0,)
    has_media: bool = False
    spelling: bytes = b""
    outlines: bytes = b""

    def keys_with(self, more: list[Message]) -> bytes:
        return self.keys + b"".join([message.key for message in more])

    def outlines_with(self, more: list[Message]) -> bytes:
        return self.outlines + b"".join([message.outline for message in more])

    def tokens_with(self, more: list[Message]) -> tuple[float, ...]:
        last = self.tokens_before[-1]
        return self.tokens_before[:-1] + tuple(accumulate([message.tokens for message in more], initial=last))

    def has_media_with(self, more: list[Message]) -> bool:
        return self.has_media or any(message.media for message in more)


_NONE = Opening()


@dataclass(slots=True)
class History:
    """The messages as the client wrote them."""

    rest: list[Raw]
    opening: Opening = _NONE
    body: bytes = b""
    start: int = 0  # of the first message in `body`

    def text(self, start: int, end: int) -> memoryview:
        return memoryview(self.body)[self.start + start : self.start + end]

    def __getitem__(self, index: int) -> Raw:
        return _as_json(self._between(index, index + 1)[0])

    def spliced(self, replaced: Mapping[int, Raw | None]) -> list[Raw]:
        """To encode as a list. One item may hold several messages. None drops a message."""
        return [*map(_as_json, self.stretches(replaced))]

    def stretches(self, replaced: Mapping[int, Raw | None], inserted: Iterable[tuple[int, Raw]] = ()) -> list[Stretch]:
        edits = [*((at, 0, raw) for at, raw in inserted), *((at, 1, raw) for at, raw in replaced.items())]
        items, done = list[Stretch](), 0
        for at, skipped, raw in sorted(edits, key=itemgetter(0, 1)):
            items += self._between(done, at)
            if raw is not None:
                items.append(raw)
            done = at + skipped
        return items + self._between(done, len(self.opening.messages) + len(self.rest))

    def _between(self, start: int, end: int) -> list[Stretch]:
        offsets, known = self.opening.offsets, len(self.opening.messages)
        if start >= known:
            return [*self.rest[start - known : max(0, end - known)]]
        if start >= end:
            return []
        view = self.text(offsets[start], offsets[min(end, known)] - len(self.opening.separator))
        return [view, *self.rest[: end - known]] if end > known else [view]


def _as_json(stretch: Stretch) -> Raw:
    return stretch if isinstance(stretch, Raw) else Raw(stretch)


class Openings:
    """The latest opening of each long conversation."""

    def __init__(self, max_bytes: int) -> None:
        self._memo: Memo[Opening] = Memo(max_bytes)

    def split(self, body: bytes, seed: int, split: Callable[[bytes], dict[str, Any]]) -> tuple[dict[str, Any], History]:
        """The body's fields by `split`, and its messages."""
        found = _LIST_START.search(body) if len(body) > KEY_BYTES else None
        if found is None:
            fields = split(body)
            return fields, History(fields["messages"])
        start, text = found.end(), memoryview(body)[found.end() :]
        opening = self._memo.get(xxh3_128_digest(text[:KEY_BYTES], seed))
        if opening and xxh3_128_digest(text[: opening.offsets[-1]], seed) == opening.digest:
            # What was found may be a nested or a repeated key. A stand-in that no client can guess shows if it is.
            stand_in = b'"%b"' % opening.digest.hex().encode()
            try:
                fields = split(b"".join([body[:start], stand_in, b",", text[opening.offsets[-1] :]]))
                if fields["messages"][0] == Raw(stand_in):
                    history = History(fields["messages"][1:], opening, body, start)
                    return fields | {"messages": history.spliced({})}, history
            except (DecodeError, LookupError, TypeError):
                pass  # the whole body gives the right error
        fields = split(body)
        return fields, History(fields["messages"], Opening(separator=b"," + found[1]), body, start)

    def remember(self, history: History, rest: list[Message], seed: int) -> None:
        """`rest` is what `history.rest` says."""
        if not history.body or len(rest) < _UNSETTLED + _GROWS_BY:
            return
        old, raws, settled = history.opening, history.rest[:-_UNSETTLED], rest[:-_UNSETTLED]
        offsets, has = [*old.offsets], history.body.startswith
        for raw in raws:
            at = history.start + offsets[-1]
            if not (has(raw, at) and has(old.separator, at + len(raw))):
                return
            offsets.append(offsets[-1] + len(raw) + len(old.separator))
        if offsets[-1] < KEY_BYTES:
            return
        opening = Opening(
            xxh3_128_digest(history.text(0, offsets[-1]), seed),
            old.separator,
            tuple(offsets),
            (*old.messages, *settled),
            old.digests + b"".join([message.digest for message in settled]),
            (*old.notable, *(i for i, message in enumerate(settled, start=len(old.messages)) if message.notable)),
            old.weight + sum(map(weight_of, settled, raws)),
            old.keys_with(settled),
            old.tokens_with(settled),
            old.has_media_with(settled),
            old.spelling + b"".join([message.spelling for message in settled]),
            old.outlines_with(settled),
        )
        self._memo.put(xxh3_128_digest(history.text(0, KEY_BYTES), seed), opening, opening.weight)


def weight_of(message: Message, raw: Raw) -> int:
    """The bytes that a Message and its memo entry take, measured on agent traffic."""
    return 1050 + 230 * len(message.blocks) + (len(raw) if message.events else 0)
