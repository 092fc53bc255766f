"""What the model says: scripted replies, and what the server adds to them."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field

from keepwarm.api.prompt import Json, blocks_of
from keepwarm.emulator.admission import Admitted
from keepwarm.emulator.call import ApiError, new_id
from keepwarm.emulator.heeding import skips_thinking, words_to_sign_with
from keepwarm.emulator.search import SEARCH_TOOLS, search_result
from keepwarm.emulator.shapes import check_block

_ID_PREFIXES = {"tool_use": "toolu", "server_tool_use": "srvtoolu", "mcp_tool_use": "mcptoolu"}


class Reply(Struct, forbid_unknown_fields=True):
    """One scripted answer. Ids and signatures are filled in, and `stop_reason` follows from the content."""

    content: list[dict[str, Any]] = field(default_factory=list)
    stop_reason: str | None = None
    status: int = 200
    message: str = ""  # of the error, when the status is not 200
    headers: dict[str, str] = field(default_factory=dict)
    mid_stream: bool = False  # a stream gets a 200 and the content, then the error as an event
    category: str | None = None  # of a refusal

    @classmethod
    def text(cls, text: str, *, thinking: str | None = None) -> "Reply":
        return cls([*_thought(thinking), {"type": "text", "text": text}])

    @classmethod
    def tool_use(cls, name: str, input: Json | None = None, *, thinking: str | None = None) -> "Reply":
        return cls([*_thought(thinking), {"type": "tool_use", "name": name, "input": input or {}}])

    @classmethod
    def search(cls, query: str, then: "Reply", *, kind: str = "bm25") -> "Reply":
        """A tool search, which the emulator answers, and what the model says after it."""
        name = f"tool_search_tool_{kind}"
        use = {"type": "server_tool_use", "name": name, "input": {SEARCH_TOOLS[name][0]: query}}
        return cls([use, *then.content], then.stop_reason)

    @classmethod
    def error(
        cls, status: int, message: str, *, headers: Mapping[str, str] | None = None, mid_stream: bool = False
    ) -> "Reply":
        return cls(status=status, message=message, headers=dict(headers or {}), mid_stream=mid_stream)

    def failure(self) -> ApiError | None:
        return None if self.status == 200 else ApiError(self.message, status=self.status, headers=self.headers)


def _thought(thinking: str | None) -> list[Json]:
    return [] if thinking is None else [{"type": "thinking", "thinking": thinking}]


def plain_reply(admitted: Admitted) -> Reply:
    """The answer when nothing is scripted."""
    request = admitted.call.request
    config, choice = request.get("thinking") or {}, request.get("tool_choice") or {}
    thinking = None
    if config.get("type") in ("enabled", "adaptive") and not skips_thinking(admitted):
        thinking = "" if config.get("display") == "omitted" else "A short answer will do."
    if choice.get("type") in ("any", "tool"):
        return Reply.tool_use(choice.get("name") or next(iter(admitted.offer.tools)))
    return Reply.text(" ".join(["This is an emulated reply.", *words_to_sign_with(admitted)]), thinking=thinking)


def complete(reply: Reply, admitted: Admitted, opening: list[Json]) -> tuple[list[Json], str]:
    """The content and stop reason as the server would send them. The `Reply` is left as it was."""
    call, offer = admitted.call, admitted.offer
    content = list(opening)
    if offer.pins_listings and not any(block.get("type") == "mcp_tool_listing" for block in reply.content):
        content[:0] = [
            {"type": "mcp_tool_listing", "mcp_server_name": server, "tools": tools}
            for server, tools in offer.fetched.items()
        ]
    content += [search_result(use, offer.declared) for use in _open_searches(call.request["messages"], reply)]
    for place, scripted in enumerate(reply.content):
        block = _filled(scripted, f"the scripted reply's content.{place}")
        content.append(block)
        paused = reply.stop_reason in ("pause_turn", "max_tokens") and place == len(reply.content) - 1
        if block["type"] == "server_tool_use" and block["name"] in SEARCH_TOOLS and not paused:
            answered = any(other.get("tool_use_id") == block["id"] for other in reply.content)
            content += [] if answered else [search_result(block, offer.declared)]
    if any(block["type"] == "tool_search_tool_result" for block in content):
        content = [{"caller": {"type": "direct"}, **b} if b["type"] == "tool_use" else b for b in content]
    if call.request.get("compaction"):
        content = [_summary(content, admitted)]
    admitted.binding.sign(content)

    kinds = {block["type"] for block in content}
    stop_reason = "compaction" if kinds == {"compaction"} else "tool_use" if "tool_use" in kinds else "end_turn"
    return content, reply.stop_reason or stop_reason


def _open_searches(messages: list[Json], reply: Reply) -> list[Json]:
    """The search in which the turn paused. The server answers it first, unless the script does."""
    last = next((message for message in reversed(messages) if message["role"] != "system"), None)
    ending = blocks_of(last["content"])[-1:] if last and last["role"] == "assistant" else []
    answered = {block.get("tool_use_id") for block in reply.content}
    calls = [block for block in ending if block["type"] == "server_tool_use" and block["name"] in SEARCH_TOOLS]
    return [call for call in calls if call["id"] not in answered]


def _filled(scripted: Json, path: str) -> Json:
    block, kind = dict(scripted), str(scripted.get("type"))
    if kind in _ID_PREFIXES:
        block = {"type": kind, "id": None, "input": {}, **block}
        block["id"] = block["id"] or new_id(_ID_PREFIXES[kind])
    elif kind == "thinking":
        block = {"thinking": "", **block, "signature": ""}
    elif kind == "redacted_thinking":
        block["data"] = ""
    check_block(block, path)
    return block


def _summary(content: list[Json], admitted: Admitted) -> Json:
    """The scripted compaction block, or else one made of the reply's text."""
    text = "".join(block["text"] for block in content if block["type"] == "text") or "An emulated summary."
    summary: Json = {"type": "compaction", "content": text}
    block = next((scripted for scripted in content if scripted["type"] == "compaction"), summary)
    if admitted.call.has_beta("inline-tools") and (changes := admitted.offer.net_changes()):
        block.setdefault("tool_changes", changes)
    return block
