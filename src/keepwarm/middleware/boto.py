"""keepwarm.attach, and everything that depends on the inside of botocore."""

import inspect
import io
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from keepwarm import forks
from keepwarm.bedrock import errors
from keepwarm.bedrock.driver import INVOKE_PLATFORM, Bedrock, as_aws_error
from keepwarm.bedrock.routes import ModelRoute, route_of, without_a_stream
from keepwarm.engine import Call, Driver, Refusal, Transport, Whole, Wire
from keepwarm.errors import KeepwarmError, StoreError
from keepwarm.middleware.shared import Clock, Shared, share, share_as_asked
from keepwarm.stage.transport import CONNECTION_FAILED, Response, Send, run_now
from keepwarm.store.ledger import CLIENT_HUNG_UP

log = logging.getLogger("keepwarm")
_T = TypeVar("_T")
_OPERATIONS = ("Converse", "ConverseStream", "InvokeModel", "InvokeModelWithResponseStream")
Answer = tuple[Any, dict[str, Any]]  # botocore's HTTP response, and what it has parsed of it
_adapters: weakref.WeakKeyDictionary[Shared, Bedrock] = weakref.WeakKeyDictionary()


def attach(client: _T, config: str | Path | None = None, *, clock: Clock | None = None, **settings: Any) -> _T:
    """Keep the prompt cache for a boto3 `bedrock-runtime` client, which is changed in place and returned.

        client = keepwarm.attach(boto3.client("bedrock-runtime"))

    Keywords are the keys of keepwarm.toml, as for `Middleware`. The client signs and retries as it did before.
    Attaching again replaces the settings.
    """
    service = getattr(getattr(getattr(client, "meta", None), "service_model", None), "service_name", None)
    if service != "bedrock-runtime":
        given = f"one for {service}" if service else f"a {type(client).__name__}"
        raise KeepwarmError(f'attach() takes boto3.client("bedrock-runtime"), not {given}.')
    if inspect.iscoroutinefunction(type(client)._make_request):  # type: ignore[attr-defined]
        raise KeepwarmError("attach() takes no async client. Point it at `keepwarm serve --sign aws` instead.")
    shared = share_as_asked(config, settings, clock)
    # botocore's events can change a request, but cannot send it again. This method signs, sends and retries one.
    client._make_request = _Attachment(client, shared)  # type: ignore[attr-defined]
    return client


class _Attachment:
    def __init__(self, client: Any, shared: Shared) -> None:
        self._client, self._shared = client, shared

    def __call__(self, operation: Any, request: dict[str, Any], context: dict[str, Any]) -> Answer:
        route = route_of(unquote(request["url_path"])) if operation.name in _OPERATIONS else None
        if route is None:
            return _send(self._client, operation, request)
        call, transport = self._call(request), _Sending(self._client, operation, request, route)
        with forks.held_off():
            shared = self._ready()
            bedrock = _adapters.get(shared) or _adapters.setdefault(shared, Bedrock(shared.engine))
            driver = bedrock.driver(route, call, transport)
        try:
            body = run_now(driver.start())
        except Refusal as refusal:
            return _refused(as_aws_error(refusal), request["url"])
        http, parsed = transport.reply.answer
        parsed["ResponseMetadata"]["HTTPHeaders"].update(driver.headers)
        if body is None:
            _events_in(parsed)._raw_stream = _Stream(driver, transport, keeps_open=shared)
        elif "body" in parsed:
            parsed["body"] = type(parsed["body"])(io.BytesIO(body), len(body))
        return http, parsed

    def _call(self, request: dict[str, Any]) -> Call:
        body = request["body"].read() if hasattr(request["body"], "read") else request["body"]
        body = body.encode() if isinstance(body, str) else bytes(body or b"")
        headers = {name.lower(): value for name, value in request["headers"].items() if isinstance(value, str)}
        return Call(body, headers, self._client.meta.endpoint_url, INVOKE_PLATFORM, identity=_identity(self._client))

    def _ready(self) -> Shared:
        if (lost := self._shared).has_lost_its_store():
            try:
                self._shared = share(lost.engine.settings, lost.clock)
            except StoreError as error:
                log.error("%s", error)
        self._shared.start_threads()
        return self._shared


def _identity(client: Any) -> str:
    """Whose conversations these are. Keys that the application chose name an owner, which may be one tenant of many.

    The keys of the process's own role change every hour, and its conversations must outlast them.
    """
    api_key, credentials = os.environ.get("AWS_BEARER_TOKEN_BEDROCK", ""), client._get_credentials()
    if credentials is None or (api_key and credentials.method != "explicit"):
        return api_key
    keys = credentials.get_frozen_credentials()
    is_a_role = keys.token and credentials.method != "explicit"
    return f"role {keys.account_id} {credentials.method}" if is_a_role else f"{keys.access_key} {api_key}"


def _send(client: Any, operation: Any, request: dict[str, Any]) -> Answer:
    answer: Answer = type(client)._make_request(client, operation, request, request["context"])
    return answer


def _refused(refusal: Refusal, url: str) -> Answer:
    from botocore.awsrequest import AWSResponse

    error = {"Code": refusal.headers[errors.TYPE_HEADER], "Message": f"keepwarm: {refusal}"}
    about = {"HTTPStatusCode": refusal.status, "HTTPHeaders": refusal.headers}
    return AWSResponse(url, refusal.status, refusal.headers, None), {"Error": error, "ResponseMetadata": about}


def _events_in(parsed: dict[str, Any]) -> Any:
    return parsed.get("stream") or parsed["body"]


class _Reply:
    def __init__(self, answer: Answer, route: ModelRoute) -> None:
        self.answer = answer
        self.status: int = answer[0].status_code
        self.is_stream, self.at_end = route.is_streamed and self.status < 300, False
        self._chunks: Iterator[bytes] | None = None

    async def read(self) -> bytes:
        http, parsed = self.answer
        body: bytes = parsed["body"].read() if "body" in parsed else http.content
        return body

    async def read_chunk(self) -> bytes:
        self._chunks = self._chunks or iter(self.answer[0].raw.stream())
        chunk = next(self._chunks, None)
        self.at_end = chunk is None
        return chunk or b""


class _Sending(Transport):
    reply: _Reply

    def __init__(self, client: Any, operation: Any, request: dict[str, Any], route: ModelRoute) -> None:
        headers = {
            name: value for name, value in request["headers"].items() if not name.lower().startswith("keepwarm-")
        }
        self._request: dict[str, Any] = request | {"headers": headers, "body": b""}
        self._client, self._operation, self._route = client, operation, route

    async def send(self, wire: Wire) -> Response:
        self.reply = _Reply(_send(self._client, self._operation, self._request | {"body": wire.body}), self._route)
        return self.reply

    async def work(self, work: Callable[[], _T], *, is_planning: bool) -> _T:
        with forks.held_off():
            return work()

    def for_refreshes(self) -> Send:
        client, route = self._client, self._route._replace(operation="invoke")
        operation = client.meta.service_model.operation_model("InvokeModel")
        bare = self._request | {name: without_a_stream(self._request[name]) for name in ("url", "url_path")}
        context: dict[str, Any] = self._request["context"]

        def send(wire: Wire) -> Whole:
            request = bare | {"body": wire.body, "context": {**context}}
            reply = _Reply(_send(client, operation, request), route)
            return Whole(reply.status, run_now(reply.read()))

        return send


class _Stream:
    """It stands where botocore's EventStream has the connection."""

    def __init__(self, driver: Driver, transport: _Sending, keeps_open: object) -> None:
        self._driver, self._transport, self._keeps_open = driver, transport, keeps_open
        self._process = os.getpid()

    def stream(self) -> Iterator[bytes]:
        try:
            while not self._driver.at_end:
                yield run_now(self._driver.next_chunk())
        except Exception:
            run_now(self._driver.close(CONNECTION_FAILED))
            raise
        run_now(self._driver.close(self._driver.response.status))

    def close(self) -> None:
        self._transport.reply.answer[0].raw.close()
        run_now(self._driver.close(CLIENT_HUNG_UP))

    def __del__(self) -> None:
        """A stream that is dropped is never closed. The collector may be running while this thread holds the store."""
        if not (self._driver.is_finished or sys.is_finalizing()) and self._process == os.getpid():
            with suppress(RuntimeError):  # The interpreter is exiting.
                threading.Thread(target=self._driver.abandon, args=(CLIENT_HUNG_UP,), name="keepwarm-finish").start()
