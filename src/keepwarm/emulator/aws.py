"""What Bedrock puts around the model: its errors, its check of signatures, and the Converse format."""

import re
from collections.abc import Iterator, Mapping
from hashlib import sha256
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Struct

from keepwarm.api.prompt import Json
from keepwarm.bedrock import converse, errors, frames
from keepwarm.bedrock.routes import ModelRoute
from keepwarm.emulator import wire
from keepwarm.emulator.call import ApiError, Exchange
from keepwarm.emulator.shapes import shaped
from keepwarm.emulator.wire import Response

_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(?P<key>[^/]+)/\d+/(?P<region>[^/]+)/(?P<service>[^/]+)/aws4_request,\s*"
    r"SignedHeaders=(?P<headers>[^,]+),\s*Signature=(?P<signature>\w+)"
)
_STOP_REASONS = {"refusal": "content_filtered"}
_encode = msgspec.json.encode


class _Payload(Struct):
    body: bytes


class _Counted(Struct, rename="camel"):
    invoke_model: _Payload | None = None
    converse: Json | None = None


class _Count(Struct):
    input: _Counted


def check_signature(entry: Exchange, body: bytes, secrets: Mapping[str, str]) -> None:
    """Sign the request again with botocore, as it arrived. Like AWS, a refusal quotes what was signed."""
    authorization = entry.headers.get("authorization", "")
    if not (secrets and authorization.startswith("AWS4-")):
        return
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    claim = _AUTHORIZATION.fullmatch(authorization)
    if not claim or claim["key"] not in secrets:
        raise _denied("UnrecognizedClientException", "The security token included in the request is invalid.")
    signed = {name: entry.headers.get(name, "") for name in claim["headers"].split(";")}
    request = AWSRequest(entry.method, f"https://{entry.headers.get('host')}{entry.path}", signed, body)
    request.context["timestamp"] = entry.headers.get("x-amz-date", "")
    signer = SigV4Auth(Credentials(claim["key"], secrets[claim["key"]]), claim["service"], claim["region"])
    canonical = signer.canonical_request(request)
    expected = signer.signature(signer.string_to_sign(request, canonical), request)
    has_the_claimed_body = signed.get("x-amz-content-sha256") in (None, sha256(body).hexdigest())
    if expected != claim["signature"] or not has_the_claimed_body:
        words = "The request signature we calculated does not match the signature you provided."
        raise _denied("InvalidSignatureException", f"{words} The Canonical String should have been\n'{canonical}'")


def _denied(name: str, message: str) -> ApiError:
    return ApiError(message, status=403, headers={errors.TYPE_HEADER: name})


def error_response(error: ApiError) -> Response:
    status = 503 if error.status == 529 else error.status
    headers = {errors.TYPE_HEADER: errors.exception_name(status), **error.headers}
    return wire.respond([errors.exception_body(error.message)], "application/json", status, headers)


def route(to: ModelRoute, body: Any) -> wire.Route:
    is_converse = to.is_converse
    if to.counts:
        counted = shaped(body, _Count).input
        is_converse = counted.invoke_model is None
        body = wire.decode(counted.invoke_model.body) if counted.invoke_model else counted.converse
    request = _converse_request(shaped(body, dict)) if is_converse else shaped(body, dict)
    return wire.Route({**request, "model": to.model, "stream": to.is_streamed}, to.counts, cloud=True, bedrock=to)


def _converse_request(body: Json) -> Json:
    """In the Messages format, once it has passed the checks that are Converse's own."""
    try:
        request = converse.as_request(body)
        blocks = [block for message in body["messages"] for block in message["content"]]
        limit = (body.get("inferenceConfig") or {}).get("maxTokens", 1)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ApiError(f"Malformed input request: {error}") from error
    if limit == 0:
        raise ApiError("inferenceConfig.maxTokens: Member must have value greater than or equal to 1")
    if "toolConfig" in body and not body["toolConfig"].get("tools"):
        raise ApiError("toolConfig.tools: Member must have length greater than or equal to 1")
    if "toolConfig" not in body and any(block.keys() & {"toolUse", "toolResult"} for block in blocks):
        raise ApiError("The toolConfig field must be defined when using toolUse and toolResult content blocks.")
    for before, block in pairwise(blocks):
        if "cachePoint" in block and before.get("document", {"format": "pdf"}).get("format") != "pdf":
            raise ApiError("A cachePoint cannot follow a document that is not a PDF.")
    return request


def converse_reply(message: Json) -> Json:
    return {
        "output": {"message": {"role": "assistant", "content": [*map(_block, message["content"])]}},
        "stopReason": _STOP_REASONS.get(message["stop_reason"], message["stop_reason"]),
        "usage": _usage(message["usage"]),
        "metrics": {"latencyMs": 0},
    }


def _block(block: Json) -> Json:
    match block["type"]:
        case "tool_use":
            return {"toolUse": {"toolUseId": block["id"], "name": block["name"], "input": block["input"]}}
        case "thinking":
            return {"reasoningContent": {"reasoningText": {"text": block["thinking"], "signature": block["signature"]}}}
        case "redacted_thinking":
            return {"reasoningContent": {"redactedContent": block["data"]}}
    return {"text": block.get("text", "")}


def _usage(usage: Json) -> Json:
    counts = {
        "inputTokens": usage["input_tokens"],
        "outputTokens": usage["output_tokens"],
        "cacheReadInputTokens": usage["cache_read_input_tokens"],
        "cacheWriteInputTokens": usage["cache_creation_input_tokens"],
    }
    written = {ttl: usage["cache_creation"][f"ephemeral_{ttl}_input_tokens"] for ttl in ("1h", "5m")}
    details = [{"ttl": ttl, "inputTokens": tokens} for ttl, tokens in written.items() if tokens]
    return counts | {"totalTokens": sum(counts.values())} | ({"cacheDetails": details} if details else {})


def stream_frames(events: Iterator[Json], message: Json, failure: ApiError | None, *, is_converse: bool) -> list[bytes]:
    """The frames of a stream, from the Messages API's events."""
    said = [event for event in events if event["type"] != "error"]
    if is_converse:
        named = [pair for event in said for pair in _converse_events(event, message)]
        chunks = [frames.event_frame(name, _encode(payload)) for name, payload in named]
    else:
        chunks = [frames.chunk_frame(_encode(event)) for event in said]
    if failure:
        name = errors.exception_name(failure.status)
        chunks.append(frames.exception_frame(name, errors.exception_body(failure.message)))
    return chunks


def _converse_events(event: Json, message: Json) -> Iterator[tuple[str, Any]]:
    """Only a tool call has an event for its start, and the usage comes after the message's end."""
    at = {"contentBlockIndex": event.get("index")}
    match event:
        case {"type": "message_start"}:
            yield "messageStart", {"role": "assistant"}
        case {"content_block": {"type": "tool_use", "id": call, "name": name}}:
            yield "contentBlockStart", at | {"start": {"toolUse": {"toolUseId": call, "name": name}}}
        case {"content_block": {"type": "redacted_thinking", "data": data}}:
            yield "contentBlockDelta", at | {"delta": {"reasoningContent": {"redactedContent": data}}}
        case {"delta": {"text": text}}:
            yield "contentBlockDelta", at | {"delta": {"text": text}}
        case {"delta": {"partial_json": piece}}:
            yield "contentBlockDelta", at | {"delta": {"toolUse": {"input": piece}}}
        case {"delta": {"thinking": text}}:
            yield "contentBlockDelta", at | {"delta": {"reasoningContent": {"text": text}}}
        case {"delta": {"signature": signature}}:
            yield "contentBlockDelta", at | {"delta": {"reasoningContent": {"signature": signature}}}
        case {"type": "content_block_stop"}:
            yield "contentBlockStop", at
        case {"type": "message_stop"}:
            reply = converse_reply(message)
            yield "messageStop", {"stopReason": reply["stopReason"]}
            yield "metadata", {"usage": reply["usage"], "metrics": reply["metrics"]}
