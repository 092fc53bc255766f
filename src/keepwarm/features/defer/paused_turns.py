"""A turn that the API paused in a tool search: the request that resumes it, and one reply made of its parts."""

from typing import Any

from msgspec import Raw

from keepwarm.api.codec import decode, encode, fields_of, hide_surrogates, items_of, restore_surrogates, with_field
from keepwarm.api.events import Assembly, Event, Framing, read_events, read_json, write_event
from keepwarm.api.messages import SERVER_CALLS, blocks_of
from keepwarm.features.defer.search_blocks import is_search

_PAUSE = "pause_turn"
_IN_EVERY_PAUSE = _PAUSE.encode()


class Joiner:
    """Reads the parts of one reply in order. A part without a pause passes without being parsed."""

    def __init__(self) -> None:
        self.is_paused = False  # The part that was last read needs another after it.
        self._content: list[dict[str, Any]] = []  # of the paused parts
        self._usage: dict[str, Any] = {}  # their sum
        self._container: Any = None  # in which the client's own code execution ran meanwhile
        self._framing = Framing()
        self._stream: list[bytes] = []  # the current part so far

    def whole(self, body: bytes) -> bytes:
        """The reply up to the end of this part."""
        message = read_json(body) if self._content or _IN_EVERY_PAUSE in body else None
        if not (isinstance(message, dict) and isinstance(message.get("content"), list)):
            return body
        is_first = not self._content
        content, usage = self._content + message["content"], _total(self._usage, message.get("usage") or {})
        self._end_part(message, content, usage)
        return body if is_first else restore_surrogates(encode(message | {"content": content, "usage": usage}))

    def chunk(self, data: bytes, is_last: bool) -> bytes:
        """These bytes of a part, as they belong in the one stream."""
        if self._framing.held or data[-2:] != b"\n\n":
            data = self._framing.whole_events(data, is_last)
        self._stream.append(data)
        if not self._content and data.find(_IN_EVERY_PAUSE) < 0:
            return data
        return b"".join([self._joined(source, event) for source, event in read_events(data)])

    def _joined(self, source: bytes, event: Event) -> bytes:
        earlier = len(self._content)
        if self.is_paused or (earlier and event.get("type") == "message_start"):
            return b""
        if earlier and isinstance(event.get("index"), int):
            return write_event(event | {"index": event["index"] + earlier})
        if event.get("type") != "message_delta":
            return source
        content, usage = _assembled(b"".join(self._stream))
        usage = _total(self._usage, usage)
        self._end_part(event.get("delta") or {}, self._content + content, usage)
        if self.is_paused:
            return b""
        return write_event(event | {"usage": usage}) if earlier else source

    def _end_part(self, ending: dict[str, Any], content: list[dict[str, Any]], usage: dict[str, Any]) -> None:
        self.is_paused = ending.get("stop_reason") == _PAUSE and _paused_by_a_search(content)
        if self.is_paused:
            self._content, self._usage = content, usage
            self._container = (ending.get("container") or {}).get("id") or self._container

    def resumption(self, wire: bytes) -> bytes:
        """The request for the next part. `wire` is that for the first."""
        self.is_paused, self._stream = False, []
        fields: dict[str, Any] = fields_of(hide_surrogates(wire))
        messages = items_of(fields["messages"])
        goes_on = decode(fields_of(messages[-1])["role"]) == "assistant"
        said = blocks_of(messages.pop()) if goes_on else []
        fields["messages"] = [*messages, {"role": "assistant", "content": [*said, *self._content]}]
        # The client's limit is on the whole reply, but the API wants it above any budget for thinking.
        budget = (decode(fields.get("thinking", b"null")) or {}).get("budget_tokens") or 0
        limit, spent = decode(fields["max_tokens"]), self._usage.get("output_tokens") or 0
        fields["max_tokens"] = min(limit, max(limit - spent, budget + 1))
        if self._container:
            asked = decode(fields.get("container", b"null"))
            fields["container"] = asked | {"id": self._container} if isinstance(asked, dict) else self._container
        # These tokens were for the first request alone.
        fields.pop("fallback_credit_token", None)
        if decode(fields.get("resumption", b"null")):
            fields["resumption"] = Raw(with_field(fields["resumption"], "token", None))
        return restore_surrogates(encode(fields))

    def bill_so_far(self) -> bytes:
        """An event with what the paused parts cost, for a stream that cannot go on."""
        return write_event({"type": "message_delta", "delta": {"stop_reason": None}, "usage": self._usage})


def error_event(error: bytes) -> bytes:
    """A refusal's body, for a client whose stream has already begun."""
    said = read_json(error)
    is_envelope = isinstance(said, dict) and said.get("type") == "error"
    fallback = {"type": "error", "error": {"type": "api_error", "message": error[:500].decode(errors="replace")}}
    return write_event(said if is_envelope else fallback)


def _paused_by_a_search(content: list[dict[str, Any]]) -> bool:
    """A client that has server tools of its own expects the pauses that they cause."""
    if not any(map(is_search, content)):
        return False
    return is_search(content[-1]) or all(is_search(block) for block in content if block.get("type") in SERVER_CALLS)


def _assembled(stream: bytes) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    assembly, usage = Assembly(), dict[str, Any]()
    for _, event in read_events(stream):
        assembly.add(event)
        counts = (event.get("message") or event).get("usage") or {}
        usage |= {name: value for name, value in counts.items() if value is not None}
    return [*assembly.blocks.values()], usage


def _total(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """The `usage` of two parts, summed as the API sums the passes of one reply."""
    if not earlier:
        return later
    total = _sum(earlier, later)
    if earlier.get("iterations") or later.get("iterations"):
        total["iterations"] = [step for part in (earlier, later) for step in part.get("iterations") or [_step(part)]]
    return total


def _step(usage: dict[str, Any]) -> dict[str, Any]:
    return {"type": "message"} | {k: v for k, v in usage.items() if k.endswith("_tokens") or k == "cache_creation"}


def _sum(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    total = dict(earlier)
    for name, value in later.items():
        before = earlier.get(name)
        if isinstance(before, dict) and isinstance(value, dict):
            total[name] = _sum(before, value)
        elif isinstance(before, int) and isinstance(value, int):
            total[name] = before + value
        elif value is not None:
            total[name] = value
    return total
