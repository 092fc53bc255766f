"""Logged requests: JSON Lines with or without responses, HAR entries, and bare bodies."""

import base64
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Raw

from keepwarm.analysis.explain.files import repaired
from keepwarm.analysis.explain.prompts import MALFORMED
from keepwarm.analysis.explain.report import Damage
from keepwarm.api.codec import decode, encode, fields_of, items_of
from keepwarm.api.events import read_json
from keepwarm.bedrock import converse
from keepwarm.labels import BadLabels, read_labels
from keepwarm.stage.call import LABELS_HEADER, endpoint_of

_TIME_KEYS = ("ts", "timestamp", "startedDateTime", "started", "time")
_MILLISECONDS_FROM = 1e11
_LAST_SECOND = 253_402_300_799  # of the year 9999


@dataclass(slots=True)
class Logged:
    """One call to the Messages API."""

    body: bytes
    headers: dict[str, str] = field(default_factory=dict)
    started: float | None = None
    status: int | None = None  # None if no response was logged
    reply: bytes = b""  # JSON or server-sent events
    host: str = ""
    model: str | None = None  # if the path names it
    platform: str | None = None  # if the host does not tell
    source: str = ""
    line: int = 0
    bare: bool = False  # the record was the body and nothing else

    @property
    def labels(self) -> dict[str, str] | None:
        try:
            return read_labels(self.headers.get(LABELS_HEADER, "")) or None
        except BadLabels:
            return None


class _Unexplainable(Exception):
    """A record is whole, but does not hold a request to the Messages API. The message says why."""


def read_log(records: Iterable[bytes], damage: Damage) -> list[Logged]:
    """Calls to other paths, token counts among them, are left out."""
    found = []
    for line, record in enumerate(records, 1):
        try:
            if record.strip() and (logged := _read_record(repaired(record))):
                logged.source, logged.line = damage.path, line
                found.append(logged)
        except _Unexplainable as why:
            damage.note(line, str(why))
        except MALFORMED:
            damage.note(line)
    return found


def _read_record(record: bytes) -> Logged | None:
    outer = fields_of(record)
    if "messages" in outer:
        return Logged(record, bare=True)
    if "modelId" in outer and "input" in outer:
        return _read_invocation(outer)
    request = fields_of(outer["request"]) if "request" in outer else outer
    url = urlsplit(_value(request, "url") or _value(request, "path") or "/v1/messages")
    endpoint = endpoint_of(_value(request, "method") or "POST", url.path)
    if endpoint is None or endpoint[0] != "messages":
        return None
    if "messages" in request:
        body = bytes(outer["request"])
    else:
        body = _har_text(request["postData"]) if "postData" in request else _unquoted(request["body"])
    logged = Logged(body, _headers(_value(request, "headers") or {}), model=endpoint[1])
    logged.host = url.hostname or logged.headers.get("host", "")
    logged.started = next(
        (_seconds(v) for at in (outer, request) for k in _TIME_KEYS if (v := _value(at, k)) is not None), None
    )
    if outer.get("response", Raw(b"null")) != Raw(b"null"):
        logged.status, logged.reply = _read_response(outer["response"])
    return logged


def _read_invocation(record: dict[str, Raw]) -> Logged | None:
    """A line of Bedrock's model invocation log. Other makers' models are left out."""
    model, sent = _value(record, "modelId"), fields_of(record["input"])
    is_converse = (_value(record, "operation") or "").startswith("Converse")
    if "inputBodyJson" not in sent:
        raise _Unexplainable("Bedrock put the request in S3 (inputBodyS3Path), or did not log it")
    body = _unquoted(sent["inputBodyJson"])
    if "anthropic_version" not in fields_of(body) and "claude" not in model:
        return None
    body = encode(converse.as_request(decode(body))) if is_converse else body
    headers = _headers({"anthropic-beta": _value(fields_of(body), "anthropic_beta") or []})
    logged = Logged(body, headers, _seconds(_value(record, "timestamp")), model=model)
    logged.host = f"bedrock-runtime.{_value(record, 'region') or 'us-east-1'}.amazonaws.com"
    logged.platform = "bedrock-converse" if is_converse else None
    output = fields_of(record["output"]) if _value(record, "output") else {}
    if _value(record, "errorCode"):
        logged.status = 500  # The log has neither the status nor the words.
    elif reply := output.get("outputBodyJson"):
        logged.status, logged.reply = 200, _unquoted(reply)
        if is_converse:
            logged.reply = encode(converse.as_reply(decode(logged.reply)))
        elif logged.reply.startswith(b"["):
            logged.reply = b"".join(b"data: %b\n\n" % encode(decode(event)) for event in items_of(logged.reply))
    return logged


def _read_response(source: Raw) -> tuple[int, bytes]:
    response = fields_of(source)
    if "usage" in response or "error" in response:
        return 200 if "usage" in response else 400, bytes(source)
    if "content" in response:
        body = _har_text(response["content"])
    else:
        body = _unquoted(response.get("body") or response.get("body_raw") or Raw(b'""'))
    if status := response.get("status") or response.get("status_code"):
        return msgspec.json.decode(status, type=int, strict=False), body
    said = read_json(body)
    return 400 if isinstance(said, dict) and said.get("error") else 200, body


def _value(fields: dict[str, Raw], key: str) -> Any:
    return decode(fields[key]) if key in fields else None


def _unquoted(value: Raw) -> bytes:
    """A body is logged as JSON, or as a string of it."""
    return repaired(decode(value).encode()) if memoryview(value)[0] == ord('"') else bytes(value)


def _har_text(content: Raw) -> bytes:
    fields = decode(content)
    text = fields.get("text") or ""
    return repaired(base64.b64decode(text) if fields.get("encoding") == "base64" else text.encode())


def _headers(logged: Any) -> dict[str, str]:
    pairs = (
        logged.items()
        if isinstance(logged, dict)
        else [(h["name"], h["value"]) if isinstance(h, dict) else h for h in logged]
    )
    headers: dict[str, str] = {}
    for name, value in pairs:
        earlier = [headers[name.lower()]] if name.lower() in headers else []
        headers[name.lower()] = ",".join(map(str, earlier + (value if isinstance(value, list) else [value])))
    return headers


def _seconds(value: Any) -> float | None:
    """A time that cannot be read counts as none."""
    try:
        seconds = datetime.fromisoformat(value).timestamp() if "-" in str(value) else float(value)
    except (ValueError, TypeError, OverflowError, OSError):
        return None
    seconds = seconds / 1000 if seconds > _MILLISECONDS_FROM else seconds
    return seconds if 0 <= seconds <= _LAST_SECOND else None
