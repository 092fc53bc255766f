"""One pipeline for all middleware with the same settings, since applications make a client per request."""

import os
import threading
import weakref
from contextlib import ExitStack

from keepwarm.core.codec import encode
from keepwarm.pipeline import Pipeline, background
from keepwarm.settings import Settings
from keepwarm.store.database import open_database


class Shared:
    """The threads stop and the store closes as soon as no middleware and no running call refers to this."""

    def __init__(self, settings: Settings) -> None:
        self._closing = ExitStack()
        weakref.finalize(self, self._closing.close).atexit = False
        database = open_database(settings.state)
        self._closing.callback(database.close)
        self.pipeline = Pipeline(settings, database)
        self.warned_of: set[str] = set()  # unknown upstreams
        self._starters: dict[int, object] = {}

    def start_threads(self) -> None:
        """Once in each process, since threads do not survive a fork. Nor might a lock, so there is none."""
        claim = object()
        if self._starters.setdefault(os.getpid(), claim) is claim:
            self._closing.callback(background.start(self.pipeline).set)


_in_use: weakref.WeakValueDictionary[tuple[str, bytes], Shared] = weakref.WeakValueDictionary()
_opening = threading.Lock()


def share(settings: Settings) -> Shared:
    key = os.getcwd(), encode(settings)  # `state` may be a relative path
    with _opening:
        shared = _in_use[key] = _in_use.get(key) or Shared(settings)
    return shared
