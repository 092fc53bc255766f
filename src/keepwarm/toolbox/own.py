"""The changes that a conversation makes for itself. They are stored, so they apply in every worker and after a restart.

A function cannot be stored. The process that was given it remembers it, and any other looks for it by its name.
"""

import uuid
from collections import Counter, OrderedDict
from dataclasses import replace

import msgspec

from keepwarm.api.tools import Tool, read_tool
from keepwarm.store import chats
from keepwarm.store.versions.terms import Kind
from keepwarm.toolbox.entries import WITH_KEYWORDS, ToolEntry, conversation_owner, from_code
from keepwarm.toolbox.errors import log
from keepwarm.toolbox.journal import Journal
from keepwarm.toolbox.naming import look_up, name_of
from keepwarm.toolbox.steps import Steps, ToolStep

_REMEMBERED = 10_000
_NARROWING = ("remove", "rollback")
_remembered: OrderedDict[tuple[str, ...], ToolStep] = OrderedDict()


class _Stored(msgspec.Struct):
    """Stored, so a new field needs a default."""

    verb: str
    name: str
    condition: str | None  # as `module:name`, empty if it has no such name, or None if the step has no condition
    undoes: str = ""  # the digest that a rollback leaves
    # A step that takes a tool away needs none of the rest.
    definition: str = ""
    function: str = ""
    kinds: frozenset[Kind] = frozenset()
    defer: bool = False
    timeout: float | None = None


class OwnSteps:
    """Call its methods with the catalogue's lock held."""

    def __init__(self, journal: Journal, id: str) -> None:
        self.steps: Steps = {}
        self.id = self._key = id
        self.owner = conversation_owner(id or uuid.uuid4().hex)
        self._journal, self._database = journal, journal.database
        self._changes: dict[str, ToolStep] = {}  # oldest first
        self._unsaved: dict[str, ToolStep] = {}
        self._position = 0
        self._conditions = Counter[str]()
        self._has_read = False

    def known_as(self, first_call: str) -> bool:
        """A conversation without an id is known by its first call. Says whether that is news.

        Others may be handed the same history, so such a conversation stores only what takes a tool away.
        """
        is_news, self._key = not self._key, self._key or first_call
        return is_news

    def add(self, step: ToolStep) -> None:
        digest = "" if step.verb == "remove" else (step.undoes or step.entry).digest
        change = f"{step.verb} {step.entry.name} {digest}"
        if step.when:
            # A program that sets the same conditions for each web request replaces the ones that it set before.
            self._conditions[change] += 1
            change += f" when {self._conditions[change]}"
        earlier = self._changes.get(change)
        is_stored = earlier and self.steps[step.entry.name][-1] is earlier and _encode(earlier) == _encode(step)
        self._put(change, step)
        if is_stored and change not in self._unsaved:
            self._remember(change, step)
        elif self.id or step.verb in _NARROWING:
            self._unsaved.pop(change, None)
            self._unsaved[change] = step
        self.synchronise()

    def synchronise(self) -> None:
        """Save what was changed here, and take in what other workers have changed."""
        if not self._key:
            return
        # A conversation with an id does not start without its changes, since a tool that it removed would run.
        with self._journal.tolerating_store_faults(unless=bool(self.id) and not self._has_read):
            for change, step in list(self._unsaved.items()):
                chats.add_step(self._database, self._key, self._journal.app, change, _encode(step))
                self._remember(change, step)
                del self._unsaved[change]
            stored_since = chats.steps_after(self._database, self._key, self._journal.app, self._position)
            for position, change, text in stored_since:
                self._position = position
                mine = self._changes.get(change)
                self._put(change, mine if mine and _encode(mine) == text else self._restore(change, text))
            self._has_read = True

    def _put(self, change: str, step: ToolStep) -> None:
        steps = self.steps.setdefault(step.entry.name, [])
        if earlier := self._changes.get(change):
            steps.remove(earlier)
        self._changes[change] = step
        steps.append(step)

    def _place(self, change: str) -> tuple[str, ...]:
        """A closure can hold one user's data, so it is found again only by the conversation that it was given to."""
        return self._database.name, self._journal.app, self._key, change

    def _remember(self, change: str, step: ToolStep) -> None:
        if not self.id:
            return
        _remembered.pop(self._place(change), None)
        _remembered[self._place(change)] = step
        if len(_remembered) > _REMEMBERED:
            _remembered.popitem(last=False)

    def _restore(self, change: str, text: str) -> ToolStep:
        stored = msgspec.json.decode(text, type=_Stored)
        known = _remembered.get(self._place(change))
        if known and _encode(known) == text and known.entry.server is None:
            return replace(known, restored=True)
        when = None
        if stored.condition is not None:
            # Without its condition, a step errs towards keeping the tool away.
            when = look_up(stored.condition) or (_always if stored.verb in _NARROWING else _never)
        if stored.verb in _NARROWING:
            named = ToolEntry(Tool(stored.name, stored.undoes, b"{}", "custom", False), "")
            return ToolStep(named, stored.verb, when=when, undoes=named if stored.undoes else None, restored=True)
        return ToolStep(self._entry(stored), stored.verb, when=when, kinds=stored.kinds, restored=True)

    def _entry(self, stored: _Stored) -> ToolEntry:
        tool = read_tool(stored.definition.encode())
        entry = ToolEntry(tool, self.owner, None, stored.defer, stored.timeout, source=stored.function)
        if function := look_up(stored.function.removesuffix(WITH_KEYWORDS)):
            if stored.function.endswith(WITH_KEYWORDS):
                found = from_code(entry.definition(), function, None, None, None)
            else:
                found = from_code(function, None, entry.name, None, None)
            if found.definition().get("input_schema") == entry.definition().get("input_schema"):
                return replace(entry, call=found.call)
        if tool.kind == "custom":
            log.warning("This process has no function for %s. Give it to the conversation again.", entry.name)
        return entry


def _encode(step: ToolStep) -> str:
    entry = step.entry
    stored = _Stored(step.verb, entry.name, name_of(step.when) if step.when else None)
    if step.undoes:
        stored.undoes = step.undoes.digest
    if step.verb not in _NARROWING:
        stored.definition, stored.function = entry.tool.definition.decode(), entry.source
        stored.kinds, stored.defer, stored.timeout = step.kinds, entry.defer, entry.timeout
    return msgspec.json.encode(stored, order="deterministic").decode()


def _always(_: object) -> bool:
    return True


def _never(_: object) -> bool:
    return False
