"""One worker's engine and its chores. A reload replaces the engine, and so does the arrival of a late store."""

import asyncio
import logging
import threading
from contextlib import suppress

from keepwarm.analysis.spend import counter_of
from keepwarm.engine import Engine, background
from keepwarm.errors import StoreError, StoreUnreachable
from keepwarm.gateway.handler import Gateway
from keepwarm.settings import Settings
from keepwarm.store.database import connect_to, open_database

log = logging.getLogger("keepwarm")
_TRY_AGAIN_SECONDS = 0.5


def start_engine(settings: Settings) -> Engine:
    """A database that is away does not stop it. Any other fault of the store or the settings does."""
    try:
        return _open_engine(settings)
    except StoreUnreachable as error:
        log.error("%s. The gateway starts without the store, and will use it once it answers.", str(error).rstrip("."))
    stand_in = connect_to(settings.state)
    stand_in.is_absent = True
    engine = Engine(settings, stand_in)
    engine.backlog.store_is_down = True
    return engine


def _open_engine(settings: Settings) -> Engine:
    database = open_database(settings.state)
    try:
        return Engine(settings, database)
    except BaseException:
        database.close()
        raise


class Service:
    """Create and use it on the event loop. A running request keeps the engine that it began with."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.gateway = engine, Gateway(engine)
        self._loop, self._stopping = asyncio.get_running_loop(), threading.Event()
        self._chores: background.Running | None = None
        self._restart_chores()
        if engine.ledger.database.is_absent:
            threading.Thread(target=self._wait_for_the_store, name="keepwarm-waiting", daemon=True).start()

    def reload(self, settings: Settings) -> None:
        self._use(self.engine.with_settings(settings))

    def stop_chores(self) -> None:
        self._stopping.set()
        if self._chores:
            self._chores.stop.set()

    async def close(self) -> None:
        await self.gateway.close()
        if self._chores:
            await asyncio.to_thread(self._chores.wait_until_stopped)

    def _use(self, engine: Engine) -> None:
        self.engine = engine
        self.gateway.use(engine)
        self._restart_chores()

    def _restart_chores(self) -> None:
        if self._chores:
            self._chores.stop.set()
        if not (self._stopping.is_set() or self.engine.ledger.database.is_absent):
            self._chores = background.start(self.engine, counter_of(self.engine))

    def _wait_for_the_store(self) -> None:
        """A store that turns out to be the wrong one is reported and left alone, since clients rely on this worker."""
        reported = ""
        while not self._stopping.wait(_TRY_AGAIN_SECONDS):
            try:
                engine = _open_engine(self.engine.settings)
            except StoreError as error:
                if str(error) != reported:
                    log.error("%s", reported := str(error))
                continue
            with suppress(RuntimeError):  # The loop has closed meanwhile.
                self._loop.call_soon_threadsafe(self._take_the_store, engine)
            return

    def _take_the_store(self, engine: Engine) -> None:
        engine.reader = self.engine.reader  # A second one would double the memory that is set aside for it.
        engine.backlog = self.engine.backlog
        self._use(engine.with_settings(self.engine.settings))  # They may have been reloaded while it was opening.
        log.info("The store %s has been reached, and is now in use.", engine.ledger.database.name)
