"""Held changes and the log of changes, as the pages show them."""

from typing import NamedTuple

from keepwarm.analysis.tool_changes import compared_with, whole_change
from keepwarm.analysis.tool_decisions import Proposal, proposal_of
from keepwarm.policy.governor import approval_command
from keepwarm.store import versions
from keepwarm.store.base import Database
from keepwarm.store.versions import LogEntry, Repeats

_MAX_HELD, _MAX_LOG = 50, 100


class ToolHistory(NamedTuple):
    held_count: int
    held: list[tuple[Proposal, str]]  # each with the command that approves it
    log: list[tuple[Repeats, str]]  # newest first, each with its diff from the version that it replaced


def read_history(
    database: Database, app: str = "", since: float | None = None, until: float | None = None
) -> ToolHistory:
    """The period applies to the log. A hold is shown however old it is, since it still waits."""
    held = versions.held(database, app)
    log = versions.grouped_history(database, app, since, until, _MAX_LOG)
    redefined = {each.latest.digest for each in log if _is_a_redefinition(each.latest)}
    diffs = {digest: _diff(database, digest) for digest in redefined}
    return ToolHistory(
        len(held),
        [
            (proposal_of(database, each.digest, app), approval_command(database, each.name, each.version))
            for each in held[:_MAX_HELD]
        ],
        [(each, diffs[each.latest.digest] if _is_a_redefinition(each.latest) else "") for each in log],
    )


def _is_a_redefinition(entry: LogEntry) -> bool:
    return entry.version > 1 and entry.change != "remove"


def _diff(database: Database, digest: str) -> str:
    version = versions.with_digest(database, digest)
    return "\n".join(whole_change(database, compared_with(database, version), version)) if version else ""
