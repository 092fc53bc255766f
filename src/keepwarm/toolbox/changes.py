"""The four changes, which a toolbox makes for every conversation and a conversation for itself."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from keepwarm.toolbox.catalogue import Catalogue
from keepwarm.toolbox.discovery import RESERVED
from keepwarm.toolbox.entries import ToolEntry, from_code, owner_for
from keepwarm.toolbox.errors import ToolboxError
from keepwarm.toolbox.own import OwnSteps
from keepwarm.toolbox.steps import Condition, Steps, ToolStep

_Tool = TypeVar("_Tool")


class Changes(ABC):
    """Each takes effect on the next request. With `when`, it applies only while `when(conversation)` is true."""

    _catalogue: Catalogue
    _own: OwnSteps | None = None
    id = ""

    def add(
        self,
        tool: _Tool,
        handler: Callable[..., Any] | None = None,
        *,
        name: str | None = None,
        defer: bool | None = None,
        timeout: float | None = None,
        when: Condition | None = None,
        reason: str = "",
    ) -> _Tool:
        """Add a function, an SDK tool, or a definition with its `handler`. Returns `tool`, so it can decorate."""
        entry = self._owned(from_code(tool, handler, name, defer, timeout))
        if entry.name in RESERVED:
            raise ToolboxError(f"The name {entry.name} belongs to tool search. Choose another with name=.")
        with self._catalogue.lock.held():
            # What a conversation added in an earlier web request may be added anew, with other content.
            last = [step for step in self._history(entry.name)[-1:] if not step.restored and step.verb != "remove"]
            is_taken = any(step.when is None and step.entry.digest != entry.digest for step in last)
            if is_taken and when is None:
                raise ToolboxError(f"The toolbox already has a tool named {entry.name}. Use upgrade to replace it.")
            self._make(ToolStep(entry, "add", reason=reason or "added by the application", when=when))
        return tool

    def upgrade(
        self,
        tool: _Tool,
        handler: Callable[..., Any] | None = None,
        *,
        name: str | None = None,
        when: Condition | None = None,
        reason: str = "",
    ) -> _Tool:
        """Put a new version in force wherever the tool is on offer. It keeps the tool's deferral and time-out."""
        entry = from_code(tool, handler, name, None, None)
        old = self._newest(entry.name)
        entry = self._owned(replace(entry, defer=old.defer, timeout=old.timeout, owner=old.owner))
        self._make(ToolStep(entry, "upgrade", reason=reason or "upgraded by the application", when=when))
        return tool

    def remove(self, name: str, *, when: Condition | None = None, reason: str = "") -> None:
        last = self._history(name)[-1:] if isinstance(name, str) else []
        if any(step.restored and step.verb == "remove" and step.when is None for step in last):
            return  # an earlier web request has removed it
        self._make(ToolStep(self._newest(name), "remove", reason=reason or "removed by the application", when=when))

    def rollback(self, name: str, *, when: Condition | None = None, reason: str = "") -> None:
        """Go back to the version before. The newer one's text leaves the conversation, which can cost one miss.

        On a toolbox and without `when`, it holds for every worker and after a restart, as an operator's does.
        """
        self._newest(name)
        reason = reason or "rolled back by the application"
        if step := self._catalogue.rollback_step(name, self._own_steps, when, reason):
            self._make(step)

    @property
    def _own_steps(self) -> Steps | None:
        return self._own.steps if self._own else None

    def _owned(self, entry: ToolEntry) -> ToolEntry:
        if self._own:
            return replace(entry, owner=self._own.owner)
        # A named application stays itself when a deployment moves its files.
        return replace(entry, owner=owner_for(f"app={app}")) if (app := self._catalogue.journal.app) else entry

    def _history(self, name: str) -> list[ToolStep]:
        with self._catalogue.lock.held():
            if self._own:
                self._own.synchronise()
            return self._catalogue.history(name, self._own_steps)

    def _newest(self, name: str) -> ToolEntry:
        if not isinstance(name, str):
            raise ToolboxError(f"Give the tool's name, not {name!r}.")
        if all(step.is_bare for step in self._history(name)):
            self._wait_for_servers()
        return self._catalogue.newest(name, self._own_steps)

    def _make(self, step: ToolStep) -> None:
        check_condition(step.when)
        with self._catalogue.lock.held():
            if self._own:
                self._catalogue.admit(step, self._own.steps, self.id)
                self._own.add(step)
            else:
                self._catalogue.change(step)
        if self._catalogue.started or self._own or step.undoes:
            self._catalogue.synchronise()

    @abstractmethod
    def _wait_for_servers(self) -> None: ...


def check_condition(when: object) -> None:
    # A coroutine is always true, so an async condition would grant the tool to everyone.
    if when is not None and (not callable(when) or inspect.iscoroutinefunction(when)):
        raise ToolboxError("`when` must be a plain function of the conversation: when=lambda chat: ...")
