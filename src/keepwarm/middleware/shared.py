"""One engine for all middleware with the same settings and clock, since applications make a client per request."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from types import BuiltinMethodType, MethodType
from typing import Any

from keepwarm import forks
from keepwarm.analysis.spend import counter_of
from keepwarm.api.codec import encode
from keepwarm.engine import Engine, background
from keepwarm.errors import SettingsError
from keepwarm.settings import Settings, load_settings
from keepwarm.store.base import Database
from keepwarm.store.database import open_database

Clock = Callable[[], float]


class Shared:
    """The threads stop and the store closes as soon as no middleware and no running call refers to this."""

    def __init__(self, settings: Settings, clock: Clock | None) -> None:
        self.clock = clock  # the application's own, if it gave one
        self._starters: dict[int, object] = {}  # by process, as is the next
        self._stops: dict[int, threading.Event] = {}
        self._database = open_database(settings.state)
        weakref.finalize(self, _close, self._database, self._stops).atexit = False
        self.engine = Engine(settings, self._database, clock or time.time)
        self._housekeeping = background.Housekeeping(self.engine, counter_of(self.engine))
        self.serves_async = False
        self.warned_of: set[str] = set()  # unknown upstreams
        self._database.close()  # so that a server which forks from C after loading the application inherits nothing

    def start_threads(self) -> None:
        """Once in each process, since threads do not survive a fork. Nor might a lock, so there is none."""
        claim = object()
        if self._starters.setdefault(os.getpid(), claim) is claim and self.clock is None:
            self._stops[os.getpid()] = background.start(self.engine, counter_of(self.engine)).stop

    def refresh_due(self) -> int:
        sent = self.engine.keep_alive.refresh_due() if self.engine.keep_alive else 0
        if self.clock:  # No thread does it then.
            with forks.held_off():
                self._housekeeping.run_due()
        return sent

    def has_lost_its_store(self) -> bool:
        return self._database.is_replaced()


def _close(database: Database, stops: dict[int, threading.Event]) -> None:
    if stop := stops.get(os.getpid()):
        stop.set()
    database.close()


class _Registry:
    def __init__(self) -> None:
        self._in_use: weakref.WeakValueDictionary[tuple[object, ...], Shared] = weakref.WeakValueDictionary()
        self._renew_lock()
        forks.in_each_child(self._renew_lock)

    def _renew_lock(self) -> None:
        self._opening = threading.Lock()

    def share(self, settings: Settings, clock: Clock | None) -> Shared:
        # A bound method is a new object each time, but equal to the last. Other clocks need not be hashable.
        which_clock = clock if isinstance(clock, MethodType | BuiltinMethodType) else id(clock)
        key = os.getcwd(), encode(settings), which_clock  # `state` may be a relative path
        with self._opening:
            shared = self._in_use.get(key)
            if shared is None or shared.has_lost_its_store():
                shared = self._in_use[key] = Shared(settings, clock)
        return shared


share = _Registry().share


def share_as_asked(config: str | Path | None, keywords: dict[str, Any], clock: Clock | None) -> Shared:
    """Takes the arguments of `Middleware` and `attach`."""
    if not (clock is None or callable(clock)):
        raise SettingsError(f"clock must be a function that gives the time in seconds, not {clock!r}.")
    with forks.held_off():
        return share(load_settings(config, **keywords), clock)
