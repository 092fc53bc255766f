"""Writing a request for the wire. What keepwarm did not change is spliced in as the client wrote it."""

from typing import Any, Protocol, cast

from msgspec import Raw, Struct

from keepwarm.api.codec import (
    Pieces,
    decode,
    encode,
    fields_of,
    hide_surrogates,
    restore_surrogates,
    with_field,
    with_marker,
)
from keepwarm.api.dialect import Fields
from keepwarm.api.history import Stretch
from keepwarm.api.markers import MESSAGES, SYSTEM, TOOLS, Marker, message_markers
from keepwarm.api.messages import with_markers, with_text_split, without_thinking
from keepwarm.api.request import Request
from keepwarm.api.splitting import split_block
from keepwarm.api.system import Split, System
from keepwarm.api.tools import Tool

# A removed server's toolset stays declared, and its listing is pinned, so the API never calls this address.
_ABSENT_SERVER_URL = "https://removed.invalid/"


class Rewrite(Struct, frozen=True):
    """What the wire has in place of the client's own."""

    tools: tuple[Tool, ...]
    system: System
    split: Split | None
    markers: list[Marker]
    insertions: list[tuple[int, bytes]]  # each message, after the index of the client's message that it precedes
    stripped: frozenset[int]  # the clues of thinking to leave out
    effort: str | None
    absent_servers: list[str]
    split_sections: frozenset[int]  # SYSTEM and MESSAGES, if their long texts are split
    betas: tuple[str, ...]


class Writer(Protocol):
    """The side of a dialect that writes the wire."""

    def edits(self, request: Request, rewrite: Rewrite) -> Fields:
        """The native fields that the rewrite changes."""


def write(request: Request, rewrite: Rewrite) -> Pieces:
    """The client's own bytes if nothing differs."""
    edits_of = cast(Writer, request.dialect).edits if request.dialect else _edits
    edits = edits_of(request, rewrite)
    if not edits:
        return request.body
    fields = {key: value for key, value in (request.native | edits).items() if value is not None or key not in edits}
    if not request.history.opening.messages:
        return restore_surrogates(encode(fields))
    return _around(edits.get("messages") or request.history.stretches({}), fields)


def _edits(request: Request, rewrite: Rewrite) -> dict[str, Any]:
    markers = rewrite.markers
    edits: dict[str, Any] = {
        **_tools(request, rewrite.tools, {m.entry: m.control for m in markers if m.section == TOOLS}),
        **_system(request, rewrite, [m for m in markers if m.section == SYSTEM]),
        **_messages(request, rewrite, [m for m in markers if m.section == MESSAGES]),
    }
    if rewrite.effort != request.effort:
        config = (request.fields.get("output_config") or {}) | {"effort": rewrite.effort}
        edits["output_config"] = {key: value for key, value in config.items() if value is not None} or None
    if rewrite.absent_servers:
        stand_ins = [{"type": "url", "name": name, "url": _ABSENT_SERVER_URL} for name in rewrite.absent_servers]
        edits["mcp_servers"] = [*(request.fields.get("mcp_servers") or ()), *stand_ins]
    if request.has_betas_in_its_body and rewrite.betas != request.betas:
        edits["anthropic_beta"] = rewrite.betas
    return edits


def _around(messages: list[Stretch], fields: dict[str, Any]) -> Pieces:
    """The fields as JSON with these messages, whose views of the client's text stay pieces of their own."""
    items, at = [*fields.items()], [*fields].index("messages")
    before, after = encode(dict(items[:at]))[1:-1], encode(dict(items[at + 1 :]))[1:-1]
    pieces: list[bytes | memoryview] = []
    written: list[bytes | Raw] = [b"{", before, b',"messages":[' if before else b'"messages":[']
    for stretch in messages:
        if isinstance(stretch, memoryview):
            pieces += restore_surrogates(b"".join(written)), stretch
            written = [b","]
        else:
            written += stretch, b","
    written[-1:] = b"]," if after else b"]", after, b"}"
    return (*pieces, restore_surrogates(b"".join(written)))


def with_messages(request: Request, messages: list[Raw]) -> bytes:
    return restore_surrogates(encode(request.fields | {"messages": messages}))


def as_refresh(wire: bytes) -> bytes:
    """With `max_tokens: 0` the API reads the prompt, which renews its cache entries, and says nothing."""
    fields = {key: value for key, value in fields_of(hide_surrogates(wire)).items() if key != "stream"}
    return restore_surrogates(encode(fields | {"max_tokens": 0}))


def system_message(tool_changes: list[dict[str, Any]], statements: tuple[str, ...]) -> bytes:
    """The API joins text blocks with nothing, so each but the last ends in a blank line."""
    texts = [*(f"{statement}\n\n" for statement in statements[:-1]), *statements[-1:]]
    return encode({"role": "system", "content": [*tool_changes, *({"type": "text", "text": text} for text in texts)]})


def turn_scoped_message(statements: tuple[str, ...]) -> bytes:
    """The model sees it until the next user turn. After that it costs nothing, but must still be sent."""
    return with_field(system_message([], statements), "clear_at", "next_user_message")


def effort_directive(effort: str) -> bytes:
    return encode({"role": "system", "content": [], "output_config": {"effort": effort}})


def _tools(request: Request, tools: tuple[Tool, ...], markers: dict[int, bytes]) -> dict[str, Any]:
    entries = request.tools.entries
    raws: list[Raw] = []
    if tools[: len(entries)] == entries and markers == dict(request.tools.markers):
        if len(tools) == len(entries):
            return {}
        raws += request.fields.get("tools") or ()
    written = [
        with_marker(tool.definition, markers[index]) if index in markers else tool.definition
        for index, tool in enumerate(tools[len(raws) :], start=len(raws))
    ]
    # One item stands for all the others, since a Raw for each takes longer than the encoding.
    return {"tools": [*raws, Raw(b",".join(written))] if tools else None}


def _system(request: Request, rewrite: Rewrite, placed: list[Marker]) -> dict[str, Any]:
    head, is_split = rewrite.system, SYSTEM in rewrite.split_sections
    markers = {marker.entry: marker.control for marker in placed if marker.split is None}
    same_form = head.form == request.system.form and (markers or head.is_string == request.system.is_string)
    as_sent = rewrite.split is None and not is_split and (same_form or not (head.blocks or request.system.blocks))
    if as_sent and markers == dict(request.system_markers):
        return {}
    blocks = rewrite.split.blocks if rewrite.split else head.blocks
    if head.is_string and blocks and not (rewrite.split or is_split or markers or request.billing):
        return {"system": decode(blocks[0])["text"]}
    raws = [Raw(with_marker(block, markers[i]) if i in markers else block) for i, block in enumerate(blocks)]
    if is_split:
        raws = [part for index, raw in enumerate(raws) for part in split_block(raw, _at_splits(placed, index, 0))]
    return {"system": [*filter(None, [request.billing]), *raws] or None}


def _at_splits(markers: list[Marker], entry: int, block: int) -> dict[int, bytes]:
    return {m.split: m.control for m in markers if m.split is not None and (m.entry, m.block) == (entry, block)}


def _messages(request: Request, rewrite: Rewrite, placed: list[Marker]) -> dict[str, Any]:
    sent, is_split = message_markers(request), MESSAGES in rewrite.split_sections
    markers = [marker for marker in placed if marker.split is None]
    staying = {*sent} & {*markers}
    moved = [(m, None) for m in sent if m not in staying] + [(m, m.control) for m in markers if m not in staying]
    if not (moved or is_split or rewrite.stripped or rewrite.insertions):
        return {}
    edits: dict[str, Any] = {}
    by_message: dict[int, list[tuple[int, bytes | None, bool]]] = {}
    for marker, control in moved:
        if marker.origin == "top":
            edits["cache_control"] = control and Raw(control)
        else:
            by_message.setdefault(marker.entry, []).append((marker.block, control, marker.origin == "deep"))
    raws = {index: with_markers(request.history[index], changes) for index, changes in by_message.items()}
    if rewrite.stripped:
        for index, message in enumerate(request.messages):
            if not rewrite.stripped.isdisjoint(message.thinking):
                raws[index] = without_thinking(raws.get(index) or request.history[index], rewrite.stripped)
    for index, message in enumerate(request.messages) if is_split else ():
        if any(block.splits for block in message.blocks):
            inside = {block: _at_splits(placed, index, block) for block in range(len(message.blocks))}
            raws[index] = with_text_split(raws.get(index) or request.history[index], message, inside)
    inserted = [(at, Raw(source)) for at, source in rewrite.insertions]
    return edits | {"messages": request.history.stretches(raws, inserted)}
