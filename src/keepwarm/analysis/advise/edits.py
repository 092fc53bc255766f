"""Changes in the application, made to its past requests so that they can be rehearsed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from keepwarm.analysis.rehearsal import Past
from keepwarm.api.codec import decode, encode
from keepwarm.api.prompt import Json, blocks_of
from keepwarm.api.system import BOUNDARY
from keepwarm.engine import Call
from keepwarm.rewrite.text_diff import shared_length
from keepwarm.stage.call import USER_HEADER

_MARKER = {"type": "ephemeral"}


def names_its_user(past: Past) -> bool:
    return bool(past.call.user or past.call.customer or past.request.user)


def edited_calls(past: Sequence[Past], *, named: bool, with_boundary: bool) -> dict[Past, Call]:
    """With `named`, each conversation has a user of its own."""
    conversations = _conversations(past)
    lasting = [_lasting_lines(each) for each in conversations] if with_boundary else []
    # An application has its line in one place, before the first text that changes in any of its conversations.
    heads = sorted({head for head in lasting if head is not None}, key=lambda head: (not head, len(head)))
    calls = {}
    for number, conversation in enumerate(conversations):
        common = _common_start({each.request.system.text for each in conversation})
        head = next((head for head in heads if common.startswith(head)), None)
        for each in conversation:
            naming = {USER_HEADER: f"user {number}"} if named and not names_its_user(each) else {}
            body = each.call.body if head is None else _with_a_boundary(each, len(head))
            calls[each] = replace(each.call, body=body, headers={**each.call.headers, **naming})
    return calls


def _conversations(past: Sequence[Past]) -> list[list[Past]]:
    firsts: dict[Past | None, Past] = {}
    by_first = defaultdict[Past, list[Past]](list)
    for each in past:
        firsts[each] = firsts.get(each.parent, each)
        by_first[firsts[each]].append(each)
    return [*by_first.values()]


def _lasting_lines(conversation: list[Past]) -> str | None:
    """The whole lines that all its system prompts begin with. None if it has only one prompt."""
    texts = {each.request.system.text for each in conversation}
    common = _common_start(texts)
    return common[: common.rfind("\n") + 1] if len(texts) > 1 else None


def _common_start(texts: set[str]) -> str:
    first, last = min(texts), max(texts)
    return first[: shared_length(first, last)]


def _with_a_boundary(past: Past, offset: int) -> bytes:
    """`offset` counts in `System.text`, where two line breaks stand between blocks."""
    body = decode(past.call.body)
    if BOUNDARY in past.request.system.text or not body.get("system"):
        return past.call.body
    body["system"] = blocks_of(body["system"])
    for block in body["system"][bool(past.request.billing) :]:
        text = block["text"]
        if offset <= len(text):
            block["text"] = f"{text[:offset]}{BOUNDARY}\n{text[offset:]}"
            break
        offset = max(0, offset - len(text) - 2)
    return encode(body)


def with_two_markers(body: Json) -> Json:
    """One on the system prompt and the top-level one, in place of any others."""

    def bare(content: str | list[Json]) -> list[Json]:
        return [{key: value for key, value in block.items() if key != "cache_control"} for block in blocks_of(content)]

    head = {name: bare(body[name]) for name in ("tools", "system") if body.get(name)}
    for last in (head.get("system") or head.get("tools", []))[-1:]:
        last["cache_control"] = _MARKER
    messages = [message | {"content": bare(message["content"])} for message in body["messages"]]
    return body | head | {"messages": messages, "cache_control": _MARKER}
