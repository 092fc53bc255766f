"""Calls to Bedrock's Converse API, said again in the shape of the Messages API, which is what the cache sees."""

from collections.abc import Iterable

from keepwarm.api.codec import encode
from keepwarm.api.prompt import Json


def as_request(body: Json) -> Json:
    tools = body.get("toolConfig") or {}
    request = {
        **(body.get("additionalModelRequestFields") or {}),
        "max_tokens": (body.get("inferenceConfig") or {}).get("maxTokens") or 1,
        "tools": _blocks(tools.get("tools") or ()),
        "tool_choice": next(({"type": kind, **rest} for kind, rest in (tools.get("toolChoice") or {}).items()), None),
        "system": _blocks(body.get("system") or ()),
        "messages": [{"role": each["role"], "content": _blocks(each["content"])} for each in body["messages"]],
    }
    return {name: value for name, value in request.items() if value}


def as_reply(body: Json) -> Json:
    usage = body["usage"]
    long = sum(each["inputTokens"] for each in usage.get("cacheDetails") or () if each["ttl"] == "1h")
    counts = {
        "input_tokens": usage["inputTokens"],
        "output_tokens": usage["outputTokens"],
        "cache_read_input_tokens": usage.get("cacheReadInputTokens"),
        "cache_creation_input_tokens": usage.get("cacheWriteInputTokens"),
        "cache_creation": {"ephemeral_1h_input_tokens": long},
    }
    content = _blocks(body["output"]["message"]["content"])
    return {"type": "message", "content": content, "stop_reason": body.get("stopReason"), "usage": counts}


def _blocks(listed: Iterable[Json]) -> list[Json]:
    """A cache point is a block of its own there, and marks the one before it."""
    blocks: list[Json] = []
    for block in listed:
        if "cachePoint" not in block:
            blocks.append(_block(block))
        elif blocks:
            blocks[-1]["cache_control"] = block["cachePoint"] | {"type": "ephemeral"}
    return blocks


def _block(block: Json) -> Json:
    match block:
        case {"text": text}:
            return {"type": "text", "text": text}
        case {"toolSpec": tool}:
            schema = tool["inputSchema"]["json"]
            return {"name": tool["name"], "description": tool.get("description"), "input_schema": schema}
        case {"toolUse": call}:
            return {"type": "tool_use", "id": call["toolUseId"], "name": call["name"], "input": call["input"]}
        case {"toolResult": result}:
            return {"type": "tool_result", "tool_use_id": result["toolUseId"], "content": _blocks(result["content"])}
        case {"reasoningContent": {"reasoningText": thought}}:
            return {"type": "thinking", "thinking": thought["text"], "signature": thought.get("signature")}
        case {"image": media} | {"document": media}:
            return {"type": "image" if "image" in block else "document", "source": {"type": "base64", **media}}
    return {"type": "text", "text": encode(block.get("json", block)).decode()}
