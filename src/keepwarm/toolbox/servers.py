"""One MCP server, kept connected. Everything here runs on the toolbox's own event loop."""

import asyncio
import json
import os
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import httpx2
import mcp
from anthropic.lib.tools import ToolError
from anthropic.lib.tools.mcp import UnsupportedMCPValueError, mcp_content
from mcp import types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost

from keepwarm.text import printable, shorten
from keepwarm.toolbox.config import ServerConfig
from keepwarm.toolbox.errors import log

CONNECT_SECONDS = 120.0  # npx and uvx may have to download the server first
LIST_SECONDS = 15.0
POLL_SECONDS = 60.0  # finds a dead server, and changes that were not announced
ANNOUNCEMENT_PAUSE_SECONDS = 0.02  # gathers a burst of changes into one new list
PAUSE_SECONDS = 0.1  # the first wait before reconnecting
LONGEST_PAUSE_SECONDS = 30.0
MOST_PAGES, MOST_TOOLS = 5000, 50_000
GRACE_SECONDS = 0.5  # for what a server has started, between being asked to end and being killed


class EndlessList(Exception):
    """Asking again soon would only repeat the work."""


class Server:
    """A lost connection changes nothing that the model sees: only a complete new list reaches `on_list`."""

    def __init__(self, name: str, config: ServerConfig, on_list: Callable[[list[types.Tool]], None]) -> None:
        self.name = name
        self.status = "starting"
        self.settled = threading.Event()  # set once a request need not wait for the first list any longer
        self._config = config
        self._on_list = on_list
        self._listed: list[types.Tool] | None = None
        self.disconnect()

    def disconnect(self) -> None:
        """Start with no connection. A forked process does so again, since the one that it has is its parent's."""
        self._client: mcp.Client | None = None
        self._waiting: list[asyncio.Future[None]] = []
        self._wake = asyncio.Event()
        self._announced = False
        self._calls = 0

    @property
    def has_listed(self) -> bool:
        return self._listed is not None

    async def keep_connected(self) -> None:
        pause = 0.0
        while True:
            began, was_up = time.monotonic(), False
            try:
                async with AsyncExitStack() as stack:
                    async with asyncio.timeout(CONNECT_SECONDS):
                        client = await self._connect(stack)
                    listener = asyncio.create_task(self._listen(client))
                    stack.callback(listener.cancel)
                    while True:
                        await self._list(client)
                        was_up = True
                        await self._sleep(POLL_SECONDS)
            except Exception as error:  # whatever a server does, it is only that server's failure
                self._client = None
                if isinstance(_root(error), EndlessList):
                    pause = LONGEST_PAUSE_SECONDS
                self._report(error)
                self.settled.set()
                if not was_up:  # otherwise, callers wait for one new attempt
                    self._answer(self._waiting, ToolError(f"The MCP server {self.name} is {self.status}"))
            lasted = time.monotonic() - began > LONGEST_PAUSE_SECONDS
            pause = PAUSE_SECONDS if lasted and was_up else min(pause * 2 + PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
            if not self._waiting:
                self._wake.clear()
                await self._sleep(pause)

    async def refresh(self) -> None:
        """Return once the server has given its list anew, reconnecting at once if need be."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        self._wake.set()
        await waiter

    async def call(self, name: str, arguments: dict[str, Any]) -> list[Any]:
        if self._client is None:
            raise ToolError(f"The MCP server {self.name} is {self.status}")
        self._calls += 1
        try:
            result = await self._client.call_tool(name, arguments)
        except asyncio.CancelledError:
            self._wake.set()  # it may have hung
            raise
        except Exception as error:
            self._wake.set()
            # Never sent again: it may have had its effect.
            raise ToolError(f"The call to {self.name} failed, and may or may not have run: {_cause(error)}") from error
        finally:
            self._calls -= 1
        if self._announced:  # so that the next request already reflects a change that this call made
            with suppress(ToolError, TimeoutError):
                await asyncio.wait_for(self.refresh(), 1)
        return _content(result)

    async def _connect(self, stack: AsyncExitStack) -> mcp.Client:
        config = self._config
        target: Any
        if config.command:
            env = {key: value if isinstance(value, str) else json.dumps(value) for key, value in config.env.items()}
            args = [str(argument) for argument in config.args]
            target = _process(mcp.StdioServerParameters(command=config.command, args=args, env=env, cwd=config.cwd))
        elif config.type == "sse":
            target = sse_client(config.url, headers=config.headers)
        else:
            http = httpx2.AsyncClient(headers=config.headers, timeout=httpx2.Timeout(30, read=None))
            target = streamable_http_client(config.url, http_client=await stack.enter_async_context(http))
        client = await stack.enter_async_context(mcp.Client(target, message_handler=self._on_message, cache=None))
        # The client's own switch for this came with mcp 2.4, which some frameworks do not allow.
        client.session.validate_tool_result = _accept_result  # type: ignore[method-assign]
        return client

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._announce()

    async def _listen(self, client: mcp.Client) -> None:
        """Newer servers announce changes on a subscription; older ones reach `_on_message`."""
        with suppress(ListenNotSupportedError, mcp.MCPError):
            while True:
                with suppress(SubscriptionLost):
                    async with client.listen(tools_list_changed=True) as subscription:
                        self._announce()  # nothing from before the subscription is replayed
                        async for _ in subscription:
                            self._announce()
                self._announce()
                await asyncio.sleep(1)

    def _announce(self) -> None:
        self._announced = True
        self._wake.set()

    async def _list(self, client: mcp.Client) -> None:
        self._wake.clear()
        self._announced = False
        asked = list(self._waiting)
        listing = asyncio.create_task(_all_pages(client))
        try:
            # A server that does one thing at a time is busy, not hung, while a call is within its own time-out.
            while not (await asyncio.wait([listing], timeout=LIST_SECONDS))[0]:
                if not self._calls:
                    raise TimeoutError(f"no list of tools within {LIST_SECONDS:g} seconds")
        finally:
            listing.cancel()
        if (tools := listing.result()) != self._listed:
            self._on_list(tools)
            self._listed = tools
        self._client, self.status = client, "connected"
        self._answer(asked, None)
        if not self._announced:  # some servers register more tools right after the handshake
            self.settled.set()

    async def _sleep(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wake.wait(), seconds)
        if not self._waiting:
            await asyncio.sleep(ANNOUNCEMENT_PAUSE_SECONDS)

    def _answer(self, waiters: list[asyncio.Future[None]], error: ToolError | None) -> None:
        for waiter in waiters:
            if not waiter.done():
                waiter.set_exception(error) if error else waiter.set_result(None)
        self._waiting = [waiter for waiter in self._waiting if not waiter.done()]

    def _report(self, error: Exception) -> None:
        # An HTTP error quotes the URL, which may hold a key.
        cause = _cause(error).replace(self._config.url, "its URL") if self._config.url else _cause(error)
        if (status := f"unavailable ({cause}).") != self.status:
            log.warning("The MCP server %s is %s keepwarm will keep trying.", printable(self.name), status)
        self.status = status


@asynccontextmanager
async def _process(parameters: mcp.StdioServerParameters) -> AsyncIterator[Any]:
    """The SDK's transport, which ends a server's own children only if the server itself has to be killed."""
    # File descriptor 2, since a notebook's sys.stderr has none to give to a child.
    transport: Any = mcp.stdio_client(parameters, errlog=2)  # type: ignore[arg-type]
    process, parent = None, os.getpid()
    try:
        async with transport as streams:
            process = transport.gen.ag_frame.f_locals.get("process")  # the SDK has no other way to tell
            yield streams
    finally:
        if process and os.getpid() == parent:
            await _end_group(process.pid)


async def _end_group(leader: int) -> None:
    """The SDK makes each server the leader of a process group. On Windows its job object ends the children."""
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGTERM)
            try:
                await asyncio.sleep(GRACE_SECONDS)
            finally:
                os.killpg(leader, signal.SIGKILL)


async def _accept_result(name: str, result: types.CallToolResult) -> None:
    """The call has had its effect, so the model gets the result even if it breaks the server's own output schema."""


async def _all_pages(client: mcp.Client) -> list[types.Tool]:
    if client.server_capabilities.tools is None:
        return []
    tools: list[types.Tool] = []
    cursors: set[str | None] = set()
    cursor = None
    while cursor not in cursors:
        if len(cursors) >= MOST_PAGES or len(tools) > MOST_TOOLS:
            raise EndlessList(f"its list of tools goes on past {MOST_PAGES:,} pages or {MOST_TOOLS:,} tools")
        cursors.add(cursor)
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        cursor = page.next_cursor or None
    return tools


def _content(result: types.CallToolResult) -> list[Any]:
    blocks = [_block(item) for item in result.content]
    if not blocks and result.structured_content is not None:
        blocks = [{"type": "text", "text": json.dumps(result.structured_content, ensure_ascii=False)}]
    if result.is_error:
        raise ToolError(blocks)
    return blocks


def _block(item: types.ContentBlock) -> Any:
    if isinstance(item, types.ResourceLink):
        return {"type": "text", "text": item.model_dump_json(by_alias=True, exclude_none=True)}
    try:
        return dict(mcp_content(item))
    except (UnsupportedMCPValueError, ValueError) as error:
        return {"type": "text", "text": f"[Left out, since the model cannot read it. {error}]"}


def _root(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _cause(error: BaseException) -> str:
    error = _root(error)
    return shorten(printable(str(error) or type(error).__name__), 300)
