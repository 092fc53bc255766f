"""A call to `bedrock-runtime` on its way through the engine, from the gateway or from a boto3 client."""

import logging
from collections.abc import Callable
from importlib.util import find_spec
from typing import TypeVar

from keepwarm.api.codec import fields_of
from keepwarm.api.memo import Memo
from keepwarm.api.profiles import UNKNOWN_PLATFORM
from keepwarm.bedrock import errors, replies
from keepwarm.bedrock.cache_points import CONVERSE
from keepwarm.bedrock.replies import ConverseStream, InvokeStream
from keepwarm.bedrock.routes import ModelRoute
from keepwarm.engine import Call, Driver, Engine, Refusal, Transport, Wire
from keepwarm.stage.transport import Response, Send
from keepwarm.text import printable, shorten

log = logging.getLogger("keepwarm")
_T = TypeVar("_T")
INVOKE_PLATFORM, CONVERSE_PLATFORM = "bedrock-invoke", "bedrock-converse"
_GUARDRAIL_HEADER = "x-amzn-bedrock-guardrailidentifier"
_WARNINGS_REMEMBERED = 1000


class Bedrock:
    """One for each engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._warned: Memo[bool] = Memo(_WARNINGS_REMEMBERED)
        self._reads_streams = find_spec("botocore") is not None

    def driver(self, route: ModelRoute, call: Call, transport: Transport) -> Driver:
        """`call` is as the client made it, and is changed to say what the engine has to know of the route."""
        is_known = self._engine.settings.profiles.get(route.model).known
        is_readable = is_known or route.is_converse or b'"anthropic_version"' in call.body
        if route.counts or not (is_readable or _may_hold_tools(call.body)):
            # An embedding, say, is like a token count: no part of a conversation, with nothing for a policy to judge.
            call.endpoint, call.untouchable = "count", "it is a token count, or a call to another kind of model"
            return Driver(self._engine, call, transport)
        call.model, call.path, call.is_streamed = route.model, route.invoke_path, route.is_streamed
        if route.is_converse:
            # What a conversation was given on InvokeModel cannot be repeated here, so it gets an owner of its own.
            call.platform, call.dialect, call.identity = CONVERSE_PLATFORM, CONVERSE, f"{call.identity} converse"
        elif _GUARDRAIL_HEADER in call.headers:
            call.platform = CONVERSE_PLATFORM  # A guardrail judges text by its place and its tags, so none may move.
        elif call.platform != UNKNOWN_PLATFORM:
            call.platform = INVOKE_PLATFORM
        if not is_readable:
            call.untouchable = call.untouchable or "the body is for another maker's model"
        elif not is_known:
            self._warn_of_unknown(route.model)
        if route.is_streamed and not self._reads_streams:
            call.untouchable = "Bedrock's streams need an extra: pip install 'keepwarm[aws]'"
            self.warn_once(f"{call.untouchable}. Until then they pass unchanged and unmetered.")
            return Driver(self._engine, call, transport)
        return _Driver(self._engine, route, call, transport)

    def _warn_of_unknown(self, model: str) -> None:
        name = shorten(printable(model), 200)
        self.warn_once(
            f"The model {name} is unknown, so its requests are unpriced and may go uncached. If it is Claude, "
            f'say which in keepwarm.toml: [models."{name}"] like = "claude-sonnet-5-6".'
        )

    def warn_once(self, words: str) -> None:
        if not self._warned.get(words):
            self._warned.put(words, True, 1)
            log.warning("%s This is logged once.", words)


def _may_hold_tools(body: bytes) -> bool:
    try:
        return any(name in ("messages", "functions") or "tool" in name.lower() for name in fields_of(body))
    except (ValueError, RecursionError):
        return True


def as_aws_error(refusal: Refusal) -> Refusal:
    """So that AWS's SDKs show its words, and retry it as they would one of Bedrock's."""
    if errors.TYPE_HEADER not in refusal.headers:
        refusal.body = errors.exception_body(f"keepwarm: {refusal}")
        refusal.headers[errors.TYPE_HEADER] = errors.exception_name(refusal.status)
    return refusal


class _Driver(Driver):
    """The engine sees Messages replies. The client gets Bedrock's bytes, unless a feature changes them."""

    def __init__(self, engine: Engine, route: ModelRoute, call: Call, transport: Transport) -> None:
        records = engine.for_call(call).settings.record
        self._translating = _Translating(transport, route, call.betas, lambda: self._changes_replies or records)
        super().__init__(engine, call, self._translating)

    @property
    def _changes_replies(self) -> bool:
        return bool(self.exchange.intent and self.exchange.intent.rewriters)

    async def start(self) -> bytes | None:
        shown = await super().start()
        is_rewritten = self._changes_replies and self.response.status < 300
        return shown if shown is None or is_rewritten else self._translating.latest.original

    async def next_chunk(self) -> bytes:
        shown, reply = await super().next_chunk(), self._translating.latest
        return reply.stream.framed(shown, is_last=self.at_end) if self._changes_replies else reply.original


class _Translated:
    """`original` holds the bytes that were last read."""

    def __init__(self, source: Response, route: ModelRoute, *, needs_all: bool) -> None:
        self._source, self._route, self.original = source, route, b""
        self.status, self.is_stream = source.status, source.is_stream
        self.stream = (ConverseStream if route.is_converse else InvokeStream)(route, needs_all=needs_all)

    @property
    def at_end(self) -> bool:
        return self._source.at_end

    async def read(self) -> bytes:
        self.original = await self._source.read()
        return replies.as_whole(self._route, self.status, self.original)

    async def read_chunk(self) -> bytes:
        self.original = await self._source.read_chunk()
        return self.stream.read(self.original)


class _Translating(Transport):
    latest: _Translated

    def __init__(
        self, inner: Transport, route: ModelRoute, header_betas: tuple[str, ...], needs_all: Callable[[], bool]
    ) -> None:
        self._inner, self._route, self._header_betas, self._needs_all = inner, route, header_betas, needs_all

    async def send(self, wire: Wire) -> Response:
        """Bedrock reads betas in the body, so the header stays as it came."""
        source = await self._inner.send(wire._replace(betas=self._header_betas))
        self.latest = _Translated(source, self._route, needs_all=self._needs_all())
        return self.latest

    async def work(self, work: Callable[[], _T], *, is_planning: bool) -> _T:
        return await self._inner.work(work, is_planning=is_planning)

    async def sleep(self, seconds: float) -> None:
        await self._inner.sleep(seconds)

    def status_of(self, error: BaseException) -> int:
        return self._inner.status_of(error)

    def for_refreshes(self) -> Send | None:
        return self._inner.for_refreshes()
