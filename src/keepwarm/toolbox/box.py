"""The Toolbox: one catalogue of functions and MCP servers, for many conversations."""

import asyncio
import os
from collections.abc import Mapping
from typing import Any, Self

from keepwarm.store import versions
from keepwarm.toolbox.changes import check_condition
from keepwarm.toolbox.config import read_servers, require_mcp
from keepwarm.toolbox.conversation import Conversation
from keepwarm.toolbox.errors import ToolboxError
from keepwarm.toolbox.steps import Condition, ToolStep
from keepwarm.toolbox.stock import Stock


class Toolbox(Stock):
    """Decides which tools each request has, and runs them. Safe to share between threads and event loops.

    `state`, `config` and `labels` are the gateway's settings of those names, and have the same defaults.
    Close it, or use it in a `with`, to stop its MCP servers before the program ends.
    """

    def conversation(
        self, id: str | None = None, *, model: str | None = None, state: dict[str, Any] | None = None
    ) -> Conversation:
        """Give an `id` to find the conversation's tools and its own changes again, in any worker and after a restart.

        `model` sets the context window for deferral="auto". `state` is yours, for conditions to read.
        """
        return Conversation(self, id, model, {} if state is None else state)

    def add_mcp(
        self,
        servers: str | os.PathLike[str] | Mapping[str, Any],
        *,
        timeout: float | None = None,
        when: Condition | None = None,
    ) -> None:
        """Start the servers of an `mcpServers` file or table, all at once and in the background."""
        check_condition(when)
        require_mcp()
        configs = read_servers(servers)
        if clashes := sorted(configs.keys() & self._connections.keys()):
            raise ToolboxError(f"The toolbox already has an MCP server named {clashes[0]!r}. Call remove_mcp first.")
        for name, config in configs.items():
            self._connect(name, config, timeout, when)

    def remove_mcp(self, name: str, *, reason: str = "") -> None:
        """Stop a server and remove its tools."""
        self._reconnect()
        with self._catalogue.lock.held():
            if name not in self._connections:
                raise ToolboxError(f"There is no MCP server named {name!r}. There are: {', '.join(self._connections)}")
            server, task, _ = self._connections.pop(name)
            task.cancel()
            self._removed_servers.add(name)
            for steps in list(self._catalogue.steps.values()):
                if steps[-1].entry.server is server:
                    self._make(ToolStep(steps[-1].entry, "remove", reason=reason or "its server was removed"))

    def pin(self, *patterns: str) -> None:
        """Always load the tools whose names match, such as "mcp__files__read_*"."""
        self._catalogue.pin(list(patterns))

    def servers(self) -> dict[str, str]:
        """Each server's status: starting, connected, or unavailable with the cause."""
        return {name: connection.server.status for name, connection in self._connections.items()}

    def held(self) -> list[versions.Version]:
        """This toolbox's changes that wait for an operator."""
        self._catalogue.synchronise()
        waiting = versions.held(self.database, self._catalogue.journal.app)
        return [version for version in waiting if self._catalogue.knows(version)]

    def approve(self, name: str, version: int | None = None, *, reason: str = "") -> None:
        """As `keepwarm tools approve`, for an application that asks its operator itself."""
        self._catalogue.synchronise()
        versions.approve(self.database, name, version, by="operator", reason=reason, app=self._catalogue.journal.app)

    def reject(self, name: str, version: int | None = None, *, reason: str = "") -> None:
        self._catalogue.synchronise()
        versions.reject(self.database, name, version, by="operator", reason=reason, app=self._catalogue.journal.app)

    def close(self) -> None:
        if self._stop.alive:
            self._stop()
            try:
                self._catalogue.synchronise()
            finally:
                self.database.close()

    async def aclose(self) -> None:
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
