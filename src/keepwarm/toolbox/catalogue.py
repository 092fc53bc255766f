"""Every change that was made to a toolbox's tools, as a list of steps for each name."""

from functools import lru_cache
from typing import Any

from keepwarm.policy.governor import Governor
from keepwarm.store import versions
from keepwarm.store.versions.terms import Kind
from keepwarm.toolbox.entries import ToolEntry
from keepwarm.toolbox.errors import ToolboxError
from keepwarm.toolbox.journal import Journal
from keepwarm.toolbox.lock import Lock
from keepwarm.toolbox.steps import Condition, Steps, ToolStep, live_steps, what_changed
from keepwarm.toolbox.views import ToolView, build_view

_STEPS_KEPT = 50  # per tool of a server that keeps changing it


class Catalogue:
    def __init__(self, governor: Governor, app: str) -> None:
        self.steps: Steps = {}
        self.lock = Lock()
        self.started = False  # whether any conversation has been given tools
        self.defers_any = False
        self._pins: list[str] = []
        self._conditions: dict[Condition, None] = {}
        self._view = lru_cache(32)(self._build)
        self.journal = Journal(governor, app, self._view.cache_clear)

    def change(self, step: ToolStep, judged_as: frozenset[Kind] | None = None) -> None:
        """Append a step for every conversation."""
        with self.lock.held():
            self.admit(step)
            if judged_as is not None:
                step.kinds = judged_as
            steps = self.steps.setdefault(step.entry.name, [])
            steps.append(step)
            if step.by == "mcp":
                self._trim(steps)
            self._view.cache_clear()
            self.defers_any |= step.entry.defer
            if step.when:
                self._conditions[step.when] = None

    def admit(self, step: ToolStep, own: Steps | None = None, conversation: str = "") -> None:
        """Work out what a step changes, and have it recorded."""
        if step.verb in ("add", "upgrade"):
            allowed = [each for each in self.history(step.entry.name, own) if self.journal.allows(each)]
            old = next((each.entry for each in reversed(live_steps(allowed, set())) if each.verb != "remove"), None)
            step.kinds = self._kinds(step, allowed)
            # Two additions under different conditions are alternatives, and neither replaces the other.
            if old and old.digest != step.entry.digest and (step.verb == "upgrade" or step.when is None):
                step.replaces = old.digest
        self.journal.note(step, conversation, for_all=own is None)

    def history(self, name: str, own: Steps | None = None) -> list[ToolStep]:
        return [*self.steps.get(name, ()), *(own or {}).get(name, ())]

    def knows(self, version: versions.Version) -> bool:
        return any(step.entry.digest == version.digest for step in self.steps.get(version.name, ()))

    def report(self, step: ToolStep, conversation: str) -> None:
        """Record a refused change that concerns one conversation only."""
        with self.lock.held():
            self.journal.note(step, conversation, for_all=False)
            self.synchronise()

    def newest(self, name: str, own: Steps | None = None) -> ToolEntry:
        steps = self.history(name, own)
        entries = [step.entry for step in steps if not step.is_bare]
        if not entries or (steps[-1].verb == "remove" and steps[-1].when is None):
            raise ToolboxError(f"There is no tool named {name!r} in the toolbox. Add it first.")
        return entries[-1]

    def rollback_step(self, name: str, own: Steps | None, when: Condition | None, reason: str) -> ToolStep | None:
        """None if the conversation made this very rollback in an earlier web request."""
        last = self.history(name, own)[-1]
        stack: list[ToolEntry] = []
        for step in self.history(name, own):
            if step.undoes and (step.when is None or step.when is when):
                stack = [entry for entry in stack if entry.digest != step.undoes.digest]
            elif step.verb in ("add", "upgrade") and self._counts_for_rollback(step, for_all=own is None):
                stack = [*(entry for entry in stack if entry.digest != step.entry.digest), step.entry]
        if len(stack) > 1:
            return ToolStep(stack[-2], "rollback", reason=reason, when=when, undoes=stack[-1])
        if last.restored and last.undoes:
            return None
        if stack and (older := self.journal.earlier_version(ToolStep(stack[0], "rollback"))):
            return ToolStep(older, "rollback", reason=reason, when=when, undoes=stack[0])
        raise ToolboxError(f"{name} has no earlier version in this toolbox to go back to. To take it away, remove it.")

    def _counts_for_rollback(self, step: ToolStep, *, for_all: bool) -> bool:
        """When every worker is told to roll back, they go back one version in all, and not one each."""
        digest, resolver = step.entry.digest, self.journal.resolver
        by_another_worker = for_all and digest in resolver.retired and digest in resolver.withdrawn
        return by_another_worker or self.journal.allows(step)

    def pin(self, patterns: list[str]) -> None:
        with self.lock.held():
            self._pins += patterns
            self._view.cache_clear()

    def view(self, conversation: Any, own: Steps) -> ToolView:
        with self.lock.held():
            self.started = True
            self.synchronise()
            conditions = [*self._conditions, *(step.when for steps in own.values() for step in steps if step.when)]
        holding = frozenset(condition for condition in conditions if condition(conversation))
        with self.lock.held():
            return self._view(holding, tuple(step for steps in own.values() for step in steps))

    def synchronise(self) -> None:
        """Take in the operators' decisions, and record the changes made since the last time."""
        with self.lock.held():
            self.journal.synchronise(self.steps)

    def _kinds(self, step: ToolStep, allowed: list[ToolStep]) -> frozenset[Kind]:
        entry = step.entry
        old = next((each.entry for each in reversed(allowed) if each.verb != "remove"), None)
        # A server's first list is the application's doing, however late it comes.
        first_list = step.by == "mcp" and (step.verb == "add" or not self.started)
        if old and not first_list:
            back_again = allowed[-1].verb == "remove" and step.by == "code"
            return what_changed(old, entry) | frozenset[Kind](["add"] if back_again else [])
        kinds: set[Kind] = {"declare" if first_list or not self.started else "add"}
        with self.journal.tolerating_store_faults():
            # Restarting does not get a refused change through.
            resolver, asker = self.journal.resolver, self.journal.asker(entry)
            kinds |= resolver.refused_kinds(asker, entry.digest) - {"write"}
            # The read-only hint is no part of a definition, so it can be refused even where the text has passed.
            if not entry.read_only and (standing := resolver.standing(asker, entry.digest)):
                kinds |= standing.kinds & {"write"}
        return frozenset(kinds)

    def _trim(self, steps: list[ToolStep]) -> None:
        """Forget a server's refused change once it has made another, and its oldest changes."""
        newest = steps[-1]
        for step in [each for each in steps[:-1] if each.by == "mcp" and not self.journal.allows(each)]:
            steps.remove(step)
            is_still_wanted = step.entry.digest == newest.entry.digest and newest.verb != "remove"
            if self.journal.ruling(step).action == "hold" and not is_still_wanted:
                with self.journal.tolerating_store_faults():
                    versions.lapse(self.journal.database, self.journal.asker(step.entry), step.entry.digest)
        for step in [each for each in steps if each.by == "mcp"][:-_STEPS_KEPT]:
            steps.remove(step)

    def _build(self, holding: frozenset[Condition], own: tuple[ToolStep, ...]) -> ToolView:
        merged = dict(self.steps)
        for step in own:
            merged[step.entry.name] = [*merged.get(step.entry.name, ()), step]
        return build_view(merged, holding, self._pins, self.journal)
