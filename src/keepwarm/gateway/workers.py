"""The `serve` process: one worker, or several that share the socket and the store."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait

import msgspec

from keepwarm.api.profiles import UNKNOWN_PLATFORM
from keepwarm.engine import Engine
from keepwarm.errors import KeepwarmError
from keepwarm.gateway import server
from keepwarm.gateway.logs import configure_logging
from keepwarm.gateway.reloading import reread
from keepwarm.gateway.service import start_engine
from keepwarm.settings import Settings

log = logging.getLogger("keepwarm")


class _Signals:
    """Signals as something to wait for. A handler that acted could do so while a worker is half started."""

    def __init__(self, *numbers: int) -> None:
        self.pending, sender = multiprocessing.Pipe(duplex=False)
        for number in numbers:
            signal.signal(number, lambda *_: sender.send_bytes(b""))
        self._sender = sender  # The pipe would read as ready if this end were closed.

    def take(self) -> None:
        """Wait for one. Any more that have come meanwhile count as the same."""
        self.pending.recv_bytes()
        while self.pending.poll():
            self.pending.recv_bytes()


def serve(load: Callable[[], Settings]) -> None:
    """`load` reads the settings, at the start and at each SIGHUP."""
    hang_ups = _Signals() if sys.platform == "win32" else _Signals(signal.SIGHUP)
    settings = load()
    configure_logging(settings)
    with server.listen(settings) as listener:
        engine = start_engine(settings)
        warn_of_unknown_upstream(settings)
        banner = (
            f"keepwarm is listening on {server.url_of(listener)}, in front of {settings.upstream} "
            f"({settings.platform_name}), with its state in {engine.ledger.database.name}"
        )
        if settings.workers == 1:
            _work(engine, listener, _reloads(load, settings, hang_ups), banner)
        else:
            engine.ledger.database.close()
            _supervise(load, settings, listener, hang_ups, banner)


def warn_of_unknown_upstream(settings: Settings) -> None:
    if settings.platform_name == UNKNOWN_PLATFORM:
        log.warning(
            "%s is an unknown upstream, so keepwarm will add no cache markers and carry no changes there. An API that "
            "only looks like Claude's might ignore the messages that keepwarm adds. If it does lead to Claude, name "
            "the platform, as in --platform anthropic.",
            settings.upstream,
        )


def _reloads(load: Callable[[], Settings], settings: Settings, hang_ups: _Signals) -> Iterator[Settings]:
    while True:
        hang_ups.take()
        if reloaded := reread(load, settings):
            yield (settings := reloaded)


def _work(engine: Engine, listener: socket.socket, reloads: Iterator[Settings], banner: str = "") -> None:
    """`reloads` blocks until there are new settings."""

    async def main() -> Engine:
        loop = asyncio.get_running_loop()

        def reload(settings: Settings) -> None:
            service.reload(settings)
            log.info("Worker %d has reloaded the settings.", os.getpid())

        def follow_reloads() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                for settings in reloads:
                    loop.call_soon_threadsafe(reload, settings)

        async with server.serving(engine, listener) as service:
            server.tune_process()
            threading.Thread(target=follow_reloads, name="keepwarm-reload", daemon=True).start()
            await server.until_signalled(lambda: log.info("%s", banner) if banner else None)
        return service.engine

    server.run(main()).ledger.database.close()


class _Worker:
    """The supervisor alone reads the settings, and sends them here, so that all workers have the same."""

    def __init__(self, settings: Settings, listener: socket.socket) -> None:
        receiver, self._sender = multiprocessing.Pipe(duplex=False)
        arguments = msgspec.json.encode(settings), listener, receiver
        self.process = multiprocessing.get_context("spawn").Process(target=_run_worker, args=arguments)
        with _without_hang_ups(), receiver:
            self.process.start()

    def reload(self, settings: Settings) -> None:
        with suppress(OSError):  # It has stopped, and its successor will start with these.
            self._sender.send_bytes(msgspec.json.encode(settings))


@contextmanager
def _without_hang_ups() -> Iterator[None]:
    """A child keeps SIGHUP blocked from its first moment, so a signal to the whole process group does not kill it."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _run_worker(encoded_settings: bytes, listener: socket.socket, receiver: Connection) -> None:
    def stop_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    def reloads() -> Iterator[Settings]:
        with suppress(EOFError):
            while True:
                yield msgspec.json.decode(receiver.recv_bytes(), type=Settings)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    settings = msgspec.json.decode(encoded_settings, type=Settings)
    configure_logging(settings)
    try:
        _work(start_engine(settings), listener, reloads())
    except KeepwarmError as error:
        log.error("%s", error)


def _supervise(
    load: Callable[[], Settings], settings: Settings, listener: socket.socket, hang_ups: _Signals, banner: str
) -> None:
    stops = _Signals(signal.SIGTERM, signal.SIGINT)
    workers = [_Worker(settings, listener) for _ in range(settings.workers)]
    log.info("%s", banner)
    while not stops.pending.poll():
        ready = wait([stops.pending, hang_ups.pending, *(worker.process.sentinel for worker in workers)])
        if hang_ups.pending in ready:
            hang_ups.take()
            if reloaded := reread(load, settings):
                settings = reloaded
                for worker in workers:
                    worker.reload(settings)
        elif not stops.pending.poll():
            log.error("A worker process has stopped unexpectedly, and a new one will take its place.")
            if not stops.pending.poll(1):
                workers = [each if each.process.is_alive() else _Worker(settings, listener) for each in workers]
    listener.close()
    for worker in workers:
        worker.process.terminate()
    for worker in workers:
        worker.process.join()
