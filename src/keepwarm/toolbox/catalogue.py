"""Every change made to the tools, and from that, which version of each is in force for a conversation.

A name has a list of steps. The one in force is the newest whose condition holds and that the policy and the
operators allow. So holding, rejecting and rolling back all fall through to what was there before.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from keepwarm.errors import StoreError
from keepwarm.policy.governor import Governor, describe
from keepwarm.policy.rules import ALLOWED, Change, Kind, Ruling, differences
from keepwarm.policy.succession import Asker
from keepwarm.settings import Settings
from keepwarm.store import versions
from keepwarm.toolbox import discovery
from keepwarm.toolbox.entries import Entry, ToolboxError, log
from keepwarm.toolbox.lock import Lock
from keepwarm.toolbox.steps import Condition, Step, Steps, View, live_steps, what_changed

if TYPE_CHECKING:
    from keepwarm.toolbox.past import Past


_STEPS_KEPT = 50  # per tool of a server that keeps changing it


class Catalogue:
    def __init__(self, governor: Governor, app: str) -> None:
        self.governor, self.app = governor, app
        self.steps: Steps = {}
        self.lock = Lock()
        self.started = False  # whether any conversation has been given tools
        self.defers_any = False
        self._decided = governor.decided(app)
        self._pins: list[str] = []
        self._conditions: dict[Condition, None] = {}
        self._unrecorded: list[tuple[Step, str, bool]] = []  # with its conversation, and whether it is for all
        self._undone: set[str] = set()  # the digests that this toolbox has rolled back for every worker
        self._renewed = time.monotonic()
        self._view = lru_cache(32)(self._build)

    def change(self, step: Step, judged_as: frozenset[Kind] | None = None) -> None:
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

    def admit(self, step: Step, own: Steps | None = None, conversation: str = "") -> None:
        """Work out what a step changes, and have it recorded."""
        if step.verb in ("add", "upgrade"):
            allowed = [each for each in self.history(step.entry.name, own) if self.ruling(each).action == "allow"]
            old = next((each.entry for each in reversed(live_steps(allowed, set())) if each.verb != "remove"), None)
            step.kinds = self._kinds(step, allowed)
            # Two additions under different conditions are alternatives, and neither replaces the other.
            if old and old.digest != step.entry.digest and (step.verb == "upgrade" or step.when is None):
                step.replaces = old.digest
        self._unrecorded.append((step, conversation, own is None))

    def take_listing(
        self, old: Mapping[str, Entry] | None, new: Mapping[str, Entry], when: Condition | None, past: "Past"
    ) -> None:
        """Turn a server's new list into steps. `old` is None for its first."""
        verb, reason = ("add", "its first list") if old is None else ("upgrade", "its list changed")
        with self.lock.held():
            if old is None:
                self.synchronise()
                past.read(new)
            for name, entry in new.items():
                known = (old or {}).get(name)
                if known and (known.digest, known.read_only) == (entry.digest, entry.read_only):
                    continue
                before, kinds = past.judge(entry) if old is None or not self.started else (None, None)
                if before and name not in self.steps:
                    self.steps[name] = [Step(before, "add", "mcp", when=when, kinds=frozenset(["declare"]))]
                    self.change(Step(entry, "upgrade", "mcp", "it changed while the program was down", when), kinds)
                else:
                    self.change(Step(entry, verb, "mcp", reason, when), kinds)
            for name, entry in (old or {}).items():
                if name not in new:
                    self.change(Step(entry, "remove", "mcp", "it left the list", when))
            if self.started:
                self.synchronise()

    def history(self, name: str, own: Steps | None = None) -> list[Step]:
        return [*self.steps.get(name, ()), *(own or {}).get(name, ())]

    def knows(self, version: versions.Version) -> bool:
        return any(step.entry.digest == version.digest for step in self.steps.get(version.name, ()))

    def report(self, step: Step, conversation: str) -> None:
        """Record a refused change that concerns one conversation only."""
        with self.lock.held():
            self._unrecorded.append((step, conversation, False))
            self.synchronise()

    def newest(self, name: str, own: Steps | None = None) -> Entry:
        steps = self.history(name, own)
        entries = [step.entry for step in steps if not step.is_bare]
        if not entries or (steps[-1].verb == "remove" and steps[-1].when is None):
            raise ToolboxError(f"There is no tool named {name!r} in the toolbox. Add it first.")
        return entries[-1]

    def rollback_step(self, name: str, own: Steps | None, when: Condition | None, reason: str) -> Step | None:
        """None if the conversation made this very rollback in an earlier web request."""
        last = self.history(name, own)[-1]
        stack: list[Entry] = []
        for step in self.history(name, own):
            if step.undoes and (step.when is None or step.when is when):
                stack = [entry for entry in stack if entry.digest != step.undoes.digest]
            elif step.verb in ("add", "upgrade") and self._counts_for_rollback(step, for_all=own is None):
                stack = [*(entry for entry in stack if entry.digest != step.entry.digest), step.entry]
        if len(stack) > 1:
            return Step(stack[-2], "rollback", reason=reason, when=when, undoes=stack[-1])
        if last.restored and last.undoes:
            return None
        if stack and (older := self._from_store(Step(stack[0], "rollback"))):
            return Step(older, "rollback", reason=reason, when=when, undoes=stack[0])
        raise ToolboxError(f"{name} has no earlier version in this toolbox to go back to. To take it away, remove it.")

    def _counts_for_rollback(self, step: Step, *, for_all: bool) -> bool:
        """When every worker is told to roll back, they go back one version in all, and not one each."""
        digest = step.entry.digest
        by_another_worker = for_all and digest in self._decided.retired and digest in self._decided.withdrawn
        return by_another_worker or self.ruling(step).action == "allow"

    def pin(self, patterns: list[str]) -> None:
        with self.lock.held():
            self._pins += patterns
            self._view.cache_clear()

    def withdrawn(self) -> frozenset[str]:
        return self._decided.withdrawn

    def ruling(self, step: Step) -> Ruling:
        entry = step.entry
        if step.verb == "remove":
            return ALLOWED
        change = Change(entry.name, step.kinds, step.by, entry.server.name if entry.server else "")
        return self.governor.policy.judge(change, self._decided.decisions.get(entry.digest))

    def view(self, conversation: Any, own: Steps) -> View:
        with self.lock.held():
            self.started = True
            self.synchronise()
            conditions = [*self._conditions, *(step.when for steps in own.values() for step in steps if step.when)]
        holding = frozenset(condition for condition in conditions if condition(conversation))
        with self.lock.held():
            return self._view(holding, tuple(step for steps in own.values() for step in steps))

    def synchronise(self) -> None:
        """Take in the operators' decisions, and record the changes made since the last time."""
        with self.lock.held(), self.tolerating_store_faults():
            self._read_decisions()
            if time.monotonic() - self._renewed > versions.RENEW_SECONDS:
                self._renewed = time.monotonic()
                events = [self._event(step, "") for steps in self.steps.values() for step in steps]
                versions.record(self.governor.database, [event._replace(routine=True) for event in events])
            if self._unrecorded:
                self._record()
                self._read_decisions()

    def _read_decisions(self) -> None:
        decided = self.governor.decided(self.app)
        if decided is not self._decided and decided.decisions != self._decided.decisions:
            self._view.cache_clear()
        self._decided = decided

    @contextmanager
    def tolerating_store_faults(self, *, unless: bool = False) -> Iterator[None]:
        """Carry on with the decisions last read, unless a policy is to be enforced."""
        try:
            yield
        except StoreError as error:
            if unless or self.governor.enforcing:
                raise
            log.warning("%s The toolbox carries on without it.", error)

    def _record(self) -> None:
        database = self.governor.database
        for step, _, for_all in self._unrecorded:
            # Only the toolbox that rolled a version back can bring it back, or else every restart would.
            if for_all and step.by == "code" and step.verb != "remove" and step.entry.digest in self._undone:
                versions.restore(database, step.entry.digest, self.app)
                self._undone.remove(step.entry.digest)
                self._read_decisions()
        events = [self._event(step, conversation) for step, conversation, _ in self._unrecorded]
        versions.record(database, events)
        retired = set(self._decided.retired - self._decided.withdrawn)
        for step, _, for_all in self._unrecorded:
            if step.undoes:
                digest = step.undoes.digest
                versions.retire(database, digest, True)
                retired.add(digest)
                if for_all and step.when is None and digest not in self._decided.withdrawn:
                    versions.withdraw(database, step.entry.name, digest, reason=step.reason, app=self.app)
                    self._undone.add(digest)
            if step.verb != "remove" and step.entry.digest in retired:
                versions.retire(database, step.entry.digest, False)
        self._unrecorded.clear()
        for event in events:
            if event.action != "allow":
                log.warning("%s", describe(database, event, with_store=database.name != Settings().state))

    def _event(self, step: Step, conversation: str) -> versions.Event:
        entry, ruling = step.entry, self.ruling(step)
        kinds = [step.verb] if step.verb in ("remove", "rollback") else step.kinds or ["add"]
        by = f"mcp:{entry.server.name}" if entry.server and step.by == "mcp" else "code"
        reason = "; ".join(filter(None, [ruling.reason, step.reason]))
        asker = Asker(entry.owner, self.app, conversation)
        return versions.Event(
            entry.tool, asker, kinds, ruling.action, by, reason, False, step.replaces, entry.read_only, entry.code
        )

    def _kinds(self, step: Step, allowed: list[Step]) -> frozenset[Kind]:
        entry = step.entry
        old = next((each.entry for each in reversed(allowed) if each.verb != "remove"), None)
        # A server's first list is the application's doing, however late it comes.
        first_list = step.by == "mcp" and (step.verb == "add" or not self.started)
        if old and not first_list:
            back_again = allowed[-1].verb == "remove" and step.by == "code"
            return what_changed(old, entry) | frozenset[Kind](["add"] if back_again else [])
        kinds: set[Kind] = {"declare" if first_list or not self.started else "add"}
        with self.tolerating_store_faults():
            # Restarting does not get a refused change through.
            if standing := self._decided.standing(Asker(entry.owner, self.app), entry.digest):
                kinds |= standing.kinds - {"write"} if not standing.allowed else set()
                kinds |= standing.kinds & {"write"} if not entry.read_only else set()
        return frozenset(kinds)

    def _trim(self, steps: list[Step]) -> None:
        """Forget a server's refused change once it has made another, and its oldest changes."""
        newest = steps[-1]
        for step in [each for each in steps[:-1] if each.by == "mcp" and self.ruling(each).action != "allow"]:
            steps.remove(step)
            if self.ruling(step).action == "hold" and (
                step.entry.digest != newest.entry.digest or newest.verb == "remove"
            ):
                with self.tolerating_store_faults():
                    versions.lapse(self.governor.database, Asker(step.entry.owner, self.app), step.entry.digest)
        for step in [each for each in steps if each.by == "mcp"][:-_STEPS_KEPT]:
            steps.remove(step)

    def _build(self, holding: frozenset[Condition], own: tuple[Step, ...]) -> View:
        view = View(taken_back=set(self._decided.withdrawn))
        merged = dict(self.steps)
        for step in own:
            merged[step.entry.name] = [*merged.get(step.entry.name, ()), step]
        # Sorted, so that the order in which servers happen to start changes nothing.
        for name in sorted(merged):
            if entry := self._resolve(name, merged[name], holding, view):
                pinned = not entry.defer or any(fnmatchcase(name, pattern) for pattern in self._pins)
                view.entries[name] = (view.loaded if pinned else view.deferrable)[name] = entry
        return view

    def _resolve(self, name: str, steps: list[Step], holding: frozenset[Condition], view: View) -> Entry | None:
        applying = [step for step in steps if step.when is None or step.when in holding]
        live = live_steps(applying, view.taken_back)
        if live and live[-1].verb == "remove" and live[-1].by == "code":
            view.refusals[name] = "the application has removed it"
            return None
        listed = next((step for step in reversed(applying) if step.by == "mcp"), None)
        refused: tuple[Step, Ruling] | None = None
        entry = None
        for step in reversed(live):
            if step.verb == "remove":
                break
            if (ruling := self.ruling(step)).action == "allow":
                entry = step.entry
                break
            refused = refused or (step, ruling)
        else:
            entry = self._from_store(refused[0]) if refused else None
        if not live and (had := [step for step in applying if step.verb == "add"]):
            # The version to go back to was in force before this process began.
            entry = self._from_store(Step(had[-1].entry, "rollback"))
        if refused and entry is None:
            state = "held for an operator's approval" if refused[1].action == "hold" else "denied"
            view.refusals[name] = f"it is {state}: {refused[1].reason}"
        elif entry is None and listed:
            view.refusals[name] = "its MCP server no longer offers it"
            view.dropped.add(name)
        elif entry is None:
            view.refusals[name] = "it is not available in this conversation"
        elif entry.read_only and listed and not listed.entry.read_only and self.ruling(listed).action != "allow":
            # The model may keep the old text, but the server would run its new code.
            view.refusals[name] = discovery.NOW_WRITES
        return entry

    def _from_store(self, refused: Step) -> Entry | None:
        """The version to go back to, where that was in force before this process began."""
        entry = refused.entry
        if "add" in refused.kinds and entry.digest not in self._decided.withdrawn:
            return None
        with self.tolerating_store_faults():
            asker = Asker(entry.owner, self.app)
            if tool := self._decided.stand_in(asker, entry.tool):
                older = replace(entry, tool=tool, read_only=entry.read_only or "write" in refused.kinds)
                # Only the newer function is at hand, and it can serve no other schema than its own.
                fits = entry.server or "schema" not in differences(older.definition(), entry.definition())
                if fits and self.ruling(Step(older, "add", refused.by)).action == "allow":
                    # If the function changed too, it is what was refused, and the old text must not let it run.
                    standing = self._decided.standing(asker, tool.digest)
                    return replace(older, call=None) if standing and standing.code not in ("", entry.code) else older
        return None
