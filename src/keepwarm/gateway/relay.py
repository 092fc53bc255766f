"""Passing an upstream's response on as it arrives."""

import asyncio
from collections.abc import Awaitable, Callable

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from keepwarm.gateway.intake import SLOWEST_BYTES_PER_SECOND
from keepwarm.gateway.upstream import NETWORK_ERRORS
from keepwarm.store.ledger import CLIENT_HUNG_UP

_UPSTREAM_BROKE = 502
_NEVER_BLOCKS_BELOW = 2**15


async def relay(
    request: web.BaseRequest,
    source: aiohttp.ClientResponse,
    headers: CIMultiDict[str],
    patience: float,
    read: Callable[[], Awaitable[bytes]],
    at_end: Callable[[], bool],
) -> tuple[web.StreamResponse, int]:
    """Returns the response and how it ended. If either side breaks off, the other sees a broken connection."""
    response = web.StreamResponse(status=source.status, reason=source.reason, headers=headers)
    transport, status = request.transport, CLIENT_HUNG_UP
    if transport is None:
        return response, status
    try:
        await response.prepare(request)
        while True:
            status = _UPSTREAM_BROKE
            chunk = await read()
            status = CLIENT_HUNG_UP
            write = response.write_eof if at_end() else response.write
            if len(chunk) + transport.get_write_buffer_size() < _NEVER_BLOCKS_BELOW:
                await write(chunk)
            else:
                async with asyncio.timeout(patience):
                    await write(chunk)
            if write == response.write_eof:
                return response, source.status
    except (*NETWORK_ERRORS, ConnectionError):
        transport.close() if status == _UPSTREAM_BROKE else transport.abort()
        return response, status


async def send_whole(request: web.BaseRequest, response: web.Response, size: int, patience: float) -> None:
    """aiohttp would wait for ever on a client that does not read a large response."""
    if size >= _NEVER_BLOCKS_BELOW and (transport := request.transport):
        try:
            async with asyncio.timeout(patience + size / SLOWEST_BYTES_PER_SECOND):
                await response.prepare(request)
                await response.write_eof()
        except (TimeoutError, ConnectionError):
            transport.abort()
