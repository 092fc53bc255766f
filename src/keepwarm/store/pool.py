"""The connections of one process."""

import os
from collections.abc import Callable
from typing import Any

from keepwarm import forks


class Pool:
    """Idle connections, at most one for each thread that has used the store at once. None is kept across a fork."""

    def __init__(
        self, connect: Callable[[], Any], usable: Callable[[Any], bool], disown: Callable[[Any], None]
    ) -> None:
        """`disown` disposes of an idle connection that another process opened."""
        self._connect, self._usable, self._disown = connect, usable, disown
        self._idle: list[Any] = []
        self._lent: set[object] = set()
        self._process = os.getpid()
        self.forked_in_use = False  # this process was born while a connection was lent

    def take(self, loan: object) -> Any:
        """Call it with forks held off, and `give_back` even if it fails."""
        self.notice_fork()
        self._lent.add(loan)
        while connection := self._pop():
            if self._usable(connection):
                return connection
            connection.close()
        return self._connect()

    def give_back(self, loan: object, connection: Any) -> None:
        if connection and loan in self._lent:
            self._idle.append(connection)
        self._lent.discard(loan)

    def add(self, connection: Any) -> None:
        self._idle.append(connection)

    def notice_fork(self) -> None:
        """Servers that fork from C, such as uWSGI, run no hooks, so only the process id tells."""
        if self._process != os.getpid():
            self.forked_in_use |= bool(self._lent)
            self._process, self._lent = os.getpid(), set()
            while connection := self._pop():
                self._disown(connection)

    def close(self) -> None:
        with forks.held_off():
            self.notice_fork()
            while connection := self._pop():
                connection.close()

    def _pop(self) -> Any:
        try:
            return self._idle.pop()
        except IndexError:
            return None
