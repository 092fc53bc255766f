"""The connection to the one upstream that the settings name."""

import asyncio
import socket
import urllib.request
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import StreamWriter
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
_LARGE_BODY_BYTES, _FIRST_WRITE_BYTES = 2**17, 2**12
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


class _LargeBody(aiohttp.BytesPayload):
    """aiohttp would copy the body behind the headers, which for a large one takes longer than sending it."""

    def __init__(self, pieces: Pieces) -> None:
        first, *rest = (memoryview(pieces),) if isinstance(pieces, bytes) else pieces
        super().__init__(first[:_FIRST_WRITE_BYTES])
        self._rest = [first[_FIRST_WRITE_BYTES:], *rest]
        self._size = len(first) + sum(map(len, rest))

    async def write_with_length(self, writer: AbstractStreamWriter, content_length: int | None) -> None:
        await super().write_with_length(writer, content_length)
        assert isinstance(writer, StreamWriter) and writer.transport
        writer.transport.writelines(self._rest)
        await writer.drain()


class Upstream:
    def __init__(self, settings: Settings) -> None:
        self._base, self._patience = str(URL(settings.upstream)).rstrip("/"), settings.upstream_timeout_seconds
        proxy = proxy_of(settings)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, ssl=tls_of(settings), resolver=aiohttp.ThreadedResolver(), socket_factory=_probing_socket
            ),
            proxy=proxy,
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
        timeout = aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=patience)
        try:
            async with asyncio.timeout(patience):  # aiohttp's own starts only once the body has been taken
                reply = await self._session.request(
                    method,
                    url,
                    headers=headers,
                    data=body,
                    allow_redirects=False,
                    auto_decompress=decompress,
                    timeout=timeout,
                )
        except NETWORK_ERRORS as error:
            raise unreachable(error) from error
        protocol = reply.connection.protocol if reply.connection else None
        if patience > self._patience and protocol is not None:
            protocol.read_timeout = self._patience  # the reply has begun, so from here on silence is a stall
            protocol.start_timeout()
        return reply

    async def close(self) -> None:
        await self._session.close()
