"""Bytes in and out: credentials, paths, bodies and server-sent events."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from keepwarm.api.prompt import Json
from keepwarm.bedrock.routes import ModelRoute
from keepwarm.emulator.call import ApiError, new_id
from keepwarm.emulator.shapes import shaped

_VERTEX = re.compile(r".*/publishers/anthropic/models/(?P<model>.+):(?:rawPredict|streamRawPredict)")
_SIGV4_KEY = re.compile(r"Credential=([^/]+)")
_DELTA_CHARACTERS = 64
_EARLY_USAGE = ("cache_creation", "service_tier", "inference_geo", "speed")  # in `message_start` alone
_LATE_USAGE = ("server_tool_use", "iterations")  # in `message_delta` alone
_encode = msgspec.json.encode


class Response(Struct):
    status: int
    headers: dict[str, str]
    chunks: list[bytes]  # one for each event of a stream
    pause_seconds: float = 0  # between the headers and the first chunk

    @property
    def body(self) -> bytes:
        return b"".join(self.chunks)

    def json(self) -> Any:
        return msgspec.json.decode(self.body)


class Route(Struct):
    """A request for a message or a count, turned into the Claude API's shape."""

    request: Any
    counts: bool = False
    cloud: bool = False
    bedrock: ModelRoute | None = None


def decode(raw: bytes) -> Any:
    try:
        return msgspec.json.decode(raw)
    except ValueError as error:
        raise ApiError(f"The request body is not valid JSON: {error}") from error


def route(path: str, body: Any) -> Route | None:
    if path.endswith(("/v1/messages", "/v1/messages/count_tokens")):
        return Route(body, counts=path.endswith("count_tokens"))
    if match := _VERTEX.fullmatch(path):
        counts = match["model"] == "count-tokens"
        return Route(body if counts else {**shaped(body, dict), "model": match["model"]}, counts, cloud=True)
    return None


def credential(headers: Mapping[str, str]) -> str:
    """What tells one workspace from another. A SigV4 signature changes with each request, but its key does not."""
    authorization = headers.get("authorization", "")
    signed = _SIGV4_KEY.search(authorization)
    token = signed[1] if signed else authorization.removeprefix("Bearer").strip()
    return headers.get("x-api-key") or headers.get("api-key") or token


def betas_of(headers: Mapping[str, str], request: Any) -> frozenset[str]:
    in_body = request.get("anthropic_beta") if isinstance(request, dict) else None
    values = headers.get("anthropic-beta", "").split(",") + shaped(in_body or [], list[str], "anthropic_beta")
    return frozenset(value.strip() for value in values) - {""}


def respond(chunks: list[bytes], kind: str, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(status, {"content-type": kind, "request-id": new_id("req"), **(headers or {})}, chunks)


def json_response(value: Any, headers: Mapping[str, str] | None = None) -> Response:
    return respond([_encode(value)], "application/json", headers=headers)


def error_response(error: ApiError) -> Response:
    response = respond([], "application/json", error.status, error.headers)
    response.chunks.append(_encode({**error.envelope(), "request_id": response.headers["request-id"]}))
    return response


def stream_response(events: Iterator[Json], headers: Mapping[str, str]) -> Response:
    chunks = [b"event: %s\ndata: %s\n\n" % (event["type"].encode(), _encode(event)) for event in events]
    return respond(chunks, "text/event-stream; charset=utf-8", headers=headers)


def events(message: Json, first_pass: Json, failure: ApiError | None) -> Iterator[Json]:
    """A stream opens with the usage of the first pass over the prompt, and closes with the sum of all."""
    early = {key: value for key, value in message["usage"].items() if key not in _LATE_USAGE} | first_pass
    usage = {key: value for key, value in message["usage"].items() if key not in _EARLY_USAGE}
    opening: Json = {**message, "content": [], "stop_reason": None, "usage": {**early, "output_tokens": 1}}
    details = opening.pop("stop_details", None)
    yield {"type": "message_start", "message": opening}
    yield {"type": "ping"}
    for index, block in enumerate(message["content"]):
        start, deltas = _split(block)
        yield {"type": "content_block_start", "index": index, "content_block": {**block, **start}}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    if failure:
        yield failure.envelope()
        return
    # The transformations are final at the start, unless another model took over.
    fell_back = any(block["type"] == "fallback" for block in message["content"])
    late_keys = ("context_management", "input_transformations") if fell_back else ("context_management",)
    late: Json = {key: message[key] for key in late_keys if key in message}
    delta = {"stop_reason": message["stop_reason"], "stop_sequence": None} | (
        {"stop_details": details} if details else {}
    )
    yield {"type": "message_delta", "delta": delta, "usage": usage, **late}
    yield {"type": "message_stop"}


def _split(block: Json) -> tuple[Json, list[Json]]:
    """The fields that a block starts empty, and the deltas that fill them."""
    kind = block["type"]
    if kind == "text":
        return {"text": ""}, _pieces("text_delta", "text", block["text"])
    if kind == "thinking":
        deltas = _pieces("thinking_delta", "thinking", block["thinking"])
        return {"thinking": "", "signature": ""}, [
            *deltas,
            {"type": "signature_delta", "signature": block["signature"]},
        ]
    if kind in ("tool_use", "server_tool_use", "mcp_tool_use"):
        deltas = _pieces("input_json_delta", "partial_json", _encode(block["input"]).decode())
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": ""}, *deltas]
    if kind == "compaction" and not block.get("signature"):
        whole = {key: block.get(key) for key in ("content", "encrypted_content")}
        return {"content": None}, [{"type": "compaction_delta", **whole}]
    return {}, []


def _pieces(kind: str, field: str, text: str) -> list[Json]:
    return [{"type": kind, field: text[at : at + _DELTA_CHARACTERS]} for at in range(0, len(text), _DELTA_CHARACTERS)]
