"""What the conversations of one toolbox share: its settings, its catalogue, its running servers and its index."""

import time
import weakref
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from keepwarm import forks
from keepwarm.policy.governor import Governor
from keepwarm.settings import load_settings
from keepwarm.store.database import open_database
from keepwarm.text import printable
from keepwarm.toolbox.catalogue import Catalogue
from keepwarm.toolbox.changes import Changes
from keepwarm.toolbox.config import ServerConfig
from keepwarm.toolbox.entries import ToolEntry
from keepwarm.toolbox.errors import ToolboxError, log
from keepwarm.toolbox.listings import Listings
from keepwarm.toolbox.lock import Lock
from keepwarm.toolbox.running import Background
from keepwarm.toolbox.steps import Condition

if TYPE_CHECKING:
    from mcp import types

    from keepwarm.search import ToolIndex
    from keepwarm.toolbox.servers import Server


class _RunningServer(NamedTuple):
    server: "Server"
    task: Future[None]
    deadline: float  # until when a request waits for the first list


def _close_all(*loops: Background) -> None:
    for loop in loops:
        loop.close()


class Stock(Changes):
    """The part of a Toolbox that its conversations use."""

    def __init__(
        self,
        *,
        deferral: Literal["off", "on", "auto"] | None = None,
        auto_share: float = 0.1,
        search: Literal["keywords", "regex", "bm25"] = "keywords",
        semantic: bool | str | Path = False,
        timeout: float = 120,
        startup_timeout: float = 10,
        state: str | Path | None = None,
        config: str | Path | None = None,
        labels: str | Mapping[str, str] | None = None,
    ) -> None:
        if deferral not in (None, "off", "on", "auto"):
            raise ToolboxError(f'deferral must be "off", "on" or "auto", not {deferral!r}.')
        if search not in ("keywords", "regex", "bm25"):
            raise ToolboxError(f'search must be "keywords", or the API\'s "regex" or "bm25", not {search!r}.')
        if not (0 <= auto_share <= 1 and timeout > 0 and startup_timeout >= 0):
            raise ToolboxError("auto_share must be from 0 to 1, and the time-outs must be positive seconds.")
        self.deferral, self.auto_share, self.search = deferral, auto_share, search
        self.timeout, self._startup_timeout, self._semantic = timeout, startup_timeout, semantic
        self.settings = load_settings(
            config, state=state, labels=dict(labels) if isinstance(labels, Mapping) else labels
        )
        self.database = open_database(self.settings.state)
        self._catalogue = Catalogue(Governor(self.database, self.settings), self.settings.default_labels.get("app", ""))
        self._connections: dict[str, _RunningServer] = {}
        self._removed_servers: set[str] = set()
        self._server_loop = Background()
        self._call_loop = Background()  # apart, so that an async tool that blocks stalls no server
        self._index = lru_cache(8)(self._build_index)
        self._indexing = Lock()
        self._stop = weakref.finalize(self, _close_all, self._call_loop, self._server_loop)
        self._has_forked = False
        forks.in_each_child(self._leave_inherited)

    def _connect(self, name: str, config: ServerConfig, timeout: float | None, when: Condition | None) -> None:
        from keepwarm.toolbox.servers import Server  # importing mcp takes long, and many toolboxes need none

        self._reconnect()
        catalogue = self._catalogue
        listings = Listings(catalogue, name, config, timeout, when, replaced=name in self._removed_servers)

        def on_list(tools: "list[types.Tool]") -> None:
            with catalogue.lock.held():
                if name in self._connections and self._connections[name].server is server:
                    listings.take(server, tools)

        with catalogue.lock.held():
            self._start(server := Server(name, config, on_list))

    def _start(self, server: "Server") -> None:
        task = self._server_loop.submit(server.keep_connected())
        self._connections[server.name] = _RunningServer(server, task, time.monotonic() + self._startup_timeout)

    def _leave_inherited(self) -> None:
        """A forked worker has none of the threads that ran the loops."""
        self._server_loop.leave_inherited()
        self._call_loop.leave_inherited()
        self._has_forked = True

    def _reconnect(self) -> None:
        """A forked worker starts servers of its own, but only once it uses the toolbox."""
        with self._catalogue.lock.held():
            if not self._has_forked:
                return
            for server, _, _ in self._connections.values():
                server.disconnect()
                self._start(server)
            self._has_forked = False

    def _wait_for_servers(self) -> None:
        if not self._stop.alive:
            raise ToolboxError("This toolbox is closed.")
        if self._has_forked:
            self._reconnect()
        for server, _, deadline in list(self._connections.values()):
            if not server.settled.wait(max(0, deadline - time.monotonic())):
                server.settled.set()
                log.warning("The MCP server %s is slow to start. Its tools will join later.", printable(server.name))

    def _find(self, entries: Iterable[ToolEntry], query: str, limit: int) -> list[str]:
        with self._indexing.held():
            index = self._index(tuple(entries))
        return index.search(query, limit)

    def _build_index(self, entries: tuple[ToolEntry, ...]) -> "ToolIndex":
        from keepwarm.search import ToolIndex

        return ToolIndex([entry.definition() for entry in entries], semantic=self._semantic)
