"""A ledger's requests, made again so that they can be rehearsed.

A recorded request is the real one. Any other has its real tools and system prompt, but the ledger holds no message
text, so filler of the same size stands in for the messages, and is cut or rewritten where they were.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from keepwarm.analysis.explain.ledger import trace_of, turn_reader
from keepwarm.analysis.explain.report import ExplainedRequest
from keepwarm.analysis.explain.sharing import text_tokens, tool_tokens
from keepwarm.analysis.rehearsal import Past
from keepwarm.analysis.replay import recorded
from keepwarm.api.codec import decode, encode
from keepwarm.api.profiles import UNKNOWN_PLATFORM, Profile
from keepwarm.api.request import Reader, Unreadable
from keepwarm.engine import Call
from keepwarm.engine.account import first_pass
from keepwarm.engine.call import LABELS_HEADER, USER_HEADER
from keepwarm.planner.carry_text import text_in_force
from keepwarm.planner.state import Turn
from keepwarm.settings import Settings
from keepwarm.store.ledger import Ledger, Row
from keepwarm.store.queries import rows_by_id

_FILLER = "some words, and more "
_FRAME_TOKENS = {"text": 4, "tool_use": 50, "tool_result": 20}
_MOST_MESSAGES = 400  # of a history that keepwarm first saw halfway
_SHORTENED = 0.7  # A prompt that grew by less than this share of its usual step had old content taken out.


class _Message(NamedTuple):
    role: str
    name: str  # makes its text unlike any other's
    tokens: int
    calls: tuple[tuple[str, str], ...] = ()  # the id and name of each tool call that it makes or answers
    signed: bool = False


class _History(NamedTuple):
    past: Past
    row: Row
    messages: list[_Message]
    usual_step: int  # how much the prompt grew on the last request that edited nothing


def recall(steps: Sequence[ExplainedRequest], ledger: Ledger, settings: Settings) -> list[Past]:
    """Oldest first. Requests that were not answered, or that keepwarm could not read, are left out."""
    by_row = {step.row: step for step in steps if step.row and step.usage}
    rows = [*rows_by_id(ledger, by_row).values()]
    turn_of, reader = turn_reader(ledger), Reader()
    children = {row.parent: row for row in reversed(rows)}
    # The ledger does not say where its requests went, and this process may have been told of no upstream.
    usual_platform = "anthropic" if settings.platform_name == UNKNOWN_PLATFORM else settings.platform_name
    made: dict[int | None, _History] = {}
    for row, stored in zip(rows, recorded.read(ledger, rows), strict=True):
        if not (turn := turn_of(row)) or row.kind != "message":
            continue
        platform = stored.envelope.platform if isinstance(stored, recorded.Recorded) else usual_platform
        profile, parent = settings.profiles.get(row.model, platform), made.get(row.parent)
        messages, usual_step = _messages(row, turn, profile, parent)
        if isinstance(stored, recorded.Recorded):
            body, reply, betas = stored.request, stored.reply, ",".join(stored.envelope.betas)
        else:
            body, betas = _body(row, turn, messages, profile), turn.state.parameters.get("betas", "")
            reply = encode({"content": _blocks(_reply(row, children.get(row.id)), profile)})
        call = Call(body, _headers(row, betas), "ledger", platform, model=row.model)
        try:
            request = reader.read(body, call.betas, model=row.model)
        except Unreadable:
            continue
        past = Past(call, request, profile, row.started, reply, by_row[row.id], parent.past if parent else None)
        made[row.id] = _History(past, row, messages, usual_step)
    return sorted((history.past for history in made.values()), key=lambda past: past.started)


def _headers(row: Row, betas: str) -> dict[str, str]:
    """The ledger's keyed hashes tell accounts and users apart as well as their names would."""
    labels = ",".join(map("=".join, decode(row.labels).items())) if row.labels else ""
    headers = {"x-api-key": f"{row.credential:x}", "anthropic-beta": betas, LABELS_HEADER: labels}
    return headers | ({USER_HEADER: f"{row.user_id:x}"} if row.user_id else {})


def _system(row: Row, turn: Turn) -> str:
    return text_in_force(turn.state, turn.state.insertions, trace_of(row).compacted_at)


def _body(row: Row, turn: Turn, messages: list[_Message], profile: Profile) -> bytes:
    text, lifetime = _system(row, turn), turn.state.parameters.get("markers", "")
    is_as_stored = text == turn.state.system.text
    system: list[Any] = (
        [*map(decode, turn.state.system.blocks)] if is_as_stored else [{"type": "text", "text": text}] * bool(text)
    )
    contents = [_blocks(message, profile) for message in messages]
    # Where the client's markers were is not stored. These are the usual places, and keepwarm moves them if need be.
    for marked in [*system[-1:], contents[-1][-1]] if lifetime else ():
        marked["cache_control"] = {"type": "ephemeral"} | ({"ttl": "1h"} if lifetime.startswith("1h") else {})
    fields: dict[str, Any] = {
        "model": row.model,
        "max_tokens": 1024,
        "tools": [Raw(tool.definition) for tool in turn.offered],
        "system": system,
        "messages": [{"role": m.role, "content": content} for m, content in zip(messages, contents, strict=True)],
    }
    if thinking := turn.state.parameters.get("thinking"):
        fields["thinking"] = {"type": thinking.partition(" ")[0]}
    return encode({name: value for name, value in fields.items() if value})


def _reply(row: Row, child: Row | None) -> _Message:
    """The next request shows which tools were called, and whether the reply held thinking that proves it."""
    results = msgspec.json.decode(child.results, type=list[tuple[str, bool]]) if child else []
    calls = tuple((f"toolu_{row.id}_{index}", name or "tool") for index, (name, _) in enumerate(results))
    is_signed = bool(child and not calls and trace_of(child).proof not in (0, trace_of(row).proof))
    return _Message("assistant", f"reply {row.id}", row.output_tokens or 0, calls, is_signed)


def _messages(row: Row, turn: Turn, profile: Profile, parent: _History | None) -> tuple[list[_Message], int]:
    usage = first_pass(row)
    assert usage
    loaded = tuple(tool.definition for tool in turn.offered if not tool.deferred)
    head = tool_tokens(loaded, profile) + text_tokens(_system(row, turn), profile)
    size = max(0, usage.prompt - head - (row.overhead_tokens if row.arm == "keepwarm" else 0))
    changes = {change.kind: change.detail for change in row.change_list}
    if parent is None or "compaction" in changes:
        count = min(max(trace_of(row).end, 1), _MOST_MESSAGES) | 1
        return [_Message(("user", "assistant")[n % 2], f"{row.id}.{n}", size // count) for n in range(count)], 0
    kept, usual_step = [*parent.messages], parent.usual_step
    step = size - _tokens(kept)
    dropped = trace_of(parent.row).end + 2 - trace_of(row).end
    if "history_changed" not in changes:
        usual_step = step
    elif dropped > 0:
        del kept[: dropped + dropped % 2]
    elif changes["history_changed"].startswith("from message"):
        kept[-1] = kept[-1]._replace(name=f"{row.id} again")
    else:
        _edit(kept, usage.read - head, usual_step - step if step < _SHORTENED * usual_step else 0, row)
    reply = _reply(parent.row, row)
    answer = _Message("user", f"answer {row.id}", max(0, size - _tokens(kept) - reply.tokens), reply.calls)
    return [*kept, reply, answer][not kept :], usual_step


def _edit(messages: list[_Message], read: int, removed: int, row: Row) -> None:
    """The edit lies behind what was read. It shortens the first message there that is long enough, or rewrites one."""
    ends = accumulate(message.tokens for message in messages)
    unread = [index for index, end in enumerate(ends) if end > read] or [len(messages) - 1]
    long_enough = (index for index in unread if messages[index].tokens >= _SHORTENED * removed > 0)
    if (at := next(long_enough, None)) is not None:
        messages[at] = messages[at]._replace(tokens=max(0, messages[at].tokens - removed))
    else:
        messages[unread[0]] = messages[unread[0]]._replace(name=f"{row.id} again")


def _tokens(messages: list[_Message]) -> int:
    return sum(message.tokens for message in messages)


def _blocks(message: _Message, profile: Profile) -> list[dict[str, Any]]:
    kind = "text" if not message.calls else "tool_use" if message.role == "assistant" else "tool_result"
    tokens = max(0, message.tokens - _FRAME_TOKENS[kind] * max(1, len(message.calls)))
    text = f"{message.name} {_FILLER * (100 * tokens // text_tokens(_FILLER * 100, profile))}"
    texts = [text, *["."] * len(message.calls)]
    calls = zip(message.calls, texts, strict=False)
    if kind == "tool_use":
        return [{"type": kind, "id": call, "name": name, "input": {"x": said}} for (call, name), said in calls]
    if kind == "tool_result":
        return [{"type": kind, "tool_use_id": call, "content": said} for (call, _), said in calls]
    thinking = [{"type": "thinking", "thinking": "", "signature": message.name}] * message.signed
    return [*thinking, {"type": "text", "text": text}]
