"""The `serve` process: one worker, or several that share the socket and the store."""

import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import threading

import msgspec

from keepwarm.api.profiles import UNKNOWN_PLATFORM
from keepwarm.engine import Engine
from keepwarm.errors import KeepwarmError
from keepwarm.gateway import server
from keepwarm.gateway.logs import configure_logging
from keepwarm.settings import Settings
from keepwarm.store.database import open_database

log = logging.getLogger("keepwarm")


def serve(settings: Settings) -> None:
    configure_logging(settings)
    listener = server.listen(settings)
    engine = Engine(settings, open_database(settings.state))
    warn_of_unknown_upstream(settings)
    banner = (
        f"keepwarm is listening on {server.url_of(listener)}, in front of {settings.upstream} "
        f"({settings.platform_name}), with its state in {engine.ledger.database.name}"
    )
    if settings.workers == 1:
        _work(engine, listener, banner)
    else:
        engine.ledger.database.close()
        _supervise(settings, listener, banner)


def warn_of_unknown_upstream(settings: Settings) -> None:
    if settings.platform_name == UNKNOWN_PLATFORM:
        log.warning(
            "%s is an unknown upstream, so no change will be carried: a look-alike API may ignore inserted messages "
            "silently. If it leads to Claude, name the platform, as in --platform anthropic.",
            settings.upstream,
        )


def _work(engine: Engine, listener: socket.socket, banner: str = "") -> None:
    async def main() -> None:
        async with server.serving(engine, listener):
            server.tune_process()
            await server.until_signalled(lambda: log.info("%s", banner) if banner else None)

    server.run(main())
    engine.ledger.database.close()


def _worker(encoded_settings: bytes, listener: socket.socket) -> None:
    def stop_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    settings = msgspec.json.decode(encoded_settings, type=Settings)
    configure_logging(settings)
    try:
        _work(Engine(settings, open_database(settings.state)), listener)
    except KeepwarmError as error:
        log.error("%s", error)


def _supervise(settings: Settings, listener: socket.socket, banner: str) -> None:
    def start() -> multiprocessing.process.BaseProcess:
        process = multiprocessing.get_context("spawn").Process(
            target=_worker, args=(msgspec.json.encode(settings), listener)
        )
        process.start()
        return process

    # An exception from the signal could come while a worker is half started, and then nobody would stop that one.
    stopped, stop = multiprocessing.Pipe(duplex=False)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.send_bytes(b""))
    workers = [start() for _ in range(settings.workers)]
    log.info("%s", banner)
    while True:
        multiprocessing.connection.wait([stopped, *(worker.sentinel for worker in workers)])
        if not stopped.poll():
            log.error("A worker stopped. Another takes its place.")
        if stopped.poll(1):
            break
        workers = [worker if worker.is_alive() else start() for worker in workers]
    listener.close()
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.join()
