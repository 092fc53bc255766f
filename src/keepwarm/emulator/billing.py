"""The bill of one reply. The model reads the prompt once, and again after each round of server tools."""

from copy import copy
from itertools import pairwise

import msgspec
from msgspec import Struct, structs

from keepwarm.api.prompt import Json, Prompt
from keepwarm.api.usage import Usage
from keepwarm.emulator.admission import Admitted, prompt_of

# With one of these, `usage` lists its passes even when there is no compaction or fallback among them.
_ITERATION_BETAS = ("compact", "server-side-fallback", "task-budgets", "advisor-tool")
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")


class Iteration(Struct):
    kind: str
    model: str
    usage: Usage


def passes(admitted: Admitted, content: list[Json]) -> list[tuple[Prompt, int]]:
    """The prompt and the output tokens of each pass that it took to say `content`."""
    edges = [0, *_resumptions(content), len(content)]
    return [
        (_extended(admitted, content[:start]), _output_tokens(content[start:end], admitted))
        for start, end in pairwise(edges)
    ]


def _is_result(block: Json) -> bool:
    return bool(block["type"].endswith("_tool_result"))


def _resumptions(content: list[Json]) -> list[int]:
    """Where the model goes on after server tool results. Results that open a reply come before its first pass."""
    first_call = next((i for i, block in enumerate(content) if block["type"] in _SERVER_CALLS), len(content))
    return [i for i in range(first_call + 1, len(content)) if _is_result(content[i - 1]) and not _is_result(content[i])]


def _extended(admitted: Admitted, said: list[Json]) -> Prompt:
    """The prompt with the reply so far. If the request has a marker, the server adds one of its own at the end."""
    first = admitted.prompt
    if not said:
        return first
    reading = copy(admitted.reading)
    reading.blocks = [*reading.blocks, *(reading.read(block, "", "messages", "assistant") for block in said)]
    longer = prompt_of(admitted.call, reading)
    added = [structs.replace(position, ttl=None) for position in longer.positions[len(first.positions) :]]
    if any(position.ttl for position in first.positions):
        added[-1] = structs.replace(added[-1], ttl="5m")
    return structs.replace(longer, positions=first.positions + added)


def _output_tokens(content: list[Json], admitted: Admitted) -> int:
    said = [
        block.get("text") or block.get("thinking") or block.get("input") or block.get("content")
        for block in content
        if not _is_result(block) and block["type"] not in ("fallback", "mcp_tool_listing")
    ]
    return len(said) + admitted.call.profile.tokens(sum(len(msgspec.json.encode(part)) for part in said))


def reported(admitted: Admitted, content: list[Json], iterations: list[Iteration], own: list[Usage]) -> Json:
    """A reply's `usage`. Its top level sums `own`, the passes of the model that answered."""
    call = admitted.call
    compacts = iterations[-1].kind == "compaction"
    total = Usage() if compacts else sum(own, Usage())
    usage = total.as_reported() | {"service_tier": "batch" if call.batch else "standard"}
    usage |= {name: call.request[name] for name in ("speed", "inference_geo") if call.request.get(name)}
    if called := [block["name"] for block in content if block["type"] == "server_tool_use"]:
        usage["server_tool_use"] = {f"{name}_requests": called.count(name) for name in ("web_search", "web_fetch")}
    itemizes = call.rules.lists_iterations or any(map(call.has_beta, _ITERATION_BETAS))
    if iterations[-1].kind != "message" or (itemizes and len(iterations) > 1):
        usage["iterations"] = [
            {"type": each.kind, "model": each.model, **each.usage.as_reported()} for each in iterations
        ]
    return usage
