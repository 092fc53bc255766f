"""Query forms and ranking."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from keepwarm.search.entries import read_entries
from keepwarm.search.keywords import KeywordIndex


class ToolIndex:
    def __init__(self, tools: Iterable[Mapping[str, Any]], *, semantic: bool | str | os.PathLike[str] = False) -> None:
        entries = read_entries(tools)
        self._names = [entry.name for entry in entries]
        self._keywords = KeywordIndex(entries)
        if semantic:
            raise NotImplementedError("semantic search")

    def search(self, query: str, limit: int = 5) -> list[str]:
        if query.startswith("select:"):
            return [name for name in dict.fromkeys(map(str.strip, query[7:].split(","))) if name in self._names]
        scores = self._keywords.scores(query)
        found = np.flatnonzero(scores)
        return [self._names[i] for i in found[np.argsort(-scores[found], kind="stable")[:limit]]]
