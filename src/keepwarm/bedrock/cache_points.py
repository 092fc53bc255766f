"""Converse as a dialect of the engine: what the planner decides, written into the client's own request.

Every part that is written is one of the client's, or a cache point. So whatever a plan says, it cannot alter a prompt.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Raw, structs

from keepwarm.api.codec import decode, encode, fields_of, hide_surrogates, items_of, restore_surrogates
from keepwarm.api.dialect import Fields, Remember
from keepwarm.api.markers import MESSAGES, SYSTEM, TOOLS, Marker, message_markers
from keepwarm.api.messages import Message, read_message, strong_clue
from keepwarm.api.prompt import Json
from keepwarm.api.request import Request
from keepwarm.api.tool_edits import Replaced
from keepwarm.api.tools import PLACEHOLDER, Tool
from keepwarm.api.writing import Rewrite
from keepwarm.bedrock import converse
from keepwarm.bedrock.converse import ADDITIONAL, CACHE_POINT

_PARAMETERS = ("inferenceConfig", "outputConfig", ADDITIONAL)
# Among the additional fields, these would change the prompt or its markers in ways that the reading does not show.
_HIDDEN_PROMPT_FIELDS = {"system", "messages", "mcp_servers", "cache_control", "thread"}


class Converse:
    def read_fields(self, native: Fields, remember: Remember) -> Fields:
        config = native.get("toolConfig") or {}
        small = {name: native[name] for name in _PARAMETERS if name in native}
        small = decode(encode(small | {"toolConfig": {"toolChoice": config.get("toolChoice")}}))
        built_in = converse.additional_tools(small)
        is_hidden = _HIDDEN_PROMPT_FIELDS & (small.get(ADDITIONAL) or {}).keys()
        if is_hidden or any("cache_control" in tool for tool in built_in):
            raise ValueError(f"{ADDITIONAL} holds a part of the prompt, or a marker")

        def read(part: str, source: bytes, as_entries: Callable[[list[Json]], list[Json]]) -> list[Raw]:
            entries: list[Raw] = remember(part, source, lambda: items_of(encode(as_entries(decode(source)))))
            return entries

        tools = read("toolConfig", bytes(config.get("tools") or b"[]"), converse.as_tools)
        return {name: _split(value) for name, value in converse.as_parameters(small).items()} | {
            "tools": [*tools, *_split(built_in)],
            "system": read("system points", encode(native.get("system") or []), converse.as_blocks),
            "messages": native["messages"],
        }

    def read_message(self, source: Raw) -> Message:
        native = decode(source)
        fields = converse.as_message(native)
        message = read_message(encode(fields) if fields["role"] == "system" else source, fields)
        allowed = [converse.takes_a_cache_point(block) for block in native["content"] if CACHE_POINT not in block]
        if not all(allowed):
            pairs = zip(message.blocks, allowed, strict=True)
            message.blocks = tuple(block if may else structs.replace(block, markable=False) for block, may in pairs)
        return message

    def edits(self, request: Request, rewrite: Rewrite) -> Fields:
        tools, system, messages = ([m for m in rewrite.markers if m.section == s] for s in (TOOLS, SYSTEM, MESSAGES))
        return {
            **_tools(request, rewrite.tools, {marker.entry: marker.control for marker in tools}),
            **_system(request, {marker.entry: marker.control for marker in system}),
            **_messages(request, messages, rewrite.stripped),
        }

    def with_tools_replaced(self, request: Request, replaced: Replaced) -> Fields:
        """Each entry is written anew, so that Bedrock cannot read a duplicate key differently from the policy."""
        fields, count = dict(request.native), _count_in_config(request)
        allowed = [replaced.get(tool.digest, tool) for tool in request.tools.entries]
        markers = dict(request.tools.markers)
        entries: list[Json] = []
        for index, sent in enumerate(_without_points(items_of(fields["toolConfig"]["tools"])) if count else ()):
            if (tool := allowed[index]) is request.tools.entries[index]:
                entries.append({kind: fields_of(spec) for kind, spec in fields_of(sent).items()})
            elif tool:
                entries.append(converse.as_tool_entry(decode(tool.definition)))
            if index in markers and entries and CACHE_POINT not in entries[-1]:
                entries.append(converse.as_cache_point(decode(markers[index])))
        if entries:
            fields["toolConfig"] = fields["toolConfig"] | {"tools": entries}
        elif count and any(message.calls for message in request.messages):
            # Bedrock refuses a history with tool calls unless some tool is declared.
            fields["toolConfig"] = {"tools": [converse.as_tool_entry(decode(PLACEHOLDER.definition))]}
        elif count:
            del fields["toolConfig"]
        if "tools" in (additional := fields.get(ADDITIONAL) or {}):
            built_in = [Raw(tool.definition) for tool in allowed[count:] if tool]
            others = {name: value for name, value in additional.items() if name != "tools"}
            fields[ADDITIONAL] = additional | {"tools": built_in} if built_in else others
        return fields

    def as_messages(self, body: bytes) -> bytes:
        try:
            return restore_surrogates(encode(converse.as_request(decode(hide_surrogates(body)))))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return body  # The engine could not read it either, and sent it as it came.


def _split(value: Any) -> Any:
    """A field as the reader holds it."""
    if isinstance(value, dict):
        return fields_of(encode(value))
    return items_of(encode(value)) if isinstance(value, list) else value


def _count_in_config(request: Request) -> int:
    """How many of the tools are in `toolConfig`. The rest are among the additional fields."""
    built_in = (request.native.get(ADDITIONAL) or {}).get("tools")
    return len(request.tools.entries) - len((built_in and decode(built_in)) or ())


def _without_points(listed: Sequence[Raw]) -> list[Raw]:
    return [entry for entry in listed if CACHE_POINT not in fields_of(entry)]


def _with_points(entries: Sequence[Raw], controls: Mapping[int, bytes]) -> list[Raw]:
    listed = [*entries]
    for index in sorted(controls, reverse=True):
        listed.insert(index + 1, Raw(encode(converse.as_cache_point(decode(controls[index])))))
    return listed


def _tools(request: Request, wanted: tuple[Tool, ...], markers: dict[int, bytes]) -> Fields:
    """A marker on a built-in tool goes to the end of `toolConfig`."""
    sent, sent_markers = request.tools.entries, dict(request.tools.markers)
    if (wanted == sent and markers == sent_markers) or not (count := _count_in_config(request)):
        return {}
    config = request.native["toolConfig"]
    entries = items_of(config["tools"])
    entries = _without_points(entries) if sent_markers else entries
    places = {tool.name: place for place, tool in enumerate(wanted)}
    order = sorted(range(count), key=lambda index: places.get(sent[index].name, len(places)))
    controls = {min(place, count - 1): control for place, control in markers.items()}
    return {"toolConfig": config | {"tools": _with_points([entries[index] for index in order], controls)}}


def _system(request: Request, markers: dict[int, bytes]) -> Fields:
    if markers == dict(request.system_markers):
        return {}
    skipped = 1 if request.billing else 0
    controls = {index + skipped: control for index, control in markers.items()}
    return {"system": _with_points(_without_points(request.native["system"]), controls)}


def _messages(request: Request, markers: list[Marker], stripped: frozenset[int]) -> Fields:
    changed = {marker.entry for marker in set(markers) ^ set(message_markers(request))}
    if stripped:
        changed |= {i for i, message in enumerate(request.messages) if not stripped.isdisjoint(message.thinking)}
    written: dict[int, Raw | None] = {}
    for index in changed:
        fields: Fields = fields_of(request.history[index])
        blocks = items_of(fields["content"])
        blocks = _without_points(blocks) if request.messages[index].markers else blocks
        blocks = _with_points(blocks, {marker.block: marker.control for marker in markers if marker.entry == index})
        if stripped:
            blocks = _without_thinking(blocks, stripped)
        written[index] = Raw(encode(fields | {"content": blocks}))
    return {"messages": request.history.stretches(written)} if written else {}


def _without_thinking(blocks: list[Raw], clues: frozenset[int]) -> list[Raw]:
    """Only after Bedrock has refused it, as when a policy has taken a tool away. It refuses an empty turn."""

    def is_stripped(block: Json) -> bool:
        return "reasoningContent" in block and strong_clue(converse.as_block(block)) in clues

    return [block for block in blocks if not is_stripped(decode(block))] or [Raw(b'{"text":"..."}')]


CONVERSE = Converse()
