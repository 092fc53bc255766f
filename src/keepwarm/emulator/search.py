"""The server-side tool search tools."""

import math
import re
from collections import Counter, defaultdict

from keepwarm.api.prompt import Json, is_deferred

SEARCH_TOOLS = {"tool_search_tool_regex": ("pattern", 200), "tool_search_tool_bm25": ("query", 500)}
_WORDS = r"[^\W_]+"
_K1, _B = 1.5, 0.75  # BM25's usual weights for a repeated word and for a long text


def search_result(use: Json, declared: dict[str, Json]) -> Json:
    """The block that answers one `server_tool_use`."""
    field, longest = SEARCH_TOOLS[use["name"]]
    asked, limit = use["input"].get(field), use["input"].get("limit", 5)
    texts = {name: _searchable(tool) for name, tool in declared.items() if is_deferred(tool) and "name" in tool}
    names = None
    if isinstance(asked, str) and len(asked) <= longest and isinstance(limit, int) and 1 <= limit <= 10_000:
        names = _by_pattern(asked, texts) if field == "pattern" else _by_bm25(asked, texts)
    content: Json = {"type": "tool_search_tool_result_error", "error_code": "invalid_tool_input"}
    if names is not None:
        references = [{"type": "tool_reference", "tool_name": name} for name in names[:limit]]
        content = {"type": "tool_search_tool_search_result", "tool_references": references}
    return {"type": "tool_search_tool_result", "tool_use_id": use["id"], "content": content}


def _searchable(tool: Json) -> list[str]:
    arguments = (tool.get("input_schema") or {}).get("properties") or {}
    described = [part.get("description") for part in (tool, *arguments.values()) if isinstance(part, dict)]
    return [tool["name"], *arguments, *(text for text in described if isinstance(text, str))]


def _by_pattern(pattern: str, texts: dict[str, list[str]]) -> list[str] | None:
    try:
        search = re.compile(pattern, re.IGNORECASE).search
    except re.error:
        return None
    return [name for name, parts in texts.items() if any(map(search, parts))]


def _by_bm25(query: str, texts: dict[str, list[str]]) -> list[str]:
    counts = {name: Counter(re.findall(_WORDS, " ".join(parts).lower())) for name, parts in texts.items()}
    total_words = sum(words.total() for words in counts.values())
    scores: defaultdict[str, float] = defaultdict(float)
    for word in re.findall(_WORDS, query.lower()):
        holders = {name: words for name, words in counts.items() if word in words}
        rarity = math.log1p((len(counts) - len(holders) + 0.5) / (len(holders) + 0.5))
        for name, words in holders.items():
            length = words.total() * len(counts) / total_words
            scores[name] += rarity * words[word] / (words[word] + _K1 * (1 - _B + _B * length))
    return sorted((name for name in texts if name in scores), key=lambda name: -scores[name])
