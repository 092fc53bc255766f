"""The emulator's HTTP paths, without the sockets."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import unquote

import msgspec
from msgspec import Meta, Struct

from keepwarm.api.limits import MAX_BATCH_BYTES, MAX_BODY_BYTES
from keepwarm.api.profiles import Profiles
from keepwarm.api.prompt import Json
from keepwarm.bedrock import frames
from keepwarm.bedrock.routes import route_of
from keepwarm.emulator import aws, wire
from keepwarm.emulator.call import ApiError, Exchange, new_id
from keepwarm.emulator.replies import Reply
from keepwarm.emulator.rules import Rules
from keepwarm.emulator.service import Service, Workspace
from keepwarm.emulator.shapes import shaped
from keepwarm.emulator.wire import Response
from keepwarm.errors import SettingsError
from keepwarm.settings import load_profiles

if TYPE_CHECKING:
    import httpx2

_BATCHES = re.compile(r".*/v1/messages/batches(?:/(?P<id>[^/]+)(?P<results>/results)?)?")
_MODELS = re.compile(r".*/v1/models(?:/(?P<id>[^/]+))?")
_NO_SAMPLING_SINCE = "2026-10-21"
_shipped_profiles = cache(load_profiles)


class _BatchItem(Struct):
    custom_id: str
    params: Json


class _Batch(Struct):
    requests: Annotated[list[_BatchItem], Meta(min_length=1)]


class _Script(Struct, forbid_unknown_fields=True):
    replies: list[Reply] = msgspec.field(default_factory=list)
    listings: dict[str, list[Json]] = msgspec.field(default_factory=dict)


class _Advance(Struct, forbid_unknown_fields=True):
    seconds: Annotated[float, Meta(ge=0)]


class Emulator(Service):
    """An offline Messages API. Safe to share between threads.

    `log_limit` keeps only that many of the newest requests. Time stands still between calls to `advance`,
    unless there is a `clock`, such as `time.monotonic`. Other keywords are the fields of `Rules`.
    """

    def __init__(
        self,
        platform: str = "anthropic",
        profiles: Profiles | None = None,
        *,
        log_limit: int | None = None,
        clock: Callable[[], float] | None = None,
        **rules: Any,
    ) -> None:
        profiles = profiles or _shipped_profiles()
        if platform not in profiles.platforms:
            raise SettingsError(f"Unknown platform {platform!r}. Choose one of: {', '.join(profiles.platforms)}")
        super().__init__(platform, profiles, Rules(**rules), clock)
        self.requests: list[Exchange] = []
        self.log_limit = log_limit

    def reset(self) -> None:
        """Forget the log and every cache entry, thread, batch, listing and queued reply."""
        super().reset()
        self.requests.clear()

    def transport(self) -> "httpx2.MockTransport":
        """For `httpx2.Client(transport=...)` or `httpx2.AsyncClient(transport=...)`."""
        import httpx2

        def answer(request: httpx2.Request) -> httpx2.Response:
            response = self.handle(request.method, request.url.raw_path.decode(), request.headers, request.content)
            if response.pause_seconds:
                time.sleep(response.pause_seconds)
            return httpx2.Response(response.status, headers=response.headers, stream=httpx2.ByteStream(response.body))

        return httpx2.MockTransport(answer)

    def serve(self, port: int = 0) -> AbstractContextManager[str]:
        """Listen on loopback from a background thread, and give the URL. Port 0 picks a free one."""
        from keepwarm.emulator.server import serving

        return serving(self, port)

    def handle(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes, *, decompressed: bool = False
    ) -> Response:
        """Answer one HTTP request. `decompressed` says that any Content-Encoding is already undone."""
        entry = Exchange(method.upper(), path, {name.lower(): value for name, value in headers.items()}, body)
        path = unquote(path.partition("?")[0])
        controls = path.startswith("/_emulator/")
        try:
            aws.check_signature(entry, body, self.rules.aws_secrets)
            if not decompressed and "content-encoding" in entry.headers:
                entry.raw = _decompress(body, entry.headers["content-encoding"])
            if len(entry.raw) > (MAX_BATCH_BYTES if path.endswith("/batches") else MAX_BODY_BYTES):
                raise ApiError("Request exceeds the maximum allowed number of bytes.", status=413)
            entry.body = wire.decode(entry.raw) if entry.raw else None
            response = self._control(entry, path) if controls else self._dispatch(entry, path)
        except ApiError as error:
            response = _refuse(entry, path, error)
        except RecursionError:
            response = _refuse(entry, path, ApiError("The request body is nested too deeply."))
        if not controls:
            self._log(entry)
        return response

    def _log(self, entry: Exchange) -> None:
        with self._lock:
            self.requests.append(entry)
            if self.log_limit is not None:
                del self.requests[: max(0, len(self.requests) - self.log_limit)]

    def _dispatch(self, entry: Exchange, path: str) -> Response:
        route = _route(path, entry.body) if entry.method == "POST" else None
        batches, models = (None, None) if route else (_BATCHES.fullmatch(path), _MODELS.fullmatch(path))
        headers = {} if route and route.bedrock else entry.headers  # InvokeModel takes betas in the body alone
        entry.betas = wire.betas_of(headers, route.request if route else None)
        if not (route or batches or models):
            raise ApiError("Not found", status=404)
        credential = wire.credential(entry.headers)
        if not credential:
            raise ApiError("x-api-key header is required", status=401)
        workspace = self.workspace(credential)
        if route:
            return self._messages(route, entry, workspace)
        if models and entry.method == "GET":
            return wire.json_response(self._model(models["id"]) if models["id"] else self._models())
        if batches and entry.method == "POST" and not batches["id"]:
            return wire.json_response(self._run_batch(entry, workspace, path))
        if batches and entry.method == "GET" and batches["id"] in workspace.batches:
            batch, results = workspace.batches[batches["id"]]
            if batches["results"]:
                return wire.respond([msgspec.json.encode(result) + b"\n" for result in results], "application/x-jsonl")
            return wire.json_response(batch)
        raise ApiError("Not found", status=404)

    def _messages(self, route: wire.Route, entry: Exchange, workspace: Workspace) -> Response:
        request = shaped(route.request, dict)
        if route.cloud and "anthropic_version" not in request:
            raise ApiError("anthropic_version: Field required")
        if entry.headers.get("anthropic-version", "") >= _NO_SAMPLING_SINCE:
            for name in sorted(request.keys() & {"temperature", "top_p", "top_k"}):
                raise ApiError(f"{name}: Extra inputs are not permitted")
        if route.counts:
            tokens = self._count(request, entry, workspace)
            return wire.json_response({"inputTokens" if route.bedrock else "input_tokens": tokens})
        reply = self._create(request, entry, workspace)
        assert entry.reply is not None
        is_converse = bool(route.bedrock and route.bedrock.is_converse)
        if request.get("stream"):
            first_pass = entry.passes[0].as_reported() if len(entry.passes) > 1 else {}
            events = wire.events(entry.reply, first_pass, reply.failure())
            if route.bedrock:
                chunks = aws.stream_frames(events, entry.reply, reply.failure(), is_converse=is_converse)
                response = wire.respond(chunks, frames.CONTENT_TYPE, headers=reply.headers)
            else:
                response = wire.stream_response(events, reply.headers)
            response.pause_seconds = self.rules.first_token_seconds
            return response
        return wire.json_response(aws.converse_reply(entry.reply) if is_converse else entry.reply, reply.headers)

    def _run_batch(self, entry: Exchange, workspace: Workspace, path: str) -> Json:
        """A batch ends at once. Each item is logged as a request of its own, before the batch."""
        items = shaped(entry.body, _Batch).requests
        if len({item.custom_id for item in items}) < len(items):
            raise ApiError("requests: each custom_id must be unique")
        results = []
        counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
        for item in items:
            raw = msgspec.json.encode(item.params)
            part = Exchange("POST", f"{path}#{item.custom_id}", entry.headers, raw, item.params, entry.betas)
            result: Json
            try:
                self._create({**item.params, "stream": False}, part, workspace, batch=True)
                result = {"type": "succeeded", "message": part.reply}
            except ApiError as error:
                part.status, part.error = error.status, error.message
                result = {"type": "errored", "error": error.envelope()}
            self._log(part)
            counts[result["type"]] += 1
            results.append({"custom_id": item.custom_id, "result": result})
        name, now = new_id("msgbatch"), datetime.now(UTC)
        batch = {
            "id": name,
            "type": "message_batch",
            "processing_status": "ended",
            "request_counts": counts,
            "created_at": now,
            "ended_at": now,
            "expires_at": now + timedelta(days=1),
            "archived_at": None,
            "cancel_initiated_at": None,
            "results_url": f"/v1/messages/batches/{name}/results",
        }
        workspace.batches[name] = batch, results
        return batch

    def _model(self, name: str) -> Json:
        profile = self.profiles.get(name, self.platform)
        if not profile.known:
            raise ApiError(f"model: {name}", status=404)
        return {
            "type": "model",
            "id": profile.model_id,
            "display_name": profile.model_id,
            "created_at": "1970-01-01T00:00:00Z",  # The API gives this for an unknown release date.
            "lifecycle": "active",
            "max_input_tokens": profile.model.context_window,
            "max_tokens": profile.model.max_output_tokens,
        }

    def _models(self) -> Json:
        data = [self._model(name) for name in self.profiles.models]
        return {"data": data, "has_more": False, "first_id": data[0]["id"], "last_id": data[-1]["id"]}

    def _control(self, entry: Exchange, path: str) -> Response:
        match entry.method, path.removeprefix("/_emulator/"):
            case "POST", "script":
                script = shaped({"replies": entry.body} if isinstance(entry.body, list) else entry.body, _Script)
                self.listings.update(script.listings)
                self.script(*script.replies)
            case "POST", "advance":
                self.advance(shaped(entry.body, _Advance).seconds)
            case "POST", "reset":
                self.reset()
            case "GET", "requests":
                return wire.json_response([_published(logged) for logged in list(self.requests)])
            case _:
                raise ApiError("The controls are POST script, advance and reset, and GET requests.", status=404)
        return wire.json_response({"now": self.now})


def _route(path: str, body: Any) -> wire.Route | None:
    on_bedrock = route_of(path)
    return aws.route(on_bedrock, body) if on_bedrock else wire.route(path, body)


def _refuse(entry: Exchange, path: str, error: ApiError) -> Response:
    entry.status, entry.error = error.status, error.message
    return aws.error_response(error) if route_of(path) else wire.error_response(error)


def _published(entry: Exchange) -> Json:
    """Anyone on this machine can read the log over HTTP, so credentials stay out of it."""
    secret = ("x-api-key", "api-key", "authorization", "x-amz-security-token", "cookie")
    headers = {name: "[hidden]" if name in secret else value for name, value in entry.headers.items()}
    raw = entry.raw.decode(errors="replace")
    return {**msgspec.structs.asdict(entry), "headers": headers, "raw": raw, "betas": sorted(entry.betas)}


def _decompress(body: bytes, encoding: str) -> bytes:
    import httpx2

    try:
        return httpx2.Response(200, headers={"content-encoding": encoding}, content=body).content
    except httpx2.DecodingError as error:
        raise ApiError(f"The request body is not valid {encoding}: {error}") from error
