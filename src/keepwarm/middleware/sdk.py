"""Everything that depends on the inside of the `anthropic` SDK."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import httpx2
from anthropic import APIRequest
from anthropic._utils._json import openapi_dumps

from keepwarm.core.codec import decode
from keepwarm.core.profiles import UNKNOWN_PLATFORM
from keepwarm.pipeline import Call, Refusal, endpoint_of
from keepwarm.settings import Settings

_CLOUD_PLATFORMS = {
    "AnthropicBedrock": "bedrock-invoke",
    "AnthropicBedrockMantle": "bedrock",
    "AnthropicVertex": "vertex",
    "AnthropicFoundry": "foundry",
    "AnthropicAWS": "aws",
    "AnthropicGoogleCloud": "google",
}
_CLOUD_IDENTITY = ("aws_access_key", "aws_profile", "project_id", "workspace_id")
_EDIT_THE_BODY = ("bedrock-invoke", "vertex")  # their clients move the model into the path


def client_of(call_next: Callable[..., Any]) -> Any:
    """The SDK does not hand middleware its client, but the end of the chain closes over it."""
    while inspect.isfunction(call_next):
        cells = dict(zip(call_next.__code__.co_freevars, call_next.__closure__ or (), strict=True))
        if "self" in cells and hasattr(client := cells["self"].cell_contents, "base_url"):
            return client
        call_next = cells["call_next"].cell_contents if "call_next" in cells else None  # type: ignore[assignment]
    return None


def _cloud_platform(client: Any) -> str | None:
    names = (kind.__name__.removeprefix("Async") for kind in type(client).__mro__)
    return next((_CLOUD_PLATFORMS[name] for name in names if name in _CLOUD_PLATFORMS), None)


def read_call(request: APIRequest, client: Any, settings: Settings) -> Call | None:
    endpoint = endpoint_of(request.method, request.url.partition("?")[0])
    if endpoint is None or not isinstance(request.json, dict):
        return None
    headers = {name.lower(): value for name, value in request.headers.items() if isinstance(value, str)}
    by_host = settings.profiles.platform_of(client.base_url.host) if client else UNKNOWN_PLATFORM
    return Call(
        openapi_dumps(request.json),
        headers,
        upstream=str(client.base_url if client else settings.upstream).rstrip("/"),
        platform=_cloud_platform(client) or settings.platform or by_host,
        endpoint=endpoint[0],
        identity=" ".join(value for name in _CLOUD_IDENTITY if isinstance(value := getattr(client, name, None), str)),
    )


def rewritten(request: APIRequest, client: Any, last: bool, body: bytes, betas: tuple[str, ...]) -> APIRequest:
    """Unlike `APIRequest.copy`, this does not copy the old body, and it hands the new one over ready to send."""
    options = request.options.model_copy()
    headers = {name: value for name, value in request.headers.items() if not name.lower().startswith("keepwarm-side")}
    if betas:
        headers = {name: value for name, value in headers.items() if name.lower() != "anthropic-beta"}
        headers["anthropic-beta"] = ",".join(betas)
    options.headers = headers
    if last and _cloud_platform(client) not in _EDIT_THE_BODY and "thread" not in request.json:  # type: ignore[operator]
        options.json_data, options.content = None, body
    else:
        options.json_data = decode(body)
    changed = copy.copy(request)
    changed.options = options
    return changed


def as_refresh(request: APIRequest) -> APIRequest:
    """The request's address and headers, without its body."""
    bare = copy.copy(request)
    bare.options, bare.stream = request.options.model_copy(update={"json_data": {}}), False
    return bare


def refusal_response(refusal: Refusal, request: APIRequest, client: Any, kind: type[Any]) -> Any:
    """As if the API had answered, so that the SDK retries, or falls back from threads, as it would then."""
    sent = httpx2.Request(request.method, httpx2.URL(str(client.base_url) if client else "").join(request.url))
    raw = httpx2.Response(refusal.status, headers=refusal.headers, content=refusal.body, request=sent)
    return kind(raw=raw, cast_to=request.cast_to, client=client, stream=False, stream_cls=None, options=request.options)
