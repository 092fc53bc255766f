"""Running the gateway: the socket, the event loop and the signals."""

import asyncio
import ctypes
import gc
import logging
import platform
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeVar

from aiohttp import web

from keepwarm.bedrock.signing import Signer
from keepwarm.connection import tls_of
from keepwarm.engine import Engine
from keepwarm.errors import KeepwarmError
from keepwarm.gateway.guard import check_exposure
from keepwarm.gateway.service import Service
from keepwarm.gateway.upstream import proxy_of
from keepwarm.settings import Settings

_T = TypeVar("_T")
_BACKLOG = 2048
_LAST_WRITE_SECONDS = 0.25
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_SWITCH_SECONDS = 0.0005
_STACK_BYTES = 2 * 2**20


def listen(settings: Settings) -> socket.socket:
    check_exposure(settings)
    tls_of(settings), proxy_of(settings)  # a bad setting stops the command, not each worker in turn
    if settings.sign:
        Signer(settings).credentials()
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=_BACKLOG)
    except OSError as error:
        where = f"{settings.host}:{settings.port}"
        raise KeepwarmError(f"Cannot listen on {where}: {error.strerror}. Choose another --host or --port.") from error


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@asynccontextmanager
async def serving(engine: Engine, listener: socket.socket) -> AsyncIterator[Service]:
    """On leaving, new connections are refused and running requests get `drain_seconds` to finish."""
    settings, service = engine.settings, Service(engine)
    server = web.Server(
        service.gateway.handle,
        handler_cancellation=True,  # a client that hangs up cancels the upstream call
        access_log=None,
        auto_decompress=False,
        max_field_size=32 * 1024,
        keepalive_timeout=max(settings.client_timeout_seconds, 1),
    )
    runner = web.ServerRunner(server, shutdown_timeout=_LAST_WRITE_SECONDS)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        yield service
    finally:
        service.stop_chores()
        for site in runner.sites:
            await site.stop()
        await service.gateway.drain()  # aiohttp's own would stop reading a body that is still arriving
        await runner.cleanup()
        await service.close()


async def until_signalled(ready: Callable[[], None]) -> None:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def on_signal(number: int, _: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait for the streams
        loop.call_soon_threadsafe(stop.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    ready()
    await stop.wait()


def run(main: Coroutine[Any, Any, _T]) -> _T:
    if sys.platform == "win32":
        return asyncio.run(main)
    import uvloop

    return uvloop.run(main)


def tune_process() -> None:
    """For a process that is only a gateway."""
    if platform.libc_ver()[0] == "glibc":
        # By default each large body is mapped and unmapped, and the page faults cost more than all the parsing.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)
        libc.mallopt(_M_ARENA_MAX, 1)  # or each thread keeps the memory of its own largest request
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):  # a stream takes two sockets, and the usual soft limit is 1,024
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else max(soft, 10_240), hard))
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None  # the documented way to skip the search for the caller
    # The loop gives way at every socket and store call, and waits this long each time for a thread at long work.
    sys.setswitchinterval(_SWITCH_SECONDS)
    threading.stack_size(_STACK_BYTES)  # whole stacks count against `ulimit -v`
    gc.freeze()
    gc.set_threshold(20_000)


@contextmanager
def in_thread(engine: Engine) -> Iterator[str]:
    """A gateway beside the caller's own code. Gives its URL."""
    listener, ready, stop = listen(engine.settings), threading.Event(), threading.Event()
    failures: list[BaseException] = []

    async def main() -> None:
        try:
            async with serving(engine, listener):
                ready.set()
                await asyncio.to_thread(stop.wait)
        except Exception as error:
            failures.append(error)
            ready.set()

    url, thread = url_of(listener), threading.Thread(target=lambda: run(main()), daemon=True)
    thread.start()
    try:
        ready.wait()
        if failures:
            raise failures[0]
        yield url
    finally:
        stop.set()
        thread.join()
