"""A change to one tool, and the view of the tools that a list of such steps gives."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from keepwarm.policy.rules import Actor, Kind, differences
from keepwarm.toolbox import discovery
from keepwarm.toolbox.entries import Entry

Condition = Callable[[Any], object]


@dataclass(eq=False)
class Step:
    entry: Entry
    verb: str  # add, upgrade, remove or rollback
    by: Actor = "code"
    reason: str = ""
    when: Condition | None = None
    kinds: frozenset[Kind] = frozenset()
    undoes: Entry | None = None  # the version that a rollback leaves
    replaces: str = ""  # the digest that was in force before it
    restored: bool = False  # it was read from the store, and not made through this object

    @property
    def is_bare(self) -> bool:
        """The store keeps no definition for a step that takes a tool away."""
        return self.restored and self.verb in ("remove", "rollback")


Steps = dict[str, list[Step]]


@dataclass(eq=False)
class View:
    """The tools in force. Conversations for which the same conditions hold share one."""

    entries: dict[str, Entry] = field(default_factory=dict)
    loaded: dict[str, Entry] = field(default_factory=dict)
    deferrable: dict[str, Entry] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)  # why a call to this name is not run
    dropped: set[str] = field(default_factory=set)  # gone from their server's list
    taken_back: set[str] = field(default_factory=set)  # digests

    @cached_property
    def listing(self) -> str:
        return discovery.listing(self.deferrable)

    @cached_property
    def marks(self) -> dict[str, str]:
        """A short hash of each server's searchable names."""
        groups = discovery.grouped(self.deferrable).items()
        return {prefix: hashlib.sha256(" ".join(names).encode()).hexdigest()[:8] for prefix, names in groups}


def what_changed(old: Entry, new: Entry) -> frozenset[Kind]:
    kinds = differences(old.definition(), new.definition()) if old.digest != new.digest else frozenset[Kind]()
    return kinds.union(["write"]) if old.read_only and new.server and not new.read_only else kinds


def live_steps(steps: list[Step], taken_back: set[str]) -> list[Step]:
    """The steps that count. An upgrade never grants a tool, and a server cannot undo a removal by the application."""
    live: list[Step] = []
    undone = set()
    for step in steps:
        removal = live[-1] if live and live[-1].verb == "remove" else None
        if step.undoes:
            undone.add(step.undoes.digest)
            live = [each for each in live if each.verb == "remove" or each.entry.digest != step.undoes.digest]
        elif step.verb == "add" or not (
            (removal and removal.by == "code")
            or (step.verb == "upgrade" and step.by == "code" and (removal or not live))
        ):
            undone.discard(step.entry.digest)
            live.append(step)
    taken_back |= undone
    return live
