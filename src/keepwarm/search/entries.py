"""Tool definitions reduced to the text that is searched."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from keepwarm.search.errors import SearchError

_SENTENCE_END = re.compile(r"[.!?]\s|[\n\u3002]")


class SearchEntry(NamedTuple):
    name: str
    short_name: str  # without `mcp__server__`
    server: str
    description: str
    parameters: str

    @property
    def summary(self) -> str:
        """The first sentence, which says what the tool does. Later ones often speak of other tools."""
        return _SENTENCE_END.split(self.description.lstrip(), maxsplit=1)[0]


class _Definition(msgspec.Struct):
    name: str
    description: str | None = None
    server: str | None = None
    input_schema: dict[str, Any] | None = None
    mcp_schema: dict[str, Any] | None = msgspec.field(default=None, name="inputSchema")


def read_entries(tools: Iterable[Mapping[str, Any]]) -> list[SearchEntry]:
    if isinstance(tools, str | bytes | Mapping) or not isinstance(tools, Iterable):
        raise SearchError(f"tools must be a list of tool definitions, not {type(tools).__name__}.")
    entries: dict[str, SearchEntry] = {}
    for position, tool in enumerate(tools):
        try:
            definition = msgspec.convert(tool, _Definition)
        except msgspec.ValidationError as error:
            raise SearchError(f"tools[{position}] is not a tool definition: {error}.") from None
        if not definition.name.strip():
            raise SearchError(f"tools[{position}] has an empty name.")
        if definition.name in entries:
            raise SearchError(f"tools[{position}] repeats the name {definition.name!r}. Give each tool its own name.")
        entries[definition.name] = _entry(definition)
    return list(entries.values())


def _entry(tool: _Definition) -> SearchEntry:
    match tool.name.split("__", 2):
        case ["mcp", server, short_name]:
            pass
        case _:
            server, short_name = "", tool.name
    parameters = " ".join(_schema_text(tool.input_schema or tool.mcp_schema))
    return SearchEntry(tool.name, short_name, tool.server or server, tool.description or "", parameters)


def _schema_text(schema: object) -> list[str]:
    """Argument names, descriptions and allowed values, at any depth. Malformed parts are passed over."""
    texts: list[object] = []
    pending, seen = [schema], set()
    while pending:
        node = pending.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))  # a schema with its references resolved can contain itself
        for keyword, value in node.items():
            if keyword in ("description", "const"):
                texts.append(value)
            elif keyword == "enum" and isinstance(value, list):
                texts += value
            elif keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
                texts += value
                pending += value.values()
            elif keyword in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
                pending += value if isinstance(value, list) else [value]
    return [text for text in texts if isinstance(text, str)]
