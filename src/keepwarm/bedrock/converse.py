"""Bedrock's Converse format, read as the Messages format, which is what the cache sees.

This reading is for planning and accounting. It is never sent in the place of a client's request or reply.
"""

from collections.abc import Callable, Iterable
from typing import Any

from keepwarm.api.codec import encode
from keepwarm.api.prompt import Json

INVOKE_VERSION = "bedrock-2023-05-31"  # the `anthropic_version` of a Messages body that goes to InvokeModel
CACHE_POINT = "cachePoint"
ADDITIONAL = "additionalModelRequestFields"  # Messages fields, which Bedrock passes on to the model
_OTHER_SPEC_FIELDS = "converse"  # where a definition keeps the fields of a toolSpec that Messages has no name for
_SAME_SPEC_FIELDS = ("name", "description", "strict")
_STOP_REASONS = {"content_filtered": "refusal"}


def as_request(body: Json) -> Json:
    """The body that InvokeModel would take for the same prompt."""
    tools = [*as_tools((body.get("toolConfig") or {}).get("tools") or ()), *additional_tools(body)]
    prompt = {
        "tools": tools,
        "system": as_blocks(body.get("system") or ()),
        "messages": [as_message(message) for message in body["messages"]],
    }
    return as_parameters(body) | {name: value for name, value in prompt.items() if value}


def additional_tools(body: Json) -> list[Json]:
    """Claude's built-in tools have no toolSpec, so clients declare them in the Messages format."""
    return [*((body.get(ADDITIONAL) or {}).get("tools") or ())]


def as_parameters(body: Json) -> Json:
    """All of a request but its tools, system prompt and messages."""
    additional = body.get(ADDITIONAL) or {}
    limit = (body.get("inferenceConfig") or {}).get("maxTokens")
    parameters = {"max_tokens": 4096, **additional, "anthropic_version": INVOKE_VERSION}
    parameters.pop("tools", None)
    if limit:
        parameters["max_tokens"] = limit
    for kind, details in ((body.get("toolConfig") or {}).get("toolChoice") or {}).items():
        parameters["tool_choice"] = {"type": kind, **details}
    output = body.get("outputConfig") or {}
    asked = {"effort": output.get("effort"), "format": output.get("textFormat")}
    if asked := {name: value for name, value in asked.items() if value}:
        parameters["output_config"] = (additional.get("output_config") or {}) | asked
    return parameters


def as_message(message: Json) -> Json:
    return {"role": message["role"], "content": as_blocks(message["content"])}


def as_blocks(listed: Iterable[Json]) -> list[Json]:
    return _marked(listed, as_block)


def as_tools(listed: Iterable[Json]) -> list[Json]:
    return _marked(listed, as_tool)


def _marked(listed: Iterable[Json], read: Callable[[Json], Json]) -> list[Json]:
    """A cache point is an entry of its own there, and marks the one before it."""
    entries: list[Json] = []
    for entry in listed:
        if CACHE_POINT not in entry:
            entries.append(read(entry))
        elif len(entry) > 1:
            raise ValueError("a cachePoint shares its block with something else")
        elif not entries or "cache_control" in entries[-1]:
            raise ValueError("a cachePoint has nothing before it to cache")
        else:
            entries[-1]["cache_control"] = entry[CACHE_POINT] | {"type": "ephemeral"}
    return entries


def as_cache_point(control: Json) -> Json:
    return {CACHE_POINT: control | {"type": "default"}}


def as_tool(entry: Json) -> Json:
    """Nothing of the entry is lost, since a policy judges what this gives."""
    ((kind, spec),) = entry.items()
    if kind != "toolSpec":
        return {"type": kind, "name": spec.get("name", kind), _OTHER_SPEC_FIELDS: spec}
    tool = {name: spec[name] for name in _SAME_SPEC_FIELDS if name in spec}
    others = {name: value for name, value in spec.items() if name not in _SAME_SPEC_FIELDS}
    if others.get("inputSchema", {}).keys() == {"json"}:
        tool["input_schema"] = others.pop("inputSchema")["json"]
    return tool | ({_OTHER_SPEC_FIELDS: others} if others else {})


def as_tool_entry(tool: Json) -> Json:
    """The reverse of `as_tool`, for a definition that a policy puts in the place of the client's."""
    others = tool.get(_OTHER_SPEC_FIELDS, {})
    if (kind := tool.get("type") or "custom") != "custom":
        return {kind: others}
    schema = {"inputSchema": {"json": tool["input_schema"]}} if "input_schema" in tool else {}
    return {"toolSpec": {name: tool[name] for name in _SAME_SPEC_FIELDS if name in tool} | schema | others}


def as_block(block: Json) -> Json:
    """A block that has no counterpart counts as text, so that a change in it is seen."""
    match block:
        case {"text": str(text)} | {"guardContent": {"text": {"text": str(text)}}}:
            return {"type": "text", "text": text}
        case {"toolUse": {"toolUseId": call, "name": name, "input": arguments}}:
            return {"type": "tool_use", "id": call, "name": name, "input": arguments}
        case {"toolResult": {"toolUseId": call, "content": list(content)} as result}:
            failure = {"is_error": True} if result.get("status") == "error" else {}
            return {"type": "tool_result", "tool_use_id": call, "content": [*map(as_block, content)], **failure}
        case {"reasoningContent": {"reasoningText": {"text": text} as thought}}:
            return {"type": "thinking", "thinking": text, "signature": thought.get("signature") or ""}
        case {"reasoningContent": {"redactedContent": data}}:
            return {"type": "redacted_thinking", "data": data}
        case {"citationsContent": {"content": [{"text": str(text)}]}}:
            return {"type": "text", "text": text}
        case {"image": dict(image)} | {"guardContent": {"image": dict(image)}}:
            return {"type": "image", "source": _source(image, "image")}
        case {"document": dict(media)} | {"video": dict(media)} | {"audio": dict(media)}:
            about = {"title": media.get("name"), "context": media.get("context"), "citations": media.get("citations")}
            about = {name: value for name, value in about.items() if value}
            return {"type": "document", "source": _source(media, "application"), **about}
    return {"type": "text", "text": encode(block.get("json", block)).decode()}


def _source(media: Json, family: str) -> Json:
    match media.get("source"):
        case {"bytes": data}:
            return {"type": "base64", "media_type": f"{family}/{media.get('format')}", "data": data}
        case {"text": text}:
            return {"type": "text", "media_type": "text/plain", "data": text}
        case {"content": list(parts)}:
            return {"type": "content", "content": [*map(as_block, parts)]}
        case other:
            return {"type": "url", "url": encode(other).decode()}


def takes_a_cache_point(block: Json) -> bool:
    """Whether Bedrock is known to take one after this block. It refuses one after any document but a PDF."""
    if "document" in block:
        return bool(block["document"].get("format") == "pdf")
    return block.keys() <= {"text", "toolUse", "toolResult", "image", "guardContent"}


def as_reply(body: Json) -> Json:
    return {
        "type": "message",
        "content": as_blocks(body["output"]["message"]["content"]),
        "stop_reason": as_stop_reason(body.get("stopReason")),
        "usage": as_usage(body["usage"]),
    }


def as_stop_reason(reason: Any) -> Any:
    return _STOP_REASONS.get(reason, reason)


def as_usage(usage: Json) -> Json:
    written = usage.get("cacheWriteInputTokens") or 0
    long = sum(each["inputTokens"] for each in usage.get("cacheDetails") or () if each["ttl"] == "1h")
    return {
        "input_tokens": usage["inputTokens"],
        "output_tokens": usage["outputTokens"],
        "cache_read_input_tokens": usage.get("cacheReadInputTokens") or 0,
        "cache_creation_input_tokens": written,
        "cache_creation": {"ephemeral_5m_input_tokens": written - long, "ephemeral_1h_input_tokens": long},
    }
