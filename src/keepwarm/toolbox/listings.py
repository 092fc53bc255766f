"""Turning an MCP server's lists into steps.

The first list is compared with what the store knows from earlier runs, so that a restart lets no change through.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from keepwarm.store import versions
from keepwarm.store.versions import Standing
from keepwarm.store.versions.owners import Asker
from keepwarm.store.versions.terms import Kind
from keepwarm.toolbox.catalogue import Catalogue
from keepwarm.toolbox.config import ServerConfig
from keepwarm.toolbox.entries import ToolEntry, from_mcp, mcp_name, owner_for
from keepwarm.toolbox.steps import Condition, ToolStep, what_changed

if TYPE_CHECKING:
    from mcp import types

    from keepwarm.toolbox.servers import Server

_DECLARED = frozenset[Kind](["declare"])


class Listings:
    def __init__(
        self,
        catalogue: Catalogue,
        name: str,
        config: ServerConfig,
        timeout: float | None,
        when: Condition | None,
        *,
        replaced: bool,
    ) -> None:
        """`replaced` says that the application has removed this server and added it again, so it chose the new list."""
        self._timeout, self._when, self._replaced = timeout, when, replaced
        self._catalogue, self._database = catalogue, catalogue.journal.database
        has_credentials = config.env or config.headers or config.cwd
        credentials = repr((sorted(config.env.items()), sorted(config.headers.items()), config.cwd))
        owner = owner_for(repr((name, config.command, config.args, config.url)), credentials if has_credentials else "")
        self._asker = Asker(owner, catalogue.journal.app)
        self._last: dict[str, ToolEntry] | None = None
        self._standings: dict[str, list[Standing]] = {}
        self._is_known = False

    def take(self, server: "Server", tools: "list[types.Tool]") -> None:
        """Call it with the catalogue's lock held."""
        catalogue, when = self._catalogue, self._when
        is_first = self._last is None
        old, new = self._last or {}, self._entries(server, tools)
        if is_first:
            catalogue.synchronise()
            self._read_past(new)
        verb, reason = ("add", "its first list") if is_first else ("upgrade", "its list changed")
        for name, entry in new.items():
            if name in old and (old[name].digest, old[name].read_only) == (entry.digest, entry.read_only):
                continue
            before, kinds = self._against_past(entry) if is_first or not catalogue.started else (None, None)
            if before and name not in catalogue.steps:
                catalogue.steps[name] = [ToolStep(before, "add", "mcp", when=when, kinds=_DECLARED)]
                catalogue.change(
                    ToolStep(entry, "upgrade", "mcp", "it changed while the program was down", when), kinds
                )
            else:
                catalogue.change(ToolStep(entry, verb, "mcp", reason, when), kinds)
        for name, entry in old.items():
            if name not in new:
                catalogue.change(ToolStep(entry, "remove", "mcp", "it left the list", when))
        if catalogue.started:
            catalogue.synchronise()
        self._last = new

    def _entries(self, server: "Server", tools: "list[types.Tool]") -> dict[str, ToolEntry]:
        entries: dict[str, ToolEntry] = {}
        for tool in tools:
            steps = self._catalogue.history(mcp_name(server.name, tool.name))
            is_a_functions_name = bool(steps) and steps[0].entry.server is None
            name = mcp_name(server.name, tool.name, taken=is_a_functions_name)
            entries.setdefault(name, from_mcp(tool, name, server, self._asker.owner, self._timeout))
        return entries

    def _read_past(self, listed: Mapping[str, ToolEntry]) -> None:
        """Holds on what the server no longer asks for lapse.

        If the store fails, so does the connection, and the server's tools wait until they can be judged.
        """
        self._standings = versions.server_standings(self._database, self._asker)
        for name, standings in self._standings.items():
            for each in self._own(standings):
                self._is_known = True
                if each.refusal == "hold" and name in listed and listed[name].digest != each.digest:
                    versions.lapse(self._database, self._asker, each.digest)

    def _against_past(self, entry: ToolEntry) -> tuple[ToolEntry | None, frozenset[Kind] | None]:
        """The version that was in force, if `entry` changes it, and the kinds of change, if the store tells them."""
        standings, withdrawn = self._standings.get(entry.name, []), self._catalogue.journal.resolver.withdrawn
        own = self._own(standings)
        if not standings:
            return None, _DECLARED | {"add"} if self._is_known and not self._replaced else None
        if own and not any(each.allowed for each in own):
            return None, _DECLARED | own[-1].kinds | (frozenset() if "declare" in own[-1].kinds else {"add"})
        in_force = [each for each in own or standings if each.allowed and each.digest not in withdrawn]
        if not in_force:
            return None, _DECLARED | {"description", "schema"} if own else None
        last = in_force[-1]
        # Under other credentials, or once replaced, a server may list other text. Only its hint is compared.
        is_passed = not own or self._replaced or any(each.digest == entry.digest for each in in_force)
        tool = entry.tool if is_passed else versions.definition(self._database, last.digest)
        before = replace(entry, tool=tool or entry.tool, read_only=last.read_only)
        kinds = what_changed(before, entry)
        if not own or self._replaced:
            kinds = kinds.union(*(each.kinds for each in standings if each.refusal and each.digest == entry.digest))
            kinds -= {"write"} if entry.read_only else set()
            return None, _DECLARED | kinds
        return (before, _DECLARED | kinds) if kinds else (None, _DECLARED)

    def _own(self, standings: list[Standing]) -> list[Standing]:
        return [each for each in standings if each.owner == self._asker.owner]
