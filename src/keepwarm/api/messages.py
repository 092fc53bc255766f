"""What keepwarm needs to know about one message, and the two edits that it makes to one."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

from msgspec import Raw, Struct
from xxhash import xxh3_64_digest

from keepwarm.api.codec import (
    Json,
    canonical,
    decode,
    encode,
    fields_of,
    fingerprint,
    items_of,
    marker_of,
    with_field,
    with_marker,
)
from keepwarm.api.spelling import spelling_of
from keepwarm.api.splitting import SplitPoint, split_block, split_points
from keepwarm.api.tokens import text_tokens, tool_tokens
from keepwarm.api.tools import ToolEvent, read_tool_change

THINKING = ("thinking", "redacted_thinking")
SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
REPLY_SAMPLE = 1000  # characters of a reply that identify it, white space aside
_MEDIA = ("image", "document")
_TURN_TOKENS, _RESULT_TOKENS = 3.0, 12
_CLEARED = bytes(8)  # the key of a message that leaves nothing in the cache
_UNMARKABLE = (*THINKING, "fallback", "mcp_tool_listing")
_OF_ANY_REPLY = {"text", "tool_use", *THINKING}
_CLUE_FIELDS = {
    "tool_use": ("id",),
    "server_tool_use": ("id",),
    "mcp_tool_use": ("id",),
    "thinking": ("signature",),
    "redacted_thinking": ("data",),
    "compaction": ("signature", "encrypted_content", "content"),
}


class Block(Struct, frozen=True, gc=False):
    digest: bytes  # of the message up to and including this block
    position: int  # for the cache's lookback, where a run of tool calls or of results counts once
    markable: bool
    key: bytes  # like `digest`, but it minds all that the cache does: thinking, and the key order of tool inputs
    tokens: float  # an estimate for the message up to here, images and PDFs aside
    media: int  # how many of those it has up to here
    splits: tuple[SplitPoint, ...] = ()  # where it could be split, if it is a user's text


class Message(Struct, gc=False):
    """Facts only: it holds none of the message's text, apart from tool definitions."""

    role: str
    digest: bytes = b""
    blocks: tuple[Block, ...] = ()
    markers: tuple[tuple[int, bytes, bool], ...] = ()  # block, cache_control, whether it sits deeper in the block
    misplaced: frozenset[int] = frozenset()  # blocks with a marker on empty text inside them, which the API refuses
    events: tuple[ToolEvent, ...] = ()
    clues: tuple[int, ...] = ()  # what only one reply can have said, in order
    thinking: tuple[int, ...] = ()  # the clues of its signed thinking
    reply: int = 0
    calls: tuple[tuple[str, str], ...] = ()  # id, tool name
    results: tuple[tuple[str, bool], ...] = ()  # id, is_error
    listings: tuple[str, ...] = ()  # MCP servers whose tool list it pins
    new_input: bool = False  # a user turn with more than tool results
    server_calls: tuple[str, ...] = ()  # the ids of the server tool calls that it starts
    server_results: tuple[str, ...] = ()  # and of those that it answers
    ends_in_server_result: bool = False
    resumed_after: int | None = None  # the last block of a server tool's result that the model went on from
    effort: str | None = None
    key: bytes = b""  # that of its last block
    tokens: float = 0
    outline: bytes = b""  # its kind, and two bytes of its key: enough to tell later where a history was edited
    media: int = 0
    has_image: bool = False
    turn_scoped: bool = False  # a system message that the model sees only until the next user turn
    notable: bool = False  # has markers, events, listings, server calls or an effort
    spelling: bytes = b""  # what the digest ignores and the cache does not


def strong_clue(block: dict[str, Any]) -> int | None:
    """The same for a block as the API sends it and as the client echoes it."""
    for field in _CLUE_FIELDS.get(block.get("type", ""), ()):
        if value := block.get(field):
            return fingerprint(str(value).encode())
    return None


def reply_sample(text: str) -> str:
    return "".join(text.split(maxsplit=REPLY_SAMPLE)[:REPLY_SAMPLE])[:REPLY_SAMPLE]


def read_message(source: Json, decoded: dict[str, Any] | None = None) -> Message:
    """`decoded` is used up."""
    fields = decoded or decode(source)
    content = fields.pop("content", None) or []
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    message = Message(fields["role"], effort=(fields.get("output_config") or {}).get("effort"))
    kinds = {block["type"] for block in content}
    if message.role == "assistant":
        _read_reply(message, content)
        if not kinds <= _OF_ANY_REPLY:
            _read_server_tools(message, content)
    elif message.role == "user":
        _read_results(message, content)
    if message.role == "system" or "compaction" in kinds:
        message.events += _tool_changes(source, content)
    message.spelling = spelling_of(content)
    _read_blocks(message, fields, content)
    message.notable = any((message.markers, message.events, message.listings, message.server_calls, message.effort))
    return message


def _read_reply(message: Message, content: list[dict[str, Any]]) -> None:
    texts, clues, thinking, calls = [], [], [], []
    for block in content:
        if (kind := block["type"]) == "text":
            texts.append(block["text"])
        elif kind == "tool_use":
            calls.append((str(block["id"]), str(block["name"])))
        if clue := strong_clue(block):
            clues.append(clue)
            if kind in THINKING:
                thinking.append(clue)
    message.clues, message.thinking, message.calls = tuple(clues), tuple(thinking), tuple(calls)
    message.reply = fingerprint(reply_sample("".join(texts)).encode())


def _read_server_tools(message: Message, content: list[dict[str, Any]]) -> None:
    message.listings = tuple(block["mcp_server_name"] for block in content if block["type"] == "mcp_tool_listing")
    message.server_calls = tuple(str(b["id"]) for b in content if b["type"] in SERVER_CALLS)
    message.server_results = tuple(str(block["tool_use_id"]) for block in content if "tool_use_id" in block)
    is_result = [block["type"].endswith("_tool_result") for block in content]
    resumptions = (index for index, pair in enumerate(pairwise(is_result)) if pair == (True, False))
    message.ends_in_server_result, message.resumed_after = is_result[-1], max(resumptions, default=None)
    searches = [block for block in content if block["type"] == "tool_search_tool_result"]
    message.events = _loads([reference for result in searches for reference in references_in(result)])


def references_in(search_result: dict[str, Any]) -> list[dict[str, Any]]:
    """The tools that a search found. An error, or a result of a shape that keepwarm does not know, has none."""
    match search_result:
        case {"content": {"tool_references": list(references)}}:
            return [each for each in references if isinstance(each, dict) and isinstance(each.get("tool_name"), str)]
    return []


def _read_results(message: Message, content: list[dict[str, Any]]) -> None:
    results = [block for block in content if block["type"] == "tool_result"]
    message.results = tuple([(str(block["tool_use_id"]), bool(block.get("is_error"))) for block in results])
    message.new_input = len(results) < len(content)
    if parts := [part for block in results for part in _inner_blocks(block)]:
        message.events = _loads(parts)


def _loads(blocks: list[dict[str, Any]]) -> tuple[ToolEvent, ...]:
    return tuple(ToolEvent("load", str(b["tool_name"])) for b in blocks if b.get("type") == "tool_reference")


def _tool_changes(source: Json, content: list[dict[str, Any]]) -> tuple[ToolEvent, ...]:
    events = []
    for block, raw in zip(content, blocks_of(source) if content else (), strict=True):
        if block["type"] in ("tool_addition", "tool_removal"):
            events.append(read_tool_change(raw))
        elif block["type"] == "compaction" and strong_clue(block) and block.get("content", True) is not None:
            changes = items_of(fields_of(raw)["tool_changes"]) if block.get("tool_changes") else []
            events += [ToolEvent("reset"), *(read_tool_change(change, compacted=True) for change in changes)]
    return tuple(events)


def _read_blocks(message: Message, fields: dict[str, Any], content: list[dict[str, Any]]) -> None:
    """Digests ignore what the API ignores, and thinking too, since a client may stop replaying it."""
    digest = xxh3_64_digest(canonical({key: value for key, value in fields.items() if value is not None}))
    lasting = fields.get("clear_at") != "next_user_message"
    blocks, markers, position, previous = [], [], 0, None
    key, tokens, images = digest, _TURN_TOKENS, 0
    for index, block in enumerate(content):
        kind = block["type"]
        media = 0
        if kind == "tool_result" and isinstance(block.get("content"), str):
            block["content"] = [{"type": "text", "text": block["content"]}]
        elif kind not in _OF_ANY_REPLY:  # The others hold no blocks, and are no media.
            inner = [(part, control) for part in _inner_blocks(block) if (control := marker_of(part))]
            markers += [(index, control, True) for _, control in inner]
            if any(part.get("text") == "" for part, _ in inner):
                message.misplaced |= {index}
            media = _media_in(block)
        if control := marker_of(block):
            markers.append((index, control, False))
        if kind in THINKING:
            spelled = str(block.get("signature") or block.get("data")).encode()
            tokens += text_tokens(str(block.get("thinking", "")).encode())
        else:
            said = canonical({name: value for name, value in block.items() if value or name == "input"})
            digest = xxh3_64_digest(digest + said)
            spelled = encode(block["input"]) if "input" in block else b""
            tokens += _tokens(block, said, media)
        key, images = xxh3_64_digest(key + digest + spelled), images + media
        position += kind != previous or kind not in ("tool_use", "tool_result")
        markable = lasting and kind not in _UNMARKABLE and block.get("text") != ""
        splits = split_points(block) if kind == "text" and message.role == "user" else ()
        blocks.append(Block(digest, position, markable, key, tokens, images, splits))
        previous = kind
    message.digest, message.blocks, message.markers = digest, tuple(blocks), tuple(markers)
    message.key, message.tokens, message.turn_scoped = (key, tokens, False) if lasting else (_CLEARED, 0, True)
    message.media = images
    message.has_image = bool(images) and any(
        part.get("type") == "image" for b in content for part in (b, *_inner_blocks(b))
    )
    flags = (message.role == "user") | (message.role == "assistant") << 1 | message.new_input << 2 | bool(images) << 3
    message.outline = flags.to_bytes() + key[:2]


def outline_has_image(outline: bytes) -> bool:
    return bool(outline and outline[0] & 0b1000)


def _media_in(block: dict[str, Any]) -> int:
    """How many images and PDFs it holds."""
    inner = block.get("content") if block["type"] == "tool_result" else None
    parts = inner if isinstance(inner, list) else [block]
    sources = [part.get("source") for part in parts if isinstance(part, dict) and part.get("type") in _MEDIA]
    return sum(isinstance(source, dict) and source.get("type") not in ("text", "content") for source in sources)


def _tokens(block: dict[str, Any], said: bytes, media: int) -> float:
    if block["type"] == "text":
        return text_tokens(str(block.get("text")).encode())
    if block["type"] == "tool_addition":  # A reference stands for its definition, which the layout adds.
        return tool_tokens(encode(definition)) if (definition := block["tool"].get("definition")) else 0
    if block["type"] == "tool_removal":
        return tool_tokens(b"")
    if block["type"] != "tool_result" or not isinstance(block.get("content"), list):
        return 0 if media else text_tokens(said)
    texts = [str(part.get("text", "")) for part in block["content"] if isinstance(part, dict)]
    return _RESULT_TOKENS + text_tokens("".join(texts).encode())


def _inner_blocks(block: dict[str, Any]) -> list[dict[str, Any]]:
    """The deeper places where a marker is legal. A tool's input and schema are data, whatever their keys."""
    if block.get("type") == "tool_addition":
        return [definition] if (definition := block["tool"].get("definition")) else []
    holder = block.get("source") if block.get("type") == "document" else block
    inner = holder.get("content") if isinstance(holder, dict) else None
    if not isinstance(inner, list):
        return []
    return [deeper for part in inner if isinstance(part, dict) for deeper in (*_inner_blocks(part), part)]


def blocks_of(source: Json) -> list[Raw]:
    content = fields_of(source)["content"]
    return [Raw(encode({"type": "text", "text": content}))] if memoryview(content)[0] == ord('"') else items_of(content)


def with_markers(source: Json, changes: Iterable[tuple[int, bytes | None, bool]]) -> Raw:
    """Each change is like one of `Message.markers`, with None to remove it. Those deeper in a block can only go."""
    blocks = blocks_of(source)
    for index, control, is_deep in dict.fromkeys(changes):
        blocks[index] = Raw(_without_inner_markers(blocks[index]) if is_deep else with_marker(blocks[index], control))
    return Raw(with_field(source, "content", blocks))


def with_text_split(source: Json, message: Message, markers: Mapping[int, Mapping[int, bytes]]) -> Raw:
    """`markers` holds, for each block, the markers that go at its splits."""
    blocks: list[Raw] = []
    for index, raw in enumerate(blocks_of(source)):
        blocks += split_block(raw, markers.get(index, {})) if message.blocks[index].splits else [raw]
    return Raw(with_field(source, "content", blocks))


def _without_inner_markers(source: Json) -> bytes:
    block = decode(source)
    for part in _inner_blocks(block):
        marker_of(part)
    return encode(block)


def without_thinking(source: Json, clues: frozenset[int]) -> Raw:
    def stays(raw: Raw) -> bool:
        return decode(fields_of(raw)["type"]) not in THINKING or strong_clue(decode(raw)) not in clues

    # The API refuses an empty turn, and dropping the turn would move the system messages around it.
    blocks = [*filter(stays, blocks_of(source))] or [Raw(b'{"type":"text","text":"..."}')]
    return Raw(with_field(source, "content", blocks))
