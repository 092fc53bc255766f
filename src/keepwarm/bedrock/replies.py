"""Bedrock's replies, read as those of the Messages API for the engine's sake. The client gets the originals."""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterator

from keepwarm.api.codec import encode, restore_surrogates
from keepwarm.api.errors import error_body
from keepwarm.api.events import Event, read_events, read_json, write_event
from keepwarm.api.messages import REPLY_SAMPLE, reply_sample
from keepwarm.api.prompt import Json
from keepwarm.bedrock import converse
from keepwarm.bedrock.errors import exception_body
from keepwarm.bedrock.frames import Framing, chunk_frame, exception_frame, read_frame
from keepwarm.bedrock.routes import ModelRoute

_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_MODELS_OWN_WORDS = "The model returned the following errors: "
# These are Bedrock's words for markers. The engine knows the Messages API's.
_ABOUT_MARKERS = re.compile(r"cache ?point|prompt caching", re.IGNORECASE)
_ERROR_TYPES = {
    "throttlingException": "rate_limit_error",
    "validationException": "invalid_request_error",
    "serviceUnavailableException": "overloaded_error",
    "modelTimeoutException": "timeout_error",
}
_WRAPPED_OPENING_BYTES = 108  # in base64, which has four for every three
_INVOKE_DELTA = re.compile(rb'\{"type":"content_block_delta","index":\d+,"delta":\{"type":"\w+_delta"')
_CONVERSE_DELTA = re.compile(rb'\{"contentBlockIndex":\d+,"delta":\{"(?:text"|toolUse"|reasoningContent":\{"text")')


def as_whole(route: ModelRoute, status: int, body: bytes) -> bytes:
    """A reply that cannot be read is given as it is, and the engine learns nothing from it."""
    try:
        if status >= 300:
            error = read_json(body)
            words = (error.get("message") or error["Message"]).removeprefix(_MODELS_OWN_WORDS)
            return error_body(status, _ABOUT_MARKERS.sub("cache_control", words))
        if route.is_converse:
            return restore_surrogates(encode(converse.as_reply(read_json(body)) | {"model": route.model}))
    except _UNREADABLE:
        pass
    return body


class InvokeStream:
    """Reads frames as server-sent events. Unless `needs_all`, it skips deltas that tell the engine nothing."""

    def __init__(self, route: ModelRoute, *, needs_all: bool) -> None:
        self._model, self._needs_all = route.model, needs_all
        self._framing = Framing()
        self._sampled = 0  # characters of the reply's text
        self._skipped = b""  # A frame that has these bytes is one more delta of no use.
        self._last: list[tuple[bytes, bytes]] = []  # the events of the last chunk, each with its frame

    def read(self, chunk: bytes) -> bytes:
        self._last = []
        for frame in self._framing.frames(chunk):
            if not (self._skipped and frame.find(self._skipped) >= 0):
                self._last.append((self._events(frame), frame))
        return b"".join([events for events, _ in self._last])

    def framed(self, events: bytes, *, is_last: bool) -> bytes:
        """Frames for what a feature has made of the last chunk's events. Those that it left alone are the originals."""
        originals = dict(self._last)
        frames = [originals.get(source) or _frame_of(event) for source, event in read_events(events) if event]
        unread = [frame for events, frame in self._last if not events]
        return b"".join([*frames, *unread, self._framing.held if is_last else b""])

    def _is_the_rest_of_no_use(self, delta: Json) -> bool:
        """The engine reads the start of a reply's text, and nothing of its thinking or of a tool's input."""
        has_its_sample = delta.get("type") == "text_delta" and self._sampled >= REPLY_SAMPLE
        return not self._needs_all and (has_its_sample or delta.get("type") in ("thinking_delta", "input_json_delta"))

    def _opening(self, payload: bytes) -> bytes:
        """The bytes of a delta up to its value, with which the block's further deltas of that kind also open."""
        before, quote, wrapped = payload.partition(b'"ey')
        found = _INVOKE_DELTA.match(b64decode((b"ey" + wrapped)[:_WRAPPED_OPENING_BYTES]))
        return before + b'"' + b64encode(found[0][: len(found[0]) // 3 * 3]) if quote and found else b""

    def _events(self, frame: bytes) -> bytes:
        try:
            headers, payload = read_frame(frame)
            if headers[":message-type"] == "event":
                events = [*self._translated(headers[":event-type"], read_json(payload))]
            else:
                kind = _ERROR_TYPES.get(headers.get(":exception-type", ""), "api_error")
                events = [{"type": "error", "error": {"type": kind, "message": payload.decode(errors="replace")}}]
            delta = events[-1].get("delta", {}) if events else {}
            self._sampled += len(reply_sample(delta.get("text", "")))
            self._skipped = self._opening(payload) if self._is_the_rest_of_no_use(delta) else b""
            return b"".join(map(write_event, events))
        except _UNREADABLE:
            return b""

    def _translated(self, name: str, payload: Json) -> Iterator[Event]:
        yield read_json(b64decode(payload["bytes"]))


class ConverseStream(InvokeStream):
    _open_block: int | None = None

    def _opening(self, payload: bytes) -> bytes:
        found = _CONVERSE_DELTA.match(payload)
        return found[0] if found else b""

    def _translated(self, name: str, payload: Json) -> Iterator[Event]:
        index = payload.get("contentBlockIndex", 0)
        match name, payload:
            case "messageStart", _:
                yield {"type": "message_start", "message": {"model": self._model, "content": []}}
            case "contentBlockStart", {"start": {"toolUse": call}}:
                yield self._start(index, converse.as_block({"toolUse": call | {"input": {}}}))
            case "contentBlockDelta", {"delta": delta}:
                yield from self._delta(index, delta)
            case "contentBlockStop", _:
                self._open_block = None
                yield {"type": "content_block_stop", "index": index}
            case "messageStop", _:
                yield {
                    "type": "message_delta",
                    "delta": {"stop_reason": converse.as_stop_reason(payload["stopReason"])},
                }
            case "metadata", {"usage": usage}:  # It comes last, so the reply is complete only now.
                yield {"type": "message_delta", "delta": {}, "usage": converse.as_usage(usage)}
                yield {"type": "message_stop"}

    def _start(self, index: int, block: Json) -> Event:
        self._open_block = index
        return {"type": "content_block_start", "index": index, "content_block": block}

    def _delta(self, index: int, delta: Json) -> Iterator[Event]:
        empty: Json | None = {"type": "thinking", "thinking": "", "signature": ""}
        match delta:
            case {"text": text}:
                empty, said = {"type": "text", "text": ""}, {"type": "text_delta", "text": text}
            case {"toolUse": {"input": piece}}:
                empty, said = None, {"type": "input_json_delta", "partial_json": piece}
            case {"reasoningContent": {"signature": signature}}:
                said = {"type": "signature_delta", "signature": signature}
            case {"reasoningContent": {"text": text}}:
                said = {"type": "thinking_delta", "thinking": text}
            case {"reasoningContent": {"redactedContent": _}}:
                yield self._start(index, converse.as_block(delta))
                return
            case _:
                return
        if empty and self._open_block != index:
            yield self._start(index, empty)
        yield {"type": "content_block_delta", "index": index, "delta": said}


def _frame_of(event: Event) -> bytes:
    if event["type"] == "error":
        return exception_frame("internalServerException", exception_body(event["error"]["message"]))
    return chunk_frame(restore_surrogates(encode(event)))
