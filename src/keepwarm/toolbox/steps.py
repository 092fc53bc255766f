"""A change to one tool, and which of a list of such steps still count."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from keepwarm.policy.rules import Actor, differences
from keepwarm.store.versions.terms import Kind
from keepwarm.toolbox.entries import ToolEntry

Condition = Callable[[Any], object]


@dataclass(eq=False)
class ToolStep:
    entry: ToolEntry
    verb: str  # add, upgrade, remove or rollback
    by: Actor = "code"
    reason: str = ""
    when: Condition | None = None
    kinds: frozenset[Kind] = frozenset()
    undoes: ToolEntry | None = None  # the version that a rollback leaves
    replaces: str = ""  # the digest that was in force before it
    restored: bool = False  # it was read from the store, and not made through this object

    @property
    def is_bare(self) -> bool:
        """The store keeps no definition for a step that takes a tool away."""
        return self.restored and self.verb in ("remove", "rollback")


Steps = dict[str, list[ToolStep]]


def what_changed(old: ToolEntry, new: ToolEntry) -> frozenset[Kind]:
    kinds = differences(old.tool, new.tool)
    return kinds.union(["write"]) if old.read_only and new.server and not new.read_only else kinds


def live_steps(steps: list[ToolStep], taken_back: set[str]) -> list[ToolStep]:
    """The steps that count. An upgrade never grants a tool, and a server cannot undo a removal by the application."""
    live: list[ToolStep] = []
    undone = set()
    for step in steps:
        removal = live[-1] if live and live[-1].verb == "remove" else None
        removed_by_code = removal and removal.by == "code"
        upgrades_nothing = step.verb == "upgrade" and step.by == "code" and (removal or not live)
        if step.undoes:
            undone.add(step.undoes.digest)
            live = [each for each in live if each.verb == "remove" or each.entry.digest != step.undoes.digest]
        elif step.verb == "add" or not (removed_by_code or upgrades_nothing):
            undone.discard(step.entry.digest)
            live.append(step)
    taken_back |= undone
    return live
