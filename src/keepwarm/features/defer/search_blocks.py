"""The blocks of the API's tool search: taking them out of a reply, and putting them back into its echo."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import DecodeError, Raw, structs

from keepwarm.api.codec import Json, decode, encode, fields_of, hide_surrogates, items_of, restore_surrogates
from keepwarm.api.events import Assembly, Event, Framing, read_events, write_event
from keepwarm.api.messages import THINKING, references_in
from keepwarm.rewrite.deferral_state import Hidden, Place

_IN_EVERY_SEARCH = b"tool_search_tool"
_RESULT = "tool_search_tool_result"
_SUMMARY = "summary"  # A signed compaction block, which the client puts in front of a turn that it keeps.
_LONGEST_QUERY = 200

START: Place = (0, 0, 0)


def keeping(result: Hidden, names: Iterable[str]) -> Hidden:
    """The result, as if it had found only these."""
    found, block = tuple(names), decode(result.source)
    block["content"]["tool_references"] = [r for r in references_in(block) if r["tool_name"] in found]
    return structs.replace(result, source=encode(block), found=found)


def asking_for(call: Hidden, names: Iterable[str]) -> Hidden:
    """The call, with these names in place of the model's own words."""
    block = decode(call.source)
    field, separator = ("pattern", "|") if block["name"].endswith("regex") else ("query", " ")
    block["input"] = {field: separator.join(names)[:_LONGEST_QUERY] or "tools"}
    return structs.replace(call, source=encode(block))


def is_search(block: object) -> bool:
    if not isinstance(block, dict):
        return False
    is_call = block.get("type") == "server_tool_use" and str(block.get("name")).startswith("tool_search_tool")
    return is_call or block.get("type") == _RESULT


def _hidden(place: Place, block: dict[str, Any]) -> Hidden:
    if block["type"] != _RESULT:
        return Hidden(place, encode(block), str(block.get("id")))
    found = tuple(reference["tool_name"] for reference in references_in(block))
    return Hidden(place, encode(block), str(block.get("tool_use_id")), found)


def _past(place: Place, kind: object) -> Place:
    """The place after one more block of this type."""
    thinking, text, other = place
    if kind == _SUMMARY:
        return place
    if kind in THINKING:
        return thinking + 1, text, other
    return (thinking, text + 1, other) if kind == "text" else (thinking, text, other + 1)


def _kind(block: Json) -> Any:
    fields = fields_of(block)
    kind = decode(fields["type"])
    return _SUMMARY if kind == "compaction" and decode(fields.get("signature", b"null")) else kind


def place_after(blocks: Iterable[Raw]) -> Place:
    place = START
    for block in blocks:
        place = _past(place, _kind(block))
    return place


def positions(turn: list[list[Raw]], hidden: Iterable[Hidden]) -> Iterator[tuple[int, int, Hidden]]:
    """For each hidden block, the message of the turn that it goes into, and the block that it goes before."""
    theirs = [(number, index, _kind(block)) for number, blocks in enumerate(turn) for index, block in enumerate(blocks)]
    passed, place = 0, START
    for block in hidden:
        while passed < len(theirs):
            further = _past(place, theirs[passed][2])
            if any(count > limit for count, limit in zip(further, block.place, strict=True)):
                break
            passed, place = passed + 1, further
        number, index = theirs[passed][:2] if passed < len(theirs) else (len(turn) - 1, len(turn[-1]))
        yield number, index, block


class SearchHider:
    """Takes the searches out of one reply. Until the first of them, a stream passes without being parsed."""

    def __init__(self, place: Place = START) -> None:
        self.hidden: list[Hidden] = []
        self.has_searched = False
        self._place = place
        self._framing, self._assembly = Framing(), Assembly()
        self._unparsed: list[bytes] | None = []
        self._shown: dict[int, int] = {}  # the index that the client knows each block by

    def whole(self, body: bytes) -> bytes:
        if _IN_EVERY_SEARCH not in body:
            return body
        try:
            message: dict[str, Any] = fields_of(hide_surrogates(body))
            blocks = [(raw, decode(raw)) for raw in items_of(message["content"])]
        except (DecodeError, KeyError):
            return body
        shown = []
        for raw, block in blocks:
            if is_search(block):
                self.hidden.append(_hidden(self._place, block))
            else:
                shown.append(raw)
                self._place = _past(self._place, block.get("type") if isinstance(block, dict) else None)
        return restore_surrogates(encode(message | {"content": shown})) if self.hidden else body

    def chunk(self, data: bytes, *, is_last: bool) -> bytes:
        data = self._framing.whole_events(data, is_last)
        if self._unparsed is not None:
            if _IN_EVERY_SEARCH not in data:
                self._unparsed.append(data)
                return data
            for source, event in read_events(b"".join(self._unparsed)):
                self._as_shown(source, event)
            self._unparsed = None
        return b"".join([self._as_shown(source, event) for source, event in read_events(data)])

    def _as_shown(self, source: bytes, event: Event) -> bytes:
        index, block = event.get("index"), event.get("content_block")
        if not isinstance(index, int):
            return source
        starts_a_search = is_search(block)
        if starts_a_search or index in self._assembly.blocks:
            self.has_searched = True
            self._assembly.add(event)
            if event.get("type") == "content_block_stop":
                self.hidden.append(_hidden(self._place, self._assembly.blocks[index]))
            return b""
        if isinstance(block, dict):
            self._shown[index] = index - len(self._assembly.blocks)
            self._place = _past(self._place, block.get("type"))
        shown = self._shown.get(index, index)
        return source if shown == index else write_event(event | {"index": shown})
