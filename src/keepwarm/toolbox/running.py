"""Running tools: the toolbox's own event loop, and turning what a tool does into a result."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import pydantic_core

from keepwarm.toolbox.errors import ToolboxError

_T = TypeVar("_T")
_RESULT_BLOCKS = {"text": "text", "image": "source", "document": "source", "search_result": "source"}
_inherited: list[asyncio.AbstractEventLoop] = []  # kept alive, since collecting one would stop the parent's servers


class Background:
    """An event loop on its own thread, started on first use. It serves sync and async callers alike."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    def leave_inherited(self) -> None:
        """After a fork, which the loop's thread does not survive."""
        _inherited.extend([self._loop] if self._loop else [])
        self._loop, self._lock = None, threading.Lock()

    def submit(self, coroutine: Coroutine[Any, Any, _T]) -> Future[_T]:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(target=self._serve, args=[self._loop], name="keepwarm", daemon=True)
                self._thread.start()
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def wait_for(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        if self._loop and threading.current_thread() is self._thread:
            coroutine.close()
            raise ToolboxError("Inside an async tool, use `await chat.arun(reply)`: run() would wait for itself.")
        future = self.submit(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()

    def close(self) -> None:
        with self._lock:
            loop, self._loop = self._loop, None
        if loop:
            loop.call_soon_threadsafe(loop.stop)
            if threading.current_thread() is not self._thread:
                self._thread.join(10)

    @staticmethod
    def _serve(loop: asyncio.AbstractEventLoop) -> None:
        # On leaving, the runner cancels every task and waits for it, which is what stops the servers.
        with asyncio.Runner(loop_factory=lambda: loop):
            loop.run_forever()


async def call_function(function: Callable[..., Any], *arguments: Any) -> Any:
    """A sync function gets a daemon thread of its own: one that never returns can then block no pool and no exit."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            # asyncio would end its loop on SystemExit, and cannot carry a StopIteration.
            ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
            future.set_exception(error if ordinary else RuntimeError(repr(error)))

    threading.Thread(target=contextvars.copy_context().run, args=[work], name="keepwarm-tool", daemon=True).start()
    value = await asyncio.wrap_future(future)
    return await value if inspect.isawaitable(value) else value


def as_content(value: Any) -> str | list[Any]:
    """Text and content blocks pass. Anything else becomes JSON, so no tool can return a working tool_reference."""
    if isinstance(value, str):
        return value
    if isinstance(value, Iterator):
        value = list(value)
    if isinstance(value, list | tuple) and value and all(map(_is_block, value)):
        # The API refuses a blank text block.
        return [block for block in value if block["type"] != "text" or str(block["text"]).strip()] or ""
    return pydantic_core.to_json(value, fallback=str, bytes_mode="base64").decode()


def as_error_content(value: Any) -> str | list[Any]:
    """The API takes only text in an error result."""
    content = as_content(value)
    if isinstance(content, str):
        return content
    note = "[Left out: an error result cannot hold a block of type {}.]"
    return [b if b["type"] == "text" else {"type": "text", "text": note.format(b["type"])} for b in content]


def _is_block(item: Any) -> bool:
    return isinstance(item, Mapping) and _RESULT_BLOCKS.get(str(item.get("type")), "") in item
