"""The connection to the one upstream that the settings name."""

import asyncio
import socket
import urllib.request
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from keepwarm.api.codec import Pieces
from keepwarm.connection import CONNECT_SECONDS, tls_of
from keepwarm.engine import Refusal
from keepwarm.errors import SettingsError
from keepwarm.settings import Settings

_HOP_BY_HOP = frozenset(
    [
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
        "host",
        "expect",
    ]
)
_TCP_PROBE_SECONDS = 60
_TIMEOUT_HEADERS = ("x-stainless-timeout", "x-stainless-read-timeout")  # how long an SDK will wait, in seconds
_LONGEST_ASKED_SECONDS = 86400
_LARGE_BODY_BYTES = 2**17  # Below this, copying is quicker than another write.
NETWORK_ERRORS = (aiohttp.ClientError, TimeoutError)


def end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    """The headers that a proxy passes on. Those named keepwarm-* are between the client and this gateway."""
    local = _HOP_BY_HOP.union(name.strip() for name in headers.get("connection", "").lower().split(","))
    return CIMultiDict(
        [(k, v) for k, v in headers.items() if (name := k.lower()) not in local and not name.startswith("keepwarm-")]
    )


def unreachable(error: BaseException) -> Refusal:
    if isinstance(error.__cause__, Refusal):  # from reading the client's body
        return error.__cause__
    if isinstance(error, TimeoutError):
        return Refusal(504, "the upstream did not answer in time. Try again, or raise upstream_timeout_seconds.")
    why = error if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
    return Refusal(502, f"the connection to the upstream failed ({why}). Try again, or check --upstream.")


def proxy_of(settings: Settings) -> str | None:
    """aiohttp's trust_env would look this up on every request, and would add credentials from ~/.netrc."""
    url, proxies = URL(settings.upstream), urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.lower().startswith(("http://", "https://")):
        raise SettingsError(f"Only HTTP proxies work. Set {url.scheme.upper()}_PROXY to one, or use NO_PROXY.")
    return proxy


def _asked_patience(headers: CIMultiDict[str]) -> float:
    for name in _TIMEOUT_HEADERS:
        if name in headers:
            with suppress(ValueError):
                return min(_LONGEST_ASKED_SECONDS, float(headers[name]))
    return 0


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A plain reply can be silent for an hour, and address translators forget a silent connection in minutes."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if idle := getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None):
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, idle, _TCP_PROBE_SECONDS)
    return connection


class _LargeBody(aiohttp.Payload):
    """aiohttp would copy the body behind the headers, which for a large one takes longer than sending it."""

    def __init__(self, pieces: Pieces) -> None:
        super().__init__(pieces)
        self._pieces = (pieces,) if isinstance(pieces, bytes) else pieces

    @property
    def size(self) -> int:
        return sum(map(len, self._pieces))

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return b"".join(self._pieces).decode(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        """Each write is a system call, so small pieces are joined. The first write also takes the headers."""
        small: list[bytes | memoryview] = []
        for piece in self._pieces:
            if len(piece) < _LARGE_BODY_BYTES:
                small.append(piece)
                continue
            await writer.write(b"".join(small))
            small.clear()
            await writer.write(piece)
        await writer.write(b"".join(small))


class Download:
    """The body of a reply that has begun. From here on, silence for longer than `patience` seconds is a stall."""

    def __init__(self, reply: aiohttp.ClientResponse, patience: float) -> None:
        self._content, self._patience = reply.content, patience

    def at_end(self) -> bool:
        return self._content.at_eof()

    async def read_chunk(self) -> bytes:
        if (waiting := self._content.read_nowait()) or self.at_end():
            return waiting
        async with asyncio.timeout(self._patience):
            return await self._content.readany()

    async def read(self) -> bytes:
        chunks = [await self.read_chunk()]
        while not self.at_end():
            chunks.append(await self.read_chunk())
        return b"".join(chunks)


class Upstream:
    def __init__(self, settings: Settings) -> None:
        self._base, self._patience = str(URL(settings.upstream)).rstrip("/"), settings.upstream_timeout_seconds
        proxy = proxy_of(settings)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, ssl=tls_of(settings), resolver=aiohttp.ThreadedResolver(), socket_factory=_probing_socket
            ),
            proxy=proxy,
            # aiohttp's read timeout starts only once the body is sent, and cannot change when the reply begins.
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
        )

    async def send(
        self, method: str, target: str, headers: CIMultiDict[str], body: Any, *, decompress: bool
    ) -> aiohttp.ClientResponse:
        """`target` is a path with its query. Redirects go to the client, never followed with its credential."""
        url = URL(self._base + target, encoded=True)
        patience = max(self._patience, _asked_patience(headers))
        if isinstance(body, tuple) or (isinstance(body, bytes) and len(body) > _LARGE_BODY_BYTES):
            body = _LargeBody(body)
        try:
            async with asyncio.timeout(patience):
                reply = await self._session.request(
                    method,
                    url,
                    headers=headers,
                    data=body,
                    allow_redirects=False,
                    auto_decompress=decompress,
                )
        except NETWORK_ERRORS as error:
            raise unreachable(error) from error
        return reply

    def download(self, reply: aiohttp.ClientResponse) -> Download:
        return Download(reply, self._patience)

    async def close(self) -> None:
        await self._session.close()
