"""The API compiles every strict tool of a request into one grammar, and limits its size."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from keepwarm.api.codec import decode
from keepwarm.api.profiles import Model
from keepwarm.api.tools import Tool


def within_strict_limits(tools: Iterable[Tool], model: Model) -> bool:
    """A tool that was removed or replaced is still in the request, so the caller counts it too."""
    sizes = [_size(definition) for definition in {t.definition for t in tools if b'"strict":true' in t.definition}]
    limits = model.strict_tool_limit, model.strict_optional_limit, model.strict_union_limit
    return all(sum(size[index] for size in sizes) <= limit for index, limit in enumerate(limits))


@lru_cache(1024)
def _size(definition: bytes) -> tuple[int, int, int]:
    """Tools, optional parameters, and parameters of a union type."""
    tool = decode(definition)
    if tool.get("strict") is not True:
        return 0, 0, 0
    optional = unions = 0
    pending: list[Any] = [tool.get("input_schema")]
    while pending:
        node = pending.pop()
        if isinstance(node, dict) and isinstance(parameters := node.get("properties"), dict):
            required = node["required"] if isinstance(node.get("required"), list) else []
            optional += sum(name not in required for name in parameters)
            unions += sum(map(_is_union, parameters.values()))
        pending += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return 1, optional, unions


def _is_union(schema: Any) -> bool:
    return isinstance(schema, dict) and ("anyOf" in schema or isinstance(schema.get("type"), list))
