"""Tool history and held changes, for the pages."""

import shlex
from typing import NamedTuple

from keepwarm.explain.differences import tool_edit, tool_presence
from keepwarm.store import versions
from keepwarm.store.database import Database
from keepwarm.store.versions import LogEntry, Version

_MAX_HELD, _MAX_LOG = 50, 200


class Held(NamedTuple):
    version: Version
    diff: str
    command: str


class ToolHistory(NamedTuple):
    held_count: int
    held: list[Held]
    log: list[tuple[LogEntry, str]]  # newest first, each with its diff from the version before


def read_history(database: Database) -> ToolHistory:
    held, log = versions.held(database), versions.history(database, limit=_MAX_LOG)[::-1]
    redefined = {(e.name, e.version) for e in log if e.version > 1 and e.change != "remove"}
    diffs = {key: _diff(database, versions.find(database, *key)) for key in redefined}
    return ToolHistory(
        len(held),
        [Held(each, _diff(database, each), _approval(each)) for each in held[:_MAX_HELD]],
        [(entry, diffs.get((entry.name, entry.version), "") if entry.change != "remove" else "") for entry in log],
    )


def _approval(version: Version) -> str:
    dashes = ["--"] if version.name.startswith("-") else []
    return shlex.join(["keepwarm", "tools", "approve", *dashes, version.name, str(version.version)])


def _diff(database: Database, version: Version) -> str:
    before = versions.predecessor(database, version)
    old, new = before and versions.definition(database, before.digest), versions.definition(database, version.digest)
    if new is None:
        return ""
    finding = tool_edit(old, new) if old else tool_presence(new, added=True)
    return f"{finding.detail}\n{finding.diff}"
