"""Tool versions, their log, and what operators decided. docs/governance.md describes the model."""

from keepwarm.store.versions.deciding import approve, reject, restore, rollback, withdraw
from keepwarm.store.versions.pruning import prune
from keepwarm.store.versions.reading import (
    RENEW_SECONDS,
    LogEntry,
    Standing,
    Version,
    allowed_by,
    applications,
    current,
    decisions,
    definition,
    epoch,
    find,
    held,
    history,
    known_versions,
    number,
    passed_a_toolbox,
    retired,
    server_standings,
    standing,
    starts_to_write,
    versions,
    why_held,
)
from keepwarm.store.versions.recording import Event, lapse, record, retire
from keepwarm.store.versions.succession import predecessor, stand_in

__all__ = [
    "RENEW_SECONDS", "Event", "LogEntry", "Standing", "Version", "allowed_by", "applications", "approve", "current",
    "decisions", "definition", "epoch", "find", "held", "history", "known_versions", "lapse", "number",
    "passed_a_toolbox", "predecessor", "prune", "record", "reject", "restore", "retire", "retired", "rollback",
    "server_standings", "stand_in", "standing", "starts_to_write", "versions", "why_held", "withdraw",
]  # fmt: skip
