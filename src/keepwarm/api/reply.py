"""Reading a reply as it passes: its clues, its usage and how it ended."""

from typing import Any

from msgspec import DecodeError

from keepwarm.api.codec import decode, fingerprint, hide_surrogates
from keepwarm.api.messages import REPLY_SAMPLE, reply_sample, strong_clue
from keepwarm.text import printable, shorten

_BLOCK_EDGE = (b"content_block_st", b'"error"')  # an error event can come in the middle of a block
_THINKING = ("thinking", "redacted_thinking")
_LATE_FIELDS = ("usage", "context_management", "input_transformations")  # `message_delta` has them outside `delta`
_MAX_LINE_BYTES = 64 * 2**20


def is_whole(reply: bytes) -> bool:
    """Whether it is one JSON message, as opposed to server-sent events."""
    return reply.lstrip().startswith(b"{")


class ReplyTap:
    """Never raises and never holds bytes back. Inside a block it searches for the block's end instead of parsing."""

    def __init__(self) -> None:
        self.clues: list[int] = []  # the caller takes these, and stores them before it passes the bytes on
        self.message_id = ""
        self.model = ""
        self.usage: dict[str, Any] = {}
        self.stop_reason: str | None = None
        self.miss_reason: str | None = None
        self.cleared_tokens = 0  # from the history, by `context_management`
        self.error: str | None = None
        self.has_content = False
        self.has_output = False  # text or a tool call; thinking is of no use to a waiting user
        self.has_lasting_clue = False  # a clue that a client cannot leave out
        self.has_thinking = False  # signed, so that the client can send it back
        self.has_begun = False  # An event other than a ping has come.
        self.dropped_thinking: dict[str, str] = {}  # the API's reason, by the path of each block that it left out
        self.complete = False
        self._sample = ""
        self._partial: list[bytes] = []
        self._partial_bytes = 0
        self._wake_on: tuple[bytes, ...] = ()
        self._compaction: dict[str, Any] | None = None

    @property
    def reply(self) -> int | None:
        return fingerprint(self._sample.encode()) if self.complete else None

    def read_whole(self, body: bytes) -> None:
        self._read(b'{"type":"whole","message":%b}' % body)

    def read_error(self, body: bytes) -> None:
        self._read(body)

    def can_skip(self, chunk: bytes) -> bool:
        """Whether it is whole lines from the middle of a block, which `feed` would learn nothing from."""
        if self._partial or not self._wake_on or chunk[-1:] != b"\n":
            return False
        for needle in self._wake_on:  # noqa: SIM110 - This runs for every event, and a generator takes twice as long.
            if chunk.find(needle) >= 0:
                return False
        return True

    def feed(self, chunk: bytes) -> None:
        end = chunk.rfind(b"\n") + 1
        if not end:
            self._partial_bytes += len(chunk)
            if self._partial_bytes < _MAX_LINE_BYTES:
                self._partial.append(chunk)
            return
        start = 0
        if self._partial:
            start = chunk.index(b"\n") + 1
            line = b"".join([*self._partial, chunk[:start]])
            self._scan(line, 0, len(line))
        self._scan(chunk, start, end)
        self._partial, self._partial_bytes = [chunk[end:]] if end < len(chunk) else [], 0

    def close(self) -> None:
        """The client got the last line too, even if the stream broke off before its end."""
        self.feed(b"\n")

    def _scan(self, data: bytes, start: int, end: int) -> None:
        while start < end:
            if self._wake_on:
                found = end
                for needle in self._wake_on:
                    if (at := data.find(needle, start, found)) >= 0:
                        found = at
                if found == end:
                    return
                start = data.rfind(b"\n", start, found) + 1 or start
            if not data.startswith(b"data:", start) and not (start := data.find(b"\ndata:", start, end) + 1):
                return
            line_end = data.index(b"\n", start)
            self._read(data[start + 5 : line_end])
            start = line_end + 1

    def _read(self, payload: bytes) -> None:
        try:
            try:
                event = decode(payload)
            except DecodeError:
                event = decode(hide_surrogates(payload))
            self._event(event)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return  # an event that keepwarm cannot read is still the client's to have

    def _event(self, event: dict[str, Any]) -> None:
        self.has_begun |= event["type"] != "ping"
        match event["type"]:
            case "content_block_delta":
                self._delta(event["delta"])
            case "content_block_start":
                self._start_block(event["content_block"])
            case "content_block_stop":
                self._wake_on, self._compaction = (), None
            case "message_start":
                self._message(event["message"])
            case "message_delta":
                self._message(event["delta"] | {name: event.get(name) for name in _LATE_FIELDS})
            case "message_stop":
                self.complete = True
            case "whole":
                self._message(event["message"])
                self.complete = True
            case "error":
                self.error = _label(event["error"]["type"])

    def _message(self, message: dict[str, Any]) -> None:
        self.message_id = str(message.get("id") or self.message_id)
        self.model = str(message.get("model") or self.model)
        if reason := message.get("stop_reason"):
            self.stop_reason = _label(reason)
        self.usage |= {key: value for key, value in (message.get("usage") or {}).items() if value is not None}
        for block in message.get("content") or ():
            self._block(block)
        if details := message.get("stop_details"):
            tokens = details.get("fallback_credit_token"), (details.get("resumption") or {}).get("token")
            self.clues += [fingerprint(token.encode()) for token in tokens if token]
        if reason := (message.get("diagnostics") or {}).get("cache_miss_reason"):
            self.miss_reason = _label(reason["type"])
        if edits := (message.get("context_management") or {}).get("applied_edits"):
            self.cleared_tokens = sum(int(edit.get("cleared_input_tokens") or 0) for edit in edits) % 2**53
        for change in message.get("input_transformations") or ():
            if change.get("type") == "thinking_dropped":
                self.dropped_thinking[str(change.get("path"))] = _label(change.get("reason"))

    def _start_block(self, block: dict[str, Any]) -> None:
        self._block(block)
        self._wake_on = _BLOCK_EDGE
        if block["type"] == "thinking":
            self._wake_on += (b"signature_delta",)
        elif block["type"] == "compaction":
            self._wake_on, self._compaction = (), block
        elif block["type"] == "text" and len(self._sample) < REPLY_SAMPLE:
            self._wake_on = ()

    def _block(self, block: dict[str, Any]) -> None:
        self.has_content = True
        if clue := strong_clue(block):
            self.clues.append(clue)
            self.has_thinking |= block["type"] in _THINKING
        if block["type"] == "text":
            self._text(block["text"])
        elif block["type"] == "tool_use":
            self.has_output = self.has_lasting_clue = True

    def _delta(self, delta: dict[str, Any]) -> None:
        if delta["type"] == "text_delta":
            self._text(delta["text"])
            if len(self._sample) >= REPLY_SAMPLE:
                self._wake_on = _BLOCK_EDGE
        elif delta["type"] == "signature_delta":
            self._block(delta | {"type": "thinking"})
        elif self._compaction is not None:
            self._block(self._compaction | {key: value for key, value in delta.items() if value and key != "type"})

    def _text(self, text: str) -> None:
        if text:
            self.has_output = True
            self._sample = (self._sample + reply_sample(text))[:REPLY_SAMPLE]


def _label(value: object) -> str:
    """The upstream chooses it, and it ends up in the store and on terminals."""
    return shorten(printable(str(value)), 100)
