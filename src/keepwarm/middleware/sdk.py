"""Everything that depends on the inside of the `anthropic` SDK."""

import copy
import gc
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import isfinite
from types import CellType
from typing import Any

import httpx2
from anthropic import APIRequest, APIResponse, AsyncAPIResponse, BetaRefusalFallbackMiddleware, omit
from anthropic._utils._json import openapi_dumps
from opentelemetry import trace

from keepwarm.api.codec import decode, encode
from keepwarm.api.profiles import UNKNOWN_PLATFORM
from keepwarm.engine import Call, Refusal, endpoint_of
from keepwarm.settings import Settings

_CLOUD_PLATFORMS = {
    "AnthropicBedrock": "bedrock-invoke",
    "AnthropicBedrockMantle": "bedrock",
    "AnthropicVertex": "vertex",
    "AnthropicFoundry": "foundry",
    "AnthropicAWS": "aws",
    "AnthropicGoogleCloud": "google",
}
_CLOUD_IDENTITY = ("api_key", "aws_access_key", "aws_profile", "project_id", "workspace_id")
_EDIT_THE_BODY = ("bedrock-invoke", "bedrock", "vertex")  # their clients move fields between body, path and headers
_PLAIN = {dict, list, tuple, str, int, float, bool, type(None)}


def client_of(call_next: Callable[..., Any]) -> Any:
    """The end of the chain closes over the client.

    The SDK has no public route to it: a middleware's request has a path but no base URL, and nothing names the cloud.
    """
    while inspect.isfunction(call_next):
        cells = _cells(call_next)
        if "self" in cells and hasattr(client := cells["self"].cell_contents, "base_url"):
            return client
        call_next = cells["call_next"].cell_contents if "call_next" in cells else None  # type: ignore[assignment]
    return None


def _cells(function: Callable[..., Any]) -> dict[str, CellType]:
    if not inspect.isfunction(function):
        return {}
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def without_request(call_next: Callable[[APIRequest], Any]) -> Callable[[APIRequest], Any]:
    """The rest of the chain. The SDK's link to it holds the whole request, which keep-alive must not keep in memory."""
    cells = _cells(call_next)
    return cells["call_next"].cell_contents if cells.keys() == {"call_next", "req"} else call_next


def _cloud_platform(client: Any) -> str | None:
    names = (kind.__name__.removeprefix("Async") for kind in type(client).__mro__)
    return next((_CLOUD_PLATFORMS[name] for name in names if name in _CLOUD_PLATFORMS), None)


def middleware_after(ours: object, client: Any) -> tuple[object, ...] | None:
    """None if the client does not list ours, because another middleware calls it."""
    listed: tuple[object, ...] = client.middleware if client else ()
    return listed[listed.index(ours) + 1 :] if ours in listed else None


def takes_bytes(client: Any, later: tuple[object, ...] | None) -> bool:
    """Whether nothing further down reads the body, so that it need not be decoded and encoded again."""
    return later == () and _cloud_platform(client) not in _EDIT_THE_BODY


def _encoded(body: object) -> bytes:
    """msgspec is far quicker than the SDK's encoder, but would quietly convert what that refuses: NaN, bytes."""
    with suppress(TypeError, ValueError, RecursionError):
        encoded = encode(body)  # first, since it refuses a cycle
        if _is_plain(body):
            return encoded
    return openapi_dumps(body)


def _is_plain(body: object) -> bool:
    level = [body]
    while level:
        kinds = set(map(type, level))
        if kinds - _PLAIN or (float in kinds and not all(isfinite(v) for v in level if type(v) is float)):
            return False
        level = gc.get_referents(*level)  # a whole level in C: items, values, and any keys that are not strings
    return True


def read_call(request: APIRequest, client: Any, later: tuple[object, ...] | None, settings: Settings) -> Call | None:
    endpoint = endpoint_of(request.method, request.url.partition("?")[0])
    if endpoint is None:
        return None
    cloud, readable = _cloud_platform(client), isinstance(request.json, dict)
    by_host = settings.profiles.platform_of(client.base_url.host) if client else UNKNOWN_PLATFORM
    identity = [getattr(client, name, None) for name in _CLOUD_IDENTITY] if cloud else []
    retriers = [other for other in later or () if isinstance(other, BetaRefusalFallbackMiddleware)]
    return Call(
        _encoded(request.json) if readable else b"",
        {name.lower(): value for name, value in request.headers.items() if isinstance(value, str)},
        upstream=str(client.base_url if client else settings.upstream).rstrip("/"),
        platform=cloud or settings.platform or by_host,
        endpoint=endpoint[0],
        model=endpoint[1],
        untouchable=None if readable else "the body was given to the SDK as bytes",
        identity=" ".join(part for part in identity if isinstance(part, str)),
        fallbacks=tuple(entry["model"] for retrier in retriers for entry in retrier._fallbacks),
        is_traced=_is_traced(client),
    )


def _is_traced(client: Any) -> bool:
    """Whether the client's spans are on and go to a provider. OpenTelemetry's stand-in provider drops them."""
    if client is None or not (options := client.open_telemetry)["traces"]["enabled"]:
        return False
    return "tracer_provider" in options or not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def rewritten(request: APIRequest, body: bytes, betas: tuple[str, ...], as_bytes: bool) -> APIRequest:
    """Unlike `APIRequest.copy`, this does not copy the old body."""
    ours: dict[str, Any] = {name.lower(): omit for name in request.headers if name.lower().startswith("keepwarm-")}
    ours |= {"anthropic-beta": ",".join(betas)} if betas else {}
    headers = {name: value for name, value in request.headers.items() if name.lower() not in ours} | ours
    content = {"json_data": None, "content": body} if as_bytes else {"json_data": decode(body)}
    changed = copy.copy(request)
    changed.options = request.options.model_copy(update={"headers": headers, **content})
    return changed


def without_header(request: APIRequest, name: str) -> APIRequest:
    """In any spelling, and whether the call or the client has set it."""
    headers = {each: value for each, value in request.headers.items() if each.lower() != name}
    changed = copy.copy(request)
    changed.options = request.options.model_copy(update={"headers": {**headers, name: omit}})
    return changed


def as_refresh(request: APIRequest) -> APIRequest:
    """The request's address and headers, without its body."""
    bare = copy.copy(request)
    bare.options, bare.stream = request.options.model_copy(update={"json_data": {}}), False
    return bare


def http_of(response: object) -> httpx2.Response | None:
    """None if a later middleware answered with a value of its own, such as a cached message."""
    http = getattr(response, "http_response", response)  # the caller may have asked for the bare response
    return http if isinstance(http, httpx2.Response) else None


def with_body(answer: Any, source: httpx2.Response, body: bytes | httpx2.SyncByteStream) -> Any:
    """The chain's answer, with this decoded body in the place of its own."""
    headers = [(k, v) for k, v in source.headers.raw if k.lower() not in (b"content-encoding", b"content-length")]
    response = partial(httpx2.Response, headers=headers, request=source.request, extensions=source.extensions)
    if not isinstance(body, bytes):
        http = response(source.status_code, stream=body)
    else:
        http = response(source.status_code, content=body)
        with suppress(RuntimeError):  # A mocked response has no duration.
            http.elapsed = source.elapsed
    if answer is source:
        return http
    answer.http_response = http
    return answer


def refusal_response(refusal: Refusal, request: APIRequest, client: Any, *, is_async: bool) -> Any:
    """As if the API had answered, so that the SDK retries, or falls back from threads, as it would then."""
    sent = httpx2.Request(request.method, httpx2.URL(str(client.base_url) if client else "").join(request.url))
    raw = httpx2.Response(refusal.status, headers=refusal.headers, content=refusal.body, request=sent)
    kind = AsyncAPIResponse if is_async else APIResponse
    return kind(raw=raw, cast_to=request.cast_to, client=client, stream=False, stream_cls=None, options=request.options)
