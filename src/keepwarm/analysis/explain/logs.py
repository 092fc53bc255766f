"""Logged requests. Whatever wrote the record, and in whichever format, it is read as a call to the Messages API."""

import re
from base64 import b64decode
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from importlib.util import find_spec
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx2
from msgspec import Raw

from keepwarm.analysis.explain import chat
from keepwarm.analysis.explain.report import Damage
from keepwarm.analysis.explain.values import MALFORMED_RECORD, known_model, repaired, seconds, with_whole_counts
from keepwarm.api.codec import decode, encode, fields_of
from keepwarm.api.errors import error_body
from keepwarm.api.events import read_json, write_event
from keepwarm.api.profiles import Profiles
from keepwarm.bedrock import converse
from keepwarm.bedrock.driver import CONVERSE_PLATFORM, INVOKE_PLATFORM
from keepwarm.bedrock.replies import ConverseStream, InvokeStream, as_whole
from keepwarm.bedrock.routes import ModelRoute, route_of
from keepwarm.labels import BadLabels, read_labels
from keepwarm.stage.call import LABELS_HEADER, endpoint_of

_Fields = dict[str, Raw]
_NULL = Raw(b"null")
_TIME_KEYS = ("ts", "timestamp", "startedDateTime", "started", "time", "startTime", "recorded_at")
_BODY_KEYS = ("parsed_body", "postData", "body", "body_raw", "content")
_GUARDRAIL_ACTED = re.compile(rb'guardrailAction"\s*:\s*"INTERVENED"|"stop_reason"\s*:\s*"guardrail_intervened"')
_SOME_INPUT = re.compile(rb'(?:input_tokens|inputTokenCount)"\s*:\s*[1-9]')


@dataclass(slots=True)
class Logged:
    """One call to the Messages API."""

    body: bytes
    headers: dict[str, str] = field(default_factory=dict)
    started: float | None = None
    status: int | None = None  # None if no response was logged
    reply: bytes = b""  # JSON or server-sent events
    host: str = ""
    model: str | None = None  # it outranks the body's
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


def read_log(records: Iterable[bytes], damage: Damage, profiles: Profiles) -> list[Logged]:
    """Calls to other makers' models and to other paths, token counts among them, are left out."""
    found = []
    for line, record in enumerate(records, 1):
        try:
            if record.strip() and (logged := _read_record(repaired(record))):
                logged.source, logged.line = damage.path, line
                model = logged.model or _value(fields_of(logged.body), "model")
                logged.model = model and known_model(model, profiles)
                found.append(logged)
        except _Unexplainable as why:
            damage.note(line, str(why))
        except (*MALFORMED_RECORD, httpx2.DecodingError):
            damage.note(line)
    return found


def _read_record(record: bytes) -> Logged | None:
    if record.startswith(b"["):  # CloudWatch's query results list each row's fields.
        record = encode({each["field"]: each["value"] for each in decode(record)})
    fields = fields_of(record)
    if "messages" in fields and fields.keys() & {"call_type", "model_parameters", "proxy_server_request"}:
        return _read_litellm(fields)
    if "modelId" in fields and "input" in fields:
        return _read_invocation(fields)
    if fields.keys() & {"request", "body", "messages"}:
        return _read_exchange(fields, record)
    return _read_record(_unwrapped(fields.get("@message") or fields["message"]))


def _read_exchange(outer: _Fields, record: bytes) -> Logged | None:
    """A request and perhaps its response, as HAR files, cassettes and home-made logs have them."""
    source = bytes(outer["request"]) if "request" in outer else record
    request = fields_of(source) if "request" in outer else outer
    url = urlsplit(_value(request, "url", "uri", "path") or "/v1/messages")
    endpoint, route = endpoint_of("POST", url.path), route_of(unquote(url.path))
    is_chat = url.path.endswith("/chat/completions")
    asks_a_model = is_chat or (route and not route.counts) or (endpoint and endpoint[0] == "messages")
    if not asks_a_model or (_value(request, "method") or "POST").upper() != "POST":
        return None

    logged = Logged(source if "messages" in request else _body(request), _headers(request))
    logged.bare = "messages" in outer and "response" not in outer
    logged.host = url.hostname or logged.headers.get("host", "")
    logged.model = endpoint[1] if endpoint else None
    moment = _value(outer, *_TIME_KEYS) or _value(request, *_TIME_KEYS)
    if outer.get("response", _NULL) != _NULL:
        logged.status, logged.reply, date = _read_response(_unwrapped(outer["response"]))
        moment = date if moment is None else moment
    logged.started = _started(moment)
    if "modelId" in request and not route:  # These are the arguments of boto3's `converse`.
        route = ModelRoute(_value(request, "modelId"), "converse")
    return _from_bedrock(logged, route) if route else _from_chat(logged, is_chat=is_chat)


def _read_response(source: bytes) -> tuple[int, bytes, str | None]:
    """Its status, body and date."""
    response = fields_of(source)
    is_only_the_body = response.keys() & {"usage", "error", "choices"}
    body = source if is_only_the_body else _body(response)
    status = _value(response, "status", "status_code")
    if not status or is_only_the_body:
        said = read_json(body)
        status = 400 if isinstance(said, dict) and said.get("error") else 200
    return int(status["code"] if isinstance(status, dict) else status), body, _headers(response).get("date")


def _read_litellm(record: _Fields) -> Logged | None:
    """What LiteLLM hands to its logging callbacks, or a row of its spend log."""
    is_from_its_own_cache = _value(record, "cache_hit") in (True, "True")
    if is_from_its_own_cache or not re.search(
        "completion|anthropic_messages", _value(record, "call_type") or "completion"
    ):
        return None
    body = _json(record, "model_parameters") or _json(record, "proxy_server_request") or {}
    body |= {"model": _value(record, "model"), "messages": body.get("messages") or _json(record, "messages")}
    if not body["messages"] or b'"redacted-by-litellm"' in bytes(record["messages"]):
        raise _Unexplainable("LiteLLM was set not to log messages")
    logged = Logged(encode(body), started=_started(_value(record, "startTime")), status=200)
    logged.host = urlsplit(_value(record, "api_base") or "").hostname or ""
    logged.reply = _unwrapped(record.get("response", _NULL))
    if _value(record, "status") == "failure":
        code = str((_value(record, "error_information") or {}).get("error_code"))
        logged.status = int(code) if code.isdecimal() else 500
        logged.reply = error_body(logged.status, _value(record, "error_str") or "")
    return _from_chat(logged, is_chat=True)


def _read_invocation(record: _Fields) -> Logged | None:
    """A line of Bedrock's model invocation log."""
    sent, output = fields_of(record["input"]), _value(record, "output") or {}
    if "inputBodyJson" not in sent:
        raise _Unexplainable("Bedrock put the request in S3 (inputBodyS3Path), or did not log it")
    logged = Logged(_unwrapped(sent["inputBodyJson"]), started=_started(_value(record, "timestamp")))
    logged.host = f"bedrock-runtime.{_value(record, 'region') or 'us-east-1'}.amazonaws.com"
    if _value(record, "errorCode"):
        logged.status = 500  # The log has neither the status nor the words.
    elif reply := output.get("outputBodyJson"):
        reply = decode(reply) if isinstance(reply, str) else reply
        logged.status = 200
        logged.reply = b"".join(map(write_event, reply)) if isinstance(reply, list) else encode(reply)
    is_converse = (_value(record, "operation") or "").startswith("Converse")
    return _from_bedrock(logged, ModelRoute(_value(record, "modelId"), "converse" if is_converse else "invoke"))


def _from_bedrock(logged: Logged, route: ModelRoute) -> Logged | None:
    if "claude" not in route.model and "anthropic_version" not in fields_of(logged.body):
        return None
    logged.model, logged.platform = route.model, CONVERSE_PLATFORM if route.is_converse else INVOKE_PLATFORM
    if route.is_converse:
        logged.body = encode(converse.as_request(decode(logged.body)))
    if route.is_streamed and logged.status == 200:
        if not find_spec("botocore"):
            raise _Unexplainable("Bedrock's streams need an extra: pip install 'keepwarm[aws]'")
        logged.reply = (ConverseStream if route.is_converse else InvokeStream)(route, needs_all=True).read(logged.reply)
    elif logged.status:
        logged.reply = as_whole(route, logged.status, with_whole_counts(logged.reply))
    if _GUARDRAIL_ACTED.search(logged.reply) and not _SOME_INPUT.search(logged.reply):
        logged.status, logged.reply = 403, b""  # The model never saw it, so it is as free as any refusal.
    return logged


def _from_chat(logged: Logged, *, is_chat: bool) -> Logged | None:
    """A call in the Messages format is left as it is."""
    logged.reply = with_whole_counts(repaired(logged.reply))
    reply = chat.as_reply(logged.reply) if b'"choices"' in logged.reply else None
    if not (is_chat or reply or chat.is_chat(logged.body)):
        return logged
    body = chat.as_request(decode(logged.body))
    # A proxy's own name for a model may say nothing, and then its reply may have the real one.
    names = [name for name in (body["model"], (reply or {}).get("model", "")) if "claude" in name.lower()]
    if not names:
        return None
    logged.body, logged.model, logged.reply = encode(body), names[0], encode(reply) if reply else logged.reply
    return logged


def _value(fields: _Fields, *keys: str) -> Any:
    """Under the first of these keys that has one."""
    return next((decode(fields[key]) for key in keys if fields.get(key, _NULL) != _NULL), None)


def _json(fields: _Fields, key: str) -> Any:
    return decode(_unwrapped(fields.get(key, _NULL)) or b"null")


def _body(message: _Fields) -> bytes:
    values = (message[key] for key in _BODY_KEYS if message.get(key, _NULL) != _NULL)
    return _unwrapped(next(values, Raw(b'""')), _headers(message).get("content-encoding", "identity"))


def _unwrapped(value: Raw, encoding: str = "identity") -> bytes:
    """A body is logged as JSON, as a string of it, or in the wrapping of a HAR file or a cassette."""
    if memoryview(value)[0] == ord('"'):
        return repaired(decode(value).encode())
    wrapping = fields_of(value) if memoryview(value)[0] == ord("{") else {}
    if "base64_string" in wrapping:
        packed = b64decode(_value(wrapping, "base64_string"))
        return httpx2.Response(200, headers={"content-encoding": encoding}, content=packed).content
    if _value(wrapping, "encoding") == "base64":
        return b64decode(_value(wrapping, "text") or "")
    inner = wrapping.get("string") or wrapping.get("text")
    return _unwrapped(inner, encoding) if inner else bytes(value)


def _headers(message: _Fields) -> dict[str, str]:
    listed = _value(message, "headers") or {}
    pairs = listed.items() if isinstance(listed, dict) else listed
    headers: dict[str, list[Any]] = {}
    for pair in pairs:
        name, value = (pair["name"], pair["value"]) if isinstance(pair, dict) else pair
        headers.setdefault(name.lower(), []).extend(value if isinstance(value, list) else [value])
    return {name: ",".join(map(str, values)) for name, values in headers.items()}


def _started(moment: Any) -> float | None:
    with suppress(*MALFORMED_RECORD, OverflowError):
        return parsedate_to_datetime(moment).timestamp()
    return seconds(moment)
