"""A toolbox's dealings with the policy and the store: it reads the operators' decisions, and records the steps."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from keepwarm.errors import StoreError
from keepwarm.policy.governor import Governor, describe
from keepwarm.policy.rules import ALLOWED, ProposedChange, Ruling, differences
from keepwarm.settings import Settings
from keepwarm.store import versions
from keepwarm.store.versions.owners import Asker
from keepwarm.toolbox.entries import ToolEntry
from keepwarm.toolbox.errors import log
from keepwarm.toolbox.steps import Steps, ToolStep


class Journal:
    """Call `note` and `synchronise` with the catalogue's lock held."""

    def __init__(self, governor: Governor, app: str, on_new_decisions: Callable[[], None]) -> None:
        self.database, self.app, self.resolver = governor.database, app, governor.resolver(app)
        self._governor, self._on_new_decisions = governor, on_new_decisions
        self._unrecorded: list[tuple[ToolStep, str, bool]] = []
        self._undone: set[str] = set()  # the digests that this toolbox has rolled back for every worker
        self._renewed = time.monotonic()

    def asker(self, entry: ToolEntry, conversation: str = "") -> Asker:
        return Asker(entry.owner, self.app, conversation)

    def ruling(self, step: ToolStep) -> Ruling:
        entry = step.entry
        change = ProposedChange(entry.name, step.kinds, step.by, entry.server.name if entry.server else "")
        return ALLOWED if step.verb == "remove" else self.resolver.ruling(change, entry.digest)

    def allows(self, step: ToolStep) -> bool:
        return self.ruling(step).action == "allow"

    def earlier_version(self, refused: ToolStep) -> ToolEntry | None:
        """The version to go back to, where that was in force before this process began."""
        entry, asker = refused.entry, self.asker(refused.entry)
        with self.tolerating_store_faults():
            for tool in self.resolver.fallbacks(asker, entry.tool, refused.kinds, None):
                older = replace(entry, tool=tool, read_only=entry.read_only or "write" in refused.kinds)
                # Only the newer function is at hand, and it can serve no other schema than its own.
                fits = entry.server or "schema" not in differences(tool, entry.tool)
                if fits and self.allows(ToolStep(older, "add", refused.by)):
                    # If the function changed too, it is what was refused, and the old text must not let it run.
                    standing = self.resolver.standing(asker, tool.digest)
                    return replace(older, call=None) if standing and standing.code not in ("", entry.code) else older
        return None

    def note(self, step: ToolStep, conversation: str, *, for_all: bool) -> None:
        self._unrecorded.append((step, conversation, for_all))

    def synchronise(self, in_use: Steps) -> None:
        """Read the decisions, record the noted steps, and now and then tell retention what is still `in_use`."""
        with self.tolerating_store_faults():
            self._read_decisions()
            if time.monotonic() - self._renewed > versions.RENEW_SECONDS:
                self._renewed = time.monotonic()
                events = [self._event(step, "") for steps in in_use.values() for step in steps]
                self._governor.record([event._replace(routine=True) for event in events])
            if self._unrecorded:
                self._record()
                self._read_decisions()

    def _read_decisions(self) -> None:
        resolver = self._governor.resolver(self.app)
        if resolver is not self.resolver and resolver.decisions != self.resolver.decisions:
            self._on_new_decisions()
        self.resolver = resolver

    @contextmanager
    def tolerating_store_faults(self, *, unless: bool = False) -> Iterator[None]:
        """Carry on with the decisions last read, unless a policy is to be enforced."""
        try:
            yield
        except StoreError as error:
            if unless or self._governor.enforcing:
                raise
            log.warning("%s The toolbox carries on without it.", error)

    def _record(self) -> None:
        self._bring_back_undone()
        events = [self._event(step, conversation) for step, conversation, _ in self._unrecorded]
        self._governor.record(events)
        self._record_rollbacks()
        self._unrecorded.clear()
        for event in events:
            if event.action != "allow":
                log.warning("%s", describe(self.database, event, with_store=self.database.name != Settings().state))

    def _bring_back_undone(self) -> None:
        """Only the toolbox that rolled a version back can bring it back, or else every restart would."""
        for step, _, for_all in self._unrecorded:
            is_put_in_force = for_all and step.by == "code" and step.verb != "remove"
            if is_put_in_force and step.entry.digest in self._undone:
                versions.restore(self.database, step.entry.digest, self.app)
                self._undone.remove(step.entry.digest)
                self._read_decisions()

    def _record_rollbacks(self) -> None:
        retired = set(self.resolver.retired - self.resolver.withdrawn)
        for step, _, for_all in self._unrecorded:
            if step.undoes:
                digest = step.undoes.digest
                versions.retire(self.database, digest, True)
                retired.add(digest)
                if for_all and step.when is None and digest not in self.resolver.withdrawn:
                    versions.withdraw(self.database, step.entry.name, digest, reason=step.reason, app=self.app)
                    self._undone.add(digest)
            if step.verb != "remove" and step.entry.digest in retired:
                versions.retire(self.database, step.entry.digest, False)

    def _event(self, step: ToolStep, conversation: str) -> versions.VersionEvent:
        entry, ruling = step.entry, self.ruling(step)
        kinds = [step.verb] if step.verb in ("remove", "rollback") else step.kinds or ["add"]
        by = f"mcp:{entry.server.name}" if entry.server and step.by == "mcp" else "code"
        reason = "; ".join(filter(None, [ruling.reason, step.reason]))
        asker = self.asker(entry, conversation)
        event = versions.VersionEvent(entry.tool, asker, kinds, ruling.action, by, reason)
        return event._replace(replaces=step.replaces, read_only=entry.read_only, code=entry.code)
