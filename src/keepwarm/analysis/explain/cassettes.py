"""VCR cassettes, from Python or Ruby, rewritten as the records of a request log."""

import base64
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2
import yaml

from keepwarm.api.codec import encode

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_DAMAGED = b"?"  # No reader takes this, so it is counted as damage.


def cassette_records(text: bytes) -> Iterator[bytes]:
    """JSON is YAML too, so this reads either."""
    try:
        cassette = yaml.load(text, _Loader)
        interactions = [*(cassette.get("interactions") or cassette.get("http_interactions") or ())]
    except (yaml.YAMLError, AttributeError, TypeError, ValueError):
        yield _DAMAGED
        return
    for interaction in interactions:
        try:
            yield _record(interaction)
        except (LookupError, AttributeError, TypeError, ValueError, httpx2.DecodingError):
            yield _DAMAGED


def _record(interaction: dict[str, Any]) -> bytes:
    request, response = interaction["request"], interaction["response"]
    sent = {"method": request["method"], "url": request["uri"], "headers": _headers(request), "body": _body(request)}
    status = response["status"]["code"] if "status" in response else response["status_code"]
    date = interaction.get("recorded_at") or _headers(response).get("date")
    started = parsedate_to_datetime(date).timestamp() if date else None
    return encode({"ts": started, "request": sent, "response": {"status": status, "body": _body(response)}})


def _headers(message: dict[str, Any]) -> dict[str, str]:
    listed = (message.get("headers") or {}).items()
    return {name.lower(): ",".join(map(str, value)) if type(value) is list else str(value) for name, value in listed}


def _body(message: dict[str, Any]) -> Any:
    if "parsed_body" in message:
        return message["parsed_body"]
    body = message.get("body") or message.get("content") or ""
    if isinstance(body, dict):
        body = base64.b64decode(body["base64_string"]) if "base64_string" in body else body["string"]
    if isinstance(body, bytes):
        encoding = {"content-encoding": _headers(message).get("content-encoding", "identity")}
        return httpx2.Response(200, headers=encoding, content=body).text
    return body
