"""Which version of each tool is in force for a conversation.

It is that of the newest step whose condition holds and that the policy and the operators allow. So holding, rejecting
and rolling back all fall through to what was there before.
"""

import hashlib
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property

from keepwarm.policy.rules import Ruling
from keepwarm.toolbox import discovery
from keepwarm.toolbox.entries import ToolEntry
from keepwarm.toolbox.journal import Journal
from keepwarm.toolbox.steps import Condition, Steps, ToolStep, live_steps


@dataclass(eq=False)
class ToolView:
    """The tools in force. Conversations for which the same conditions hold share one."""

    entries: dict[str, ToolEntry] = field(default_factory=dict)
    loaded: dict[str, ToolEntry] = field(default_factory=dict)
    deferrable: dict[str, ToolEntry] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)  # why a call to this name is not run
    dropped: set[str] = field(default_factory=set)  # gone from their server's list
    taken_back: set[str] = field(default_factory=set)  # digests

    @cached_property
    def listing(self) -> str:
        return discovery.listing(self.deferrable)

    @cached_property
    def name_hashes(self) -> dict[str, str]:
        """A short hash of each server's searchable names."""
        groups = discovery.grouped(self.deferrable).items()
        return {prefix: hashlib.sha256(" ".join(names).encode()).hexdigest()[:8] for prefix, names in groups}


def build_view(steps: Steps, holding: frozenset[Condition], pins: list[str], journal: Journal) -> ToolView:
    view = ToolView(taken_back=set(journal.resolver.withdrawn))
    # The names are sorted, so that the order in which servers happen to start changes nothing.
    for name in sorted(steps):
        applying = [step for step in steps[name] if step.when is None or step.when in holding]
        if entry := _in_force(name, applying, view, journal):
            pinned = not entry.defer or any(fnmatchcase(name, pattern) for pattern in pins)
            view.entries[name] = (view.loaded if pinned else view.deferrable)[name] = entry
    return view


def _in_force(name: str, applying: list[ToolStep], view: ToolView, journal: Journal) -> ToolEntry | None:
    """The version to offer. If a call to it would not be run, the reason goes into the view."""
    live = live_steps(applying, view.taken_back)
    if live and live[-1].verb == "remove" and live[-1].by == "code":
        view.refusals[name] = "the application has removed it"
        return None
    listed = next((step for step in reversed(applying) if step.by == "mcp"), None)
    refused: tuple[ToolStep, Ruling] | None = None
    entry = None
    for step in reversed(live):
        if step.verb == "remove":
            break
        if (ruling := journal.ruling(step)).action == "allow":
            entry = step.entry
            break
        refused = refused or (step, ruling)
    else:
        entry = journal.earlier_version(refused[0]) if refused else None
    if not live and (had := [step for step in applying if step.verb == "add"]):
        # The version to go back to was in force before this process began.
        entry = journal.earlier_version(ToolStep(had[-1].entry, "rollback"))
    if refused and entry is None:
        state = "held for an operator's approval" if refused[1].action == "hold" else "denied"
        view.refusals[name] = f"it is {state}: {refused[1].reason}"
    elif entry is None and listed:
        view.refusals[name] = "its MCP server no longer offers it"
        view.dropped.add(name)
    elif entry is None:
        view.refusals[name] = "it is not available in this conversation"
    elif entry.read_only and listed and not listed.entry.read_only and not journal.allows(listed):
        # The model may keep the old text, but the server would run its new code.
        view.refusals[name] = discovery.NOW_WRITES
    return entry
