"""What the store knows of an MCP server from earlier runs. A restart must not let a change through unjudged."""

from collections.abc import Mapping
from dataclasses import replace

from keepwarm.policy.rules import Kind
from keepwarm.policy.succession import Asker
from keepwarm.store import versions
from keepwarm.store.versions import Standing
from keepwarm.toolbox.catalogue import Catalogue
from keepwarm.toolbox.entries import Entry
from keepwarm.toolbox.steps import what_changed

_DECLARED = frozenset[Kind](["declare"])


class Past:
    def __init__(self, catalogue: Catalogue, owner: str, *, replaced: bool) -> None:
        """`replaced` says that the application has removed this server and added it again, so it chose the new list."""
        self._replaced = replaced
        self._catalogue, self._database = catalogue, catalogue.governor.database
        self._asker = Asker(owner, catalogue.app)
        self._standings: dict[str, list[Standing]] = {}
        self._is_known = False

    def read(self, listed: Mapping[str, Entry]) -> None:
        """Call it with the server's first list. Holds on what the server no longer asks for lapse.

        If the store fails, so does the connection, and the server's tools wait until they can be judged.
        """
        self._standings = versions.server_standings(self._database, self._asker)
        for name, standings in self._standings.items():
            for each in self._own(standings):
                self._is_known = True
                if each.refusal == "hold" and name in listed and listed[name].digest != each.digest:
                    versions.lapse(self._database, self._asker, each.digest)

    def judge(self, entry: Entry) -> tuple[Entry | None, frozenset[Kind] | None]:
        """The version that was in force, if `entry` changes it, and the kinds of change, if the store tells them."""
        standings, withdrawn = self._standings.get(entry.name, []), self._catalogue.withdrawn()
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
