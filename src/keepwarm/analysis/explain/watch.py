"""What the pytest fixtures check."""

from collections.abc import Collection, Iterator
from pathlib import Path

from keepwarm.analysis.explain.changes import chosen_cut
from keepwarm.analysis.explain.hazards import line_with_an_id
from keepwarm.analysis.explain.logs import Logged
from keepwarm.analysis.explain.misses import CAUSES, FIXES, WORTH_A_MARKER, Finding
from keepwarm.analysis.explain.report import ExplainedRequest
from keepwarm.analysis.explain.sharing import MOVE_THE_LINE, text_tokens
from keepwarm.analysis.explain.traffic import Traffic
from keepwarm.api.codec import encode
from keepwarm.api.errors import error_body
from keepwarm.api.system import BOUNDARY_LINE
from keepwarm.api.tools import PLACEHOLDER
from keepwarm.api.usage import Usage
from keepwarm.emulator import Emulator
from keepwarm.emulator.call import Exchange
from keepwarm.engine import endpoint_of
from keepwarm.errors import KeepwarmError
from keepwarm.settings import Settings
from keepwarm.store.ledger import Row
from keepwarm.store.queries import existing_ledger
from keepwarm.text import printable

# keepwarm marks what it has learnt will be read again, and a test is too short for it to learn.
_LEFT_TO_KEEPWARM = ("no_marker", "prefix_not_shared", "simultaneous_write")


def losses(emulator: Emulator, allowed: Collection[str] = (), store: Path | None = None) -> list[str]:
    """Lines that describe each loss. A change counts even where a test's prompt is too short to be cached.

    `store` is that of the keepwarm in front of the emulator, if there is one.
    """
    for cause in set(allowed) - set(CAUSES):
        raise KeepwarmError(f"keepwarm_allow does not know {cause!r}. The causes are: {', '.join(CAUSES)}")
    log = [logged for entry in emulator.requests if (logged := _logged(entry))]
    chosen_cuts = _chosen_cuts(store) if store else []
    behind_keepwarm = bool(store) or any(PLACEHOLDER.name.encode() in logged.body for logged in log)
    traffic = Traffic(Settings(platform=emulator.platform))
    traffic.explain([log])
    found = [
        (f"request {index} of {conversation.id}", finding)
        for conversation in traffic.conversations
        for index, step in enumerate(conversation.steps)
        for finding in _findings(step, behind_keepwarm)
        if not (finding.cause == "history_changed" and step.usage in chosen_cuts)
    ]
    found = found or [("the first request", finding) for finding in _ids_in_front(traffic)]
    lines = []
    for where, finding in found:
        if finding.cause not in allowed:
            lines.append(f"{finding.cause} at {where}: {printable(finding.detail)}")
            rest = [*filter(None, finding.diff.split("\n")), f"Fix: {finding.fix or FIXES[finding.cause]}"]
            lines += [f"    {printable(line)}" for line in rest]
    return lines


def _chosen_cuts(store: Path) -> list[Usage | None]:
    """On the wire they look like the client's own edits, so they are known by their `usage`."""
    with existing_ledger(str(store)) as ledger:
        rows: dict[int | None, Row] = {row.id: row for row in ledger.rows()}
    return [row.usage for row in rows.values() if row.parent in rows and chosen_cut(rows[row.parent], row)]


def _logged(entry: Exchange) -> Logged | None:
    to = endpoint_of(entry.method, entry.path.partition("?")[0])
    if not (to and to[0] == "messages"):
        return None
    reply = encode(entry.reply) if entry.reply else error_body(entry.status, entry.error or "")
    return Logged(entry.raw, entry.headers, None, entry.status, reply, model=to[1], source="conversation")


def _findings(step: ExplainedRequest, behind_keepwarm: bool) -> Iterator[Finding]:
    changes = [(cause, change) for change in step.changes for cause in CAUSES if cause == change.kind]
    for cause, change in changes:
        detail, _, diff = change.detail.partition("\n")
        if not (behind_keepwarm and cause in _LEFT_TO_KEEPWARM):
            yield Finding(cause, detail, diff)
    miss = step.miss
    if miss is None or changes or miss.cause == "unknown":  # The emulator's log has no times, so it may have expired.
        return
    if miss.behind_tokens or not (behind_keepwarm and miss.cause in _LEFT_TO_KEEPWARM):
        yield Finding(miss.cause, miss.detail, miss.diff, fix=miss.fix)


def _ids_in_front(traffic: Traffic) -> Iterator[Finding]:
    """One conversation is enough to show that an id ahead of a long prompt will keep others from sharing it."""
    firsts = [past for past in traffic.past if past.parent is None]
    for past in firsts[:1]:
        static = BOUNDARY_LINE.split(past.request.system.text, maxsplit=1)[0]
        line = line_with_an_id(static)
        is_shared = line and any(line in other.request.system.text for other in firsts[1:])
        if line and not is_shared and text_tokens(static.partition(line)[2], past.profile) >= WORTH_A_MARKER:
            detail = "the system prompt has an id ahead of text that other conversations could share"
            yield Finding("prefix_not_shared", detail, f"+ {line[:160]}", fix=MOVE_THE_LINE)
