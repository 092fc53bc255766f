"""A ledger's requests, made again so that they can be rehearsed.

A recorded request is the real one. Any other has its real tools and system prompt, but the ledger holds no message
text, so filler of the same size stands in for the messages.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Raw

from keepwarm.analysis.advise.filler import Filler, History, history_of, reply_to
from keepwarm.analysis.explain.report import ExplainedRequest
from keepwarm.analysis.explain.rows import own_deferred_tools, trace_of, turn_reader
from keepwarm.analysis.explain.sharing import head_tokens
from keepwarm.analysis.rehearsal import Past
from keepwarm.analysis.replay import recorded
from keepwarm.api.codec import decode, encode
from keepwarm.api.profiles import UNKNOWN_PLATFORM, Profile
from keepwarm.api.request import Reader, Unreadable
from keepwarm.engine import Call
from keepwarm.rewrite.carry_text import text_in_force
from keepwarm.rewrite.state import Turn
from keepwarm.settings import Settings
from keepwarm.stage.call import LABELS_HEADER, USER_HEADER
from keepwarm.store.ledger import Ledger, Row
from keepwarm.store.queries import rows_by_id


def recall(steps: Sequence[ExplainedRequest], ledger: Ledger, settings: Settings) -> list[Past]:
    """Oldest first. Requests that were not answered, or that keepwarm could not read, are left out."""
    by_row = {step.row: step for step in steps if step.row and step.usage}
    rows = [*rows_by_id(ledger, by_row).values()]
    turn_of, reader = turn_reader(ledger), Reader()
    children = {row.parent: row for row in reversed(rows)}
    # Older rows do not say where their requests went, and this process may have been told of no upstream.
    usual_platform = "anthropic" if settings.platform_name == UNKNOWN_PLATFORM else settings.platform_name
    made: dict[int | None, Past] = {}
    histories: dict[int | None, History] = {}
    for row, stored in zip(rows, recorded.read(ledger, rows), strict=True):
        if not (turn := turn_of(row)) or row.kind != "message":
            continue
        noted = trace_of(row).platform
        platform = usual_platform if noted in ("", UNKNOWN_PLATFORM) else noted
        platform = stored.envelope.platform if isinstance(stored, recorded.Recorded) else platform
        profile = settings.profiles.get(row.model, platform)
        history = histories[row.id] = _history(row, turn, profile, histories.get(row.parent))
        if isinstance(stored, recorded.Recorded):
            body, reply, betas = stored.request, stored.reply, ",".join(stored.envelope.betas)
        else:
            body, betas = _body(row, turn, history.messages, profile), turn.state.parameters.get("betas", "")
            reply = encode({"content": reply_to(row, children.get(row.id)).blocks(profile)})
        call = Call(body, _headers(row, betas), "ledger", platform, model=row.model)
        try:
            request = reader.read(body, call.betas, model=row.model)
        except Unreadable:
            continue
        past = made[row.id] = Past(call, request, profile, row.started, reply, by_row[row.id], made.get(row.parent))
        past.app = row.app
        past.is_filler = not isinstance(stored, recorded.Recorded)
        past.leaves_thinking_behind = bool(turn.state.split_sections)  # Nothing else would have allowed a split.
    return sorted(made.values(), key=lambda past: past.started)


def _headers(row: Row, betas: str) -> dict[str, str]:
    """The ledger's keyed hashes tell accounts and users apart as well as their names would."""
    labels = ",".join(map("=".join, decode(row.labels).items())) if row.labels else ""
    headers = {"x-api-key": f"{row.credential:x}", "anthropic-beta": betas, LABELS_HEADER: labels}
    return headers | ({USER_HEADER: f"{row.user_id:x}"} if row.user_id else {})


def _system(row: Row, turn: Turn) -> str:
    return text_in_force(turn.state, turn.state.insertions, trace_of(row).compacted_at)


def _body(row: Row, turn: Turn, messages: list[Filler], profile: Profile) -> bytes:
    text, lifetime = _system(row, turn), turn.state.parameters.get("markers", "")
    is_as_stored = text == turn.state.system.text
    system: list[Any] = (
        [*map(decode, turn.state.system.blocks)] if is_as_stored else [{"type": "text", "text": text}] * bool(text)
    )
    contents = [message.blocks(profile) for message in messages]
    # The ledger says only whether the head was marked. These are the usual places, and keepwarm can move them.
    on_the_head = [] if trace_of(row).head_is_unmarked else system[-1:]
    marks_no_message = row.saved_usd is not None and row.reread_tokens is None
    for marked in [*on_the_head, *contents[-1][-1:] * (not marks_no_message)] if lifetime else ():
        marked["cache_control"] = {"type": "ephemeral"} | ({"ttl": "1h"} if lifetime.startswith("1h") else {})
    tools = {tool.name: tool for tool in (*turn.offered, *own_deferred_tools(turn))}
    fields: dict[str, Any] = {
        "model": row.model,
        "max_tokens": 1024,
        "tools": [Raw(tool.definition) for tool in tools.values()],
        "system": system,
        "messages": [{"role": m.role, "content": content} for m, content in zip(messages, contents, strict=True)],
    }
    if thinking := turn.state.parameters.get("thinking"):
        fields["thinking"] = {"type": thinking.partition(" ")[0]}
    return encode({name: value for name, value in fields.items() if value})


def _history(row: Row, turn: Turn, profile: Profile, parent: History | None) -> History:
    usage = row.first_pass
    assert usage
    head = head_tokens(turn.offered, _system(row, turn), profile)
    carried = row.overhead_tokens if row.arm == "keepwarm" else 0
    return history_of(row, max(0, usage.prompt - head - carried), usage.read - head, parent)
