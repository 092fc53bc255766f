"""Tool search as the model sees it: the search tool, what it says can be found, and what history shows was found."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from keepwarm.api.tools import PLACEHOLDER

SEARCH = "tool_search"
API_SEARCHES = {
    "regex": {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"},
    "bm25": {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"},
}
RESERVED = {SEARCH, PLACEHOLDER.name, *(search["name"] for search in API_SEARCHES.values())}

DEFAULT_RESULTS = 5
MOST_RESULTS = 20
LISTING_CHARACTERS = 4000
NEWS_CHARACTERS = 1000
NOW_WRITES = "it was read-only and now writes, so it is held until an operator approves"


class SearchHistory(NamedTuple):
    found: dict[str, bool]  # each name that a search loaded, and whether that result is still in the model's context
    searched: bool
    first_call: str  # the id of the first tool call, if any


def search_tool(listing: str) -> dict[str, Any]:
    return {
        "name": SEARCH,
        "description": (
            "Finds and loads tools that you cannot see yet. A tool can be called once a search has returned it. "
            "More tools may arrive later, so search before you conclude that none fits.\n"
            f"Searchable at the start of this conversation:\n{listing or '(none yet)'}"
        ),
        "input_schema": {
            "type": "object",
            "properties": {
                "query": {
                    "type": "string",
                    "description": "Keywords. `+word` must be in the name. `select:a,b` loads tools by their names.",
                },
                "limit": {"type": "integer", "minimum": 1, "maximum": MOST_RESULTS, "default": DEFAULT_RESULTS},
            },
            "required": ["query"],
        },
    }


def news(names: list[str]) -> dict[str, Any]:
    text = f"[Not part of this result: tool search can now also find these.]\n{listing(names, NEWS_CHARACTERS)}"
    return {"type": "text", "text": text}


def holds_references(content: str | list[Any]) -> bool:
    return not isinstance(content, str) and any(get(block, "type") == "tool_reference" for block in content)


def grouped(names: Iterable[str]) -> dict[str, list[str]]:
    """Names by their `mcp__server__` prefix."""
    groups = defaultdict(list)
    for name in names:
        parts = name.split("__", 2)
        groups[f"mcp__{parts[1]}__" if len(parts) == 3 and parts[0] == "mcp" else ""].append(name)
    return groups


def listing(names: Iterable[str], characters: int = LISTING_CHARACTERS) -> str:
    """A line for each server, with as many names as fit. Never descriptions, which are a server's own prose."""
    groups = grouped(names)
    lines: list[str] = []
    for shown in (200, 50, 20, 10, 5, 3, 2, 1, 0):
        lines = [_line(prefix, members, shown) for prefix, members in groups.items()]
        if sum(len(line) + 1 for line in lines) <= characters:
            return "\n".join(lines)
    kept = "\n".join(lines)[:characters].splitlines()[:-1]
    return "\n".join([*kept, f"and {len(lines) - len(kept)} more servers"])


def _line(prefix: str, names: list[str], shown: int) -> str:
    parts = [name.removeprefix(prefix) for name in names[:shown]]
    if len(names) > shown:
        parts.append(f"{len(names) - shown} {'more' if shown else 'tools'}")
    return (f"{prefix}*: " if prefix else "") + ", ".join(parts)


def read_history(messages: Iterable[Any]) -> SearchHistory:
    """Only a search's own results count, so neither user text nor another tool's output can load anything."""
    found: dict[str, bool] = {}
    searches, first_call = set(), ""
    for message in messages:
        from_model = get(message, "role") == "assistant"
        for block in blocks(message):
            kind = get(block, "type")
            references: Iterable[Any] = ()
            if kind == "tool_use" and from_model:
                first_call = first_call or get(block, "id")
                if get(block, "name") == SEARCH:
                    searches.add(get(block, "id"))
            elif kind == "tool_result" and get(block, "tool_use_id") in searches:
                references = blocks(block)
            elif kind == "tool_search_tool_result" and from_model:
                references = get(get(block, "content"), "tool_references") or ()
            elif kind == "compaction" and get(block, "content") is not None:
                found = dict.fromkeys(found, False)
            for reference in references:
                if get(reference, "type") == "tool_reference":
                    found[get(reference, "tool_name")] = True
    return SearchHistory(found, bool(searches or found), first_call)


def blocks(holder: Any) -> Iterator[Any]:
    content = get(holder, "content")
    return iter(() if content is None or isinstance(content, str) else content)


def get(item: Any, key: str) -> Any:
    """Histories mix dicts with the SDK's objects."""
    return item.get(key) if type(item) is dict or isinstance(item, Mapping) else getattr(item, key, None)
