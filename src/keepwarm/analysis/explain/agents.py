"""The sessions of pi and opencode. Each entry is rewritten as the rows that Claude Code would have logged for it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from keepwarm.analysis.explain.files import DAMAGED
from keepwarm.analysis.explain.values import MALFORMED_RECORD, repaired
from keepwarm.api.codec import decode, encode

Json = dict[str, Any]  # The one in `api.prompt` is slow to import.
Dialect = Callable[[Json], Iterator[Json]]
_COMPACTED = {"type": "system", "subtype": "compact_boundary"}


def as_rows(lines: Iterable[tuple[int, bytes]], dialect: Dialect) -> Iterator[tuple[int, bytes]]:
    """Each row keeps the number of the line that it came from."""
    for number, line in lines:
        try:
            rows = [*map(encode, dialect(decode(repaired(line))))] if line.strip() else []
        except MALFORMED_RECORD:
            rows = [DAMAGED]
        yield from ((number, row) for row in rows)


def pi(entry: Json) -> Iterator[Json]:
    """Its entries form a tree, as Claude Code's rows do. Those of `--mode json` have no ids, and follow each other."""
    message = entry["message"] if entry["type"] in ("message", "message_end") else {}
    moment = entry.get("timestamp") or message.get("timestamp")
    row = {"type": "system", "uuid": entry.get("id") or str(moment), "parentUuid": entry.get("parentId")}
    row["timestamp"] = str(moment) if moment else None
    if message.get("role") == "assistant":
        usage = message["usage"]
        counts = usage["input"], usage["output"], usage["cacheRead"], usage["cacheWrite"], usage.get("cacheWrite1h", 0)
        call = message.get("responseId") or f"{row['uuid']} {moment}"
        reply = _reply(call, message["model"], *counts)
        yield row | (reply or {"type": "assistant", "error": f"API Error: {message.get('errorMessage')}"})
    elif message:
        yield row | _input(is_a_result=message["role"] == "toolResult")
    else:
        yield row | (_COMPACTED if entry["type"] == "compaction" else {"subtype": entry["type"]})


def opencode(entry: Json) -> Iterator[Json]:
    """A message with tool calls also holds their results, so its own time is that of the request."""
    message = entry.get("info", entry)
    row = {"sessionId": message["sessionID"], "uuid": message["id"], "timestamp": str(message["time"]["created"])}
    if message["role"] == "user":
        yield row | _input(is_a_result=False)
        return
    tokens, cache = message["tokens"], message["tokens"]["cache"]
    output = float(tokens["output"]) + float(tokens.get("reasoning", 0))
    if reply := _reply(message["id"], message["modelID"], tokens["input"], output, cache["read"], cache["write"]):
        yield row | _input(is_a_result=True)
        yield row | reply | {"opencodeAgent": message.get("agent") or message.get("mode")}
    if message.get("summary"):
        yield row | _COMPACTED


def _input(*, is_a_result: bool) -> Json:
    return {"type": "user", "message": {"content": [{"type": "tool_result" if is_a_result else "text"}]}}


def _reply(call: str, model: str, new: float, output: float, read: float, written: float, long: float = 0) -> Json:
    """Empty for a call that failed or went to another maker's model, since neither touches Claude's cache."""
    if "claude" not in model or not any(map(float, (new, read, written))):
        return {}
    usage = {
        "input_tokens": new,
        "output_tokens": output,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "cache_creation": {"ephemeral_1h_input_tokens": long},
    }
    return {"type": "assistant", "message": {"id": call, "model": model, "usage": usage}}
