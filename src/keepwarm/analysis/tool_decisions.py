"""What an operator is shown of one tool version, and deciding on exactly that."""

from hashlib import sha256
from typing import Literal, NamedTuple

from msgspec import Struct

from keepwarm.analysis.tool_changes import compared_with, definition_lines, whole_change
from keepwarm.api.codec import encode
from keepwarm.errors import KeepwarmError
from keepwarm.store import users, versions
from keepwarm.store.base import Database
from keepwarm.store.versions import LogEntry, Version
from keepwarm.store.versions.owners import TOOLBOX_OWNER, is_named_user

Verb = Literal["approve", "reject", "rollback"]
_DECIDERS = {"approve": versions.approve, "reject": versions.reject, "rollback": versions.rollback}
_OUTCOMES = {
    "approve": "Approved {}. From the next request it passes, unless a rule denies it.",
    "reject": "Rejected {}. Its text leaves each conversation at its next request.",
    "rollback": "Rolled back to {}. Later versions leave each conversation at its next request.",
}


class UnknownVersion(KeepwarmError):
    """No version has that digest."""


class Proposal(Struct, frozen=True, kw_only=True):
    """A version, with all that a decision on it would change. The JSON API gives it as it is."""

    name: str
    version: int
    digest: str
    status: str
    created: float
    app: str  # the application that a decision would hold for, or empty for all
    apps: list[str]  # those that have declared it
    held_because: LogEntry | None
    starts_to_write: bool
    definition: str
    replaces: Version | None
    diff: str  # from the version that it replaces
    rollback_withdraws: list[Version]  # if it is rolled back to
    rollback_diff: str  # from the newest of those
    revision: str  # It changes when anything changes that would give a decision another meaning.


class Decided(NamedTuple):
    version: Version
    outcome: str
    warning: str  # who goes without the tool, if anyone does


def proposal_of(database: Database, digest: str, app: str = "") -> Proposal:
    version = versions.with_digest(database, digest, app)
    if version is None:
        whose = f" of the application {app}" if app else ""
        raise UnknownVersion(f"No tool version{whose} has that digest. Give all 64 of its hex digits.")
    before = compared_with(database, version, app)
    writes = versions.starts_to_write(database, digest)
    later = [each for each in versions.successors(database, version, app) if each.status not in versions.WITHDRAWN]
    in_force = [each for each in later if each.status in ("allowed", "approved")] or later
    shown = [digest, app, version.status, writes, before and before.digest, [each.digest for each in later]]
    return Proposal(
        name=version.name,
        version=version.version,
        digest=digest,
        status=version.status,
        created=version.created,
        app=app,
        apps=versions.applications_of(database, digest),
        held_because=versions.why_held(database, digest) if version.status == "held" else None,
        starts_to_write=writes,
        definition="\n".join(definition_lines(database, version)),
        replaces=before,
        diff="\n".join(whole_change(database, before, version)),
        rollback_withdraws=later,
        rollback_diff="\n".join(whole_change(database, in_force[-1], version)) if later else "",
        revision=sha256(encode(shown)).hexdigest()[:16],
    )


def decide_as_shown(
    database: Database, verb: Verb, digest: str, *, revision: str | None, operator: str, reason: str, app: str
) -> Decided:
    """With the `revision` that the operator saw, it refuses if that is no longer what they would see."""
    proposal = proposal_of(database, digest, app)
    if revision not in (None, proposal.revision):
        raise KeepwarmError(
            f"Nothing was decided, because something about {proposal.name} v{proposal.version} has changed since it "
            f"was shown. It is now {proposal.status}. Read it again, and then decide."
        )
    return decide(database, verb, proposal.name, proposal.version, by=f"operator:{operator}", reason=reason, app=app)


def decide(database: Database, verb: Verb, name: str, number: int | None, *, by: str, reason: str, app: str) -> Decided:
    version = _DECIDERS[verb](database, name, number, by=by, reason=reason, app=app)
    warning = "" if verb == "approve" else _who_goes_without(database, version.name, app)
    return Decided(version, _OUTCOMES[verb].format(f"{version.name} v{version.version}"), warning)


def _who_goes_without(database: Database, name: str, app: str) -> str:
    if not (askers := versions.left_without(database, name, app)):
        return ""
    owners = [*dict.fromkeys(asker.owner for asker in askers)]
    clients = [owner for owner in owners if not owner.startswith(TOOLBOX_OWNER)]
    named = sum(map(is_named_user, clients))
    groups = [
        (named, "1 named user", "{:,} named users"),
        (len(clients) - named, "the unnamed users of 1 key", "the unnamed users of {:,} keys"),
        (len(owners) - len(clients), "1 toolbox", "{:,} toolboxes"),
    ]
    who = " and ".join(one if count == 1 else many.format(count) for count, one, many in groups if count)
    apps = ", ".join(sorted({asker.app for asker in askers} - {""}))
    examples = ", ".join(filter(None, (users.latest_conversation(database, owner) for owner in clients[:5])))
    return (
        f"{who}{apps and f' of {apps}'} will go without {name}, since no earlier version is known to be "
        f"theirs or everyone's.{examples and f' Their conversations include {examples}.'} "
        "To undo this, approve the withdrawn version."
    )
