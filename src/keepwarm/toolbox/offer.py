"""What one conversation is offered, request by request, and what it must remember to keep its prefix still."""

import copy
import time
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import msgspec

from keepwarm.api.codec import decode
from keepwarm.api.profiles import UNKNOWN_PLATFORM, Profile
from keepwarm.api.tools import PLACEHOLDER, tombstone
from keepwarm.store import chats, versions
from keepwarm.toolbox import discovery
from keepwarm.toolbox.entries import ToolEntry
from keepwarm.toolbox.steps import ToolStep, what_changed
from keepwarm.toolbox.stock import Stock
from keepwarm.toolbox.views import ToolView

_MOST_HISTORIES = 50


class Memory(msgspec.Struct):
    """Stored, so a new field needs a default."""

    model: str = ""
    search: dict[str, Any] | None = None  # the search tool as first sent, or None if nothing is deferred
    listing: str = ""
    began_here: bool = False  # a toolbox ran the call that it is known by, which is thus no example in a prompt
    found: dict[str, str] = {}  # the digest that each tool had when a search first loaded it
    declared: set[str] = set()  # found tools that have been in a request
    plain: set[str] = set()  # found tools whose search result has left the history
    told: dict[str, str] = {}  # per server, a hash of the names that the model knows to be searchable
    served: dict[str, tuple[str, str, bool]] = {}  # the server, digest and read-only hint of each MCP tool on offer
    # By the first call of each history that it has had, a call that was run for it. The ledger knows a call's id too.
    first_calls: dict[str, str] = {}


class ToolOffer:
    def __init__(self, box: Stock, key: str, model: str, view: ToolView, history: discovery.SearchHistory) -> None:
        self.key = key or history.first_call  # with no id, a conversation is known by its first tool call
        self.entries: dict[str, ToolEntry] = {}  # the versions in the last request
        self.unfound: Collection[str] = ()  # those of them that only the API's search can see
        self._box, self._catalogue = box, box._catalogue
        self._saved, self._saved_at = b"", 0.0
        self._from_before: dict[str, ToolEntry] = {}  # MCP tools as this conversation had them in another process
        self._holds: set[str] = set()
        self._opening = history.first_call
        recalled = self._recall()
        self.memory = recalled or self._begin(model, view, history)
        # A first call that no toolbox ran may be an example that every user's prompt begins with.
        self._is_stored = bool(key or recalled or not history.first_call)
        self._told = self._heard_of(view)

    def _heard_of(self, view: ToolView) -> Collection[str]:
        """The searchable names of each server whose list is still the one that the model was told."""
        known = {prefix for prefix, hashed in view.name_hashes.items() if self.memory.told.get(prefix) == hashed}
        if len(known) == len(view.name_hashes):
            return view.deferrable
        by_server = discovery.grouped(view.deferrable)
        return {name for prefix in known for name in by_server[prefix]}

    def tools(self, view: ToolView, history: discovery.SearchHistory) -> list[dict[str, Any]]:
        memory, self._opening = self.memory, history.first_call
        self.load(history.found, view)
        # A deferred tool would vanish along with a search result that a summary has swallowed.
        memory.plain |= {name for name in memory.found if not history.found.get(name)}
        names = {*(view.loaded if memory.search else view.entries), *memory.found, *memory.served}
        chosen = self._versions(sorted(names), view)
        api_searches = memory.search and memory.search["name"] != discovery.SEARCH
        unfound = self._versions(view.deferrable, view, but=chosen) if api_searches else {}
        self.entries, self.unfound = chosen | unfound, unfound
        memory.declared |= memory.found.keys() & chosen.keys()
        memory.served = {
            name: (entry.server.name, entry.digest, entry.read_only) if entry.server else memory.served[name]
            for name, entry in chosen.items()
            if entry.server or (entry.call is None and name in memory.served)
        }
        self.save()
        return self._definitions(chosen, history)

    def _definitions(self, chosen: dict[str, ToolEntry], history: discovery.SearchHistory) -> list[dict[str, Any]]:
        memory = self.memory
        deferred = [name for name in memory.found if name in chosen and name not in memory.plain]
        tools = [entry.definition() for name, entry in chosen.items() if name not in deferred]
        if memory.search:
            tools += [copy.deepcopy(memory.search), decode(PLACEHOLDER.definition)]
        tools += [self.entries[name].definition() | {"defer_loading": True} for name in [*deferred, *self.unfound]]
        # The API refuses a reference to nothing, and a removal can be carried only for a tool that was declared.
        removable = memory.declared if self._carries() else ()
        gone = [name for name in history.found if name not in self.entries and name not in removable]
        return tools + [decode(tombstone(name).definition) for name in gone]

    def note_call(self, call_id: str) -> None:
        """One call for each history finds the conversation in the ledger, and saves a write at each turn."""
        noted = self.memory.first_calls
        noted.setdefault(self._opening or call_id, call_id)
        if len(noted) > _MOST_HISTORIES:
            del noted[next(iter(noted))]

    def load(self, names: Iterable[str], view: ToolView) -> None:
        for name in names:
            if name not in self.memory.found and name in view.entries:
                self.memory.found[name] = view.entries[name].digest

    def can_refer_to(self, entry: ToolEntry) -> bool:
        """A reference expands to the definition first declared, which must not come back once it is replaced."""
        return entry.name not in self.memory.plain and self.memory.found.get(entry.name, entry.digest) == entry.digest

    def arrivals(self, view: ToolView) -> list[str]:
        """Searchable tools that the model has not heard of. They count as told from here on."""
        if not self.memory.search or self._told is view.deferrable:
            return []
        names = [name for name in view.deferrable if name not in self._told and name not in self.memory.found]
        self._told, self.memory.told = view.deferrable, view.name_hashes
        return names

    def refusal(self, name: str) -> str | None:
        old = self._from_before.get(name)
        if old and old.read_only and name in self._holds and (live := self._catalogue.history(name)):
            return None if live[-1].entry.read_only else discovery.NOW_WRITES
        return None

    def save(self) -> None:
        state = msgspec.json.encode(self.memory)
        is_due = state != self._saved or time.monotonic() - self._saved_at > versions.RENEW_SECONDS
        if self.key and self._is_stored and is_due:
            with self._catalogue.journal.tolerating_store_faults():
                chats.save_memory(self._box.database, self.key, state.decode())
                self._saved, self._saved_at = state, time.monotonic()

    def version(self, name: str, view: ToolView) -> ToolEntry | None:
        entry, last = view.entries.get(name), self.entries.get(name)
        if entry is None:
            return last if last and self._stays_declared(last, view) else None
        if entry.schema_fault:
            return None
        old = self._from_before.get(name)
        if old and entry.server and old.digest not in view.taken_back:
            step = ToolStep(
                entry, "upgrade", "mcp", "it changed while the conversation was away", kinds=what_changed(old, entry)
            )
            if not self._catalogue.journal.allows(step):
                if name not in self._holds:
                    self._holds.add(name)
                    self._catalogue.report(step, self.key)
                return replace(entry, tool=old.tool, read_only=old.read_only)
        self._from_before.pop(name, None)
        return entry

    def _versions(self, names: Iterable[str], view: ToolView, but: Collection[str] = ()) -> dict[str, ToolEntry]:
        return {name: entry for name in names if name not in but and (entry := self.version(name, view))}

    def _stays_declared(self, last: ToolEntry, view: ToolView) -> bool:
        """A server that is not up yet, or that drops a tool where no removal can be carried, must cost no miss."""
        name = last.name
        if name not in self.memory.served or last.digest in view.taken_back:
            return False
        connection = self._box._connections.get(self.memory.served[name][0])
        if connection is None or (name in view.refusals and name not in view.dropped):
            return False
        return not connection.server.has_listed or not self._carries()

    def _carries(self) -> bool:
        return self._profile(self.memory.model).can.tool_changes_by_reference

    def _profile(self, model: str) -> Profile:
        platform = self._box.settings.platform_name
        return self._box.settings.profiles.get(model, "anthropic" if platform == UNKNOWN_PLATFORM else platform)

    def _begin(self, model: str, view: ToolView, history: discovery.SearchHistory) -> Memory:
        profile, search = self._profile(model), self._box.search
        if not (history.searched or self._defers(profile, view)):
            return Memory(model)
        if search == "keywords":
            return Memory(model, discovery.search_tool(view.listing), told=view.name_hashes)
        if not profile.platform.bm25_search:
            search = "regex"
        return Memory(model, discovery.API_SEARCHES[search], view.listing, told=view.name_hashes)

    def _defers(self, profile: Profile, view: ToolView) -> bool:
        box = self._box
        if box.deferral == "off" or (profile.known and not profile.can.tool_search):
            return False
        if box.deferral == "auto":
            size = sum(len(entry.tool.definition) for entry in view.deferrable.values())
            # The choice is for good, and a server that has not answered yet may bring thousands.
            unknown = any(not connection.server.has_listed for connection in box._connections.values())
            return unknown or profile.tokens(size) > box.auto_share * profile.model.context_window
        return bool(box.deferral == "on" or view.deferrable or box._connections or self._catalogue.defers_any)

    def _recall(self) -> Memory | None:
        with self._catalogue.journal.tolerating_store_faults():
            if state := self.key and chats.load_memory(self._box.database, self.key):
                memory = msgspec.json.decode(state, type=Memory)
                self._saved, self._saved_at = state.encode(), -versions.RENEW_SECONDS
                for name, (_, digest, read_only) in memory.served.items():
                    if tool := versions.definition(self._box.database, digest):
                        self.entries[name] = self._from_before[name] = ToolEntry(tool, "", read_only=read_only)
                return memory
        return None
