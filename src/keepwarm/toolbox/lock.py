"""The lock that guards a toolbox's shared state."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from keepwarm import forks


class Lock:
    """Re-entrant. A fork waits until it is free, so that no child inherits a change that is half made."""

    def __init__(self) -> None:
        self._renew()
        forks.in_each_child(self._renew)  # a fork does not wait for ever

    def _renew(self) -> None:
        self._lock = threading.RLock()

    @contextmanager
    def held(self) -> Iterator[None]:
        with forks.held_off(), self._lock:
            yield
