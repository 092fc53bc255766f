"""Query forms and ranking."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keepwarm.search.entries import read_entries
from keepwarm.search.errors import SearchError
from keepwarm.search.keywords import KeywordIndex
from keepwarm.search.model import load_model
from keepwarm.search.semantic import SemanticIndex
from keepwarm.search.words import squash, words

MAX_QUERY_CHARACTERS = 20_000

_SELECT = re.compile(r"\s*select:", re.IGNORECASE)
_NAME = re.compile(r"[^\s,;\"'`]+")
# Past the start of a query, a plus before digits alone is a phone number or an offset.
_REQUIRED = re.compile(r"^\s*\+\w\S*|(?<!\S)\+\d*[^\W\d]\S*")


class ToolIndex:
    """Finds tools by keywords and, with `semantic`, by meaning. It never changes, so threads can share one.

    `tools` are dicts with `name` and, optionally, `description`, `input_schema` and `server`.
    `semantic` is True to download the embedding model from its hub, or a folder that holds it.
    """

    def __init__(self, tools: Iterable[Mapping[str, Any]], *, semantic: bool | str | os.PathLike[str] = False) -> None:
        entries = read_entries(tools)
        self._semantic = None if semantic is False else SemanticIndex(entries, load_model(semantic))
        self._keywords = KeywordIndex(entries)
        self._names = [entry.name for entry in entries]
        self._positions = {name: position for position, name in enumerate(self._names)}
        self._labels: list[tuple[str, str]] = []  # name and server, without and with spaces
        self._spellings: dict[str, list[int]] = defaultdict(list)
        for position, entry in enumerate(entries):
            name, server, short_name = words(entry.name), words(entry.server), squash(entry.short_name)
            self._labels.append(("".join(name + server), " ".join([*name, "/", *server])))
            for spelling in {"".join(name), short_name, "".join(server) + short_name} - {""}:
                self._spellings[spelling].append(position)

    def search(self, query: str, limit: int = 5) -> list[str]:
        """The names of the tools that match, best first.

        `select:a,b` gives those tools, whatever the limit. `+term` must be in a tool's name or server.
        """
        _check(query, limit)
        if select := _SELECT.match(query):
            found = self._selected(query[select.end() :])
        else:
            found = self._ranked(query, limit)[:limit]
        return [self._names[position] for position in found]

    def _selected(self, names: str) -> list[int]:
        matches = map(self._named, _NAME.findall(names))
        return list(dict.fromkeys(match[0] for match in matches if len(match) == 1))

    def _named(self, name: str) -> list[int]:
        if name in self._positions:
            return [self._positions[name]]
        return self._spellings.get(squash(name), [])

    def _ranked(self, query: str, limit: int) -> list[int]:
        required = _REQUIRED.findall(query)
        text = _REQUIRED.sub(" ", query).strip()
        prefix = ""
        if text.startswith("mcp__") and _NAME.fullmatch(text) and not self._named(text):
            server, _, text = text.removeprefix("mcp__").partition("__")
            prefix = f"mcp__{server.lower()}__"

        scores = self._keywords.scores(text)
        if self._semantic:
            scores = self._semantic.blend(text, scores)
        # A tool that the query names comes before any that it only describes.
        identifiers = [name for name in _NAME.findall(text) if "_" in name or name in self._positions]
        for names in ([name for name in identifiers if len(words(name)) > 1], [text]):
            if named := [position for name in names for position in self._named(name)]:
                scores[named] += scores.max() + 1
        if required or prefix:
            scores = self._restricted(scores, required, prefix)
        return _best(scores, limit)

    def _restricted(self, scores: NDArray[np.float64], required: list[str], prefix: str) -> NDArray[np.float64]:
        kept = list(range(len(self._names)))
        if prefix:
            kept = [position for position in kept if self._names[position].lower().startswith(prefix)]
        for term in set(map(squash, required)):
            if kept := [position for position in kept if term and term in self._labels[position][0]]:
                # Inside a word, or across words from the start of one: `test` is not in `update_status`.
                pattern = re.compile(rf"{re.escape(term)}|\b{' ?'.join(map(re.escape, term))}")
                kept = [position for position in kept if pattern.search(self._labels[position][1])]
        # The required terms only break ties, so a long one cannot crowd out the other words.
        ties = self._keywords.scores(" ".join(required))
        restricted = np.zeros_like(scores)
        restricted[kept] = 1 + scores[kept] + 1e-9 * ties[kept]
        return restricted


def _best(scores: NDArray[np.float64], limit: int) -> list[int]:
    """Positions of positive scores, down to the `limit`th at least. Ties keep the catalogue's order."""
    found = np.flatnonzero(scores > 0)
    if len(found) > limit:
        found = found[scores[found] >= np.partition(scores[found], -limit)[-limit]]
    best: list[int] = found[np.argsort(-scores[found], kind="stable")].tolist()
    return best


def _check(query: object, limit: object) -> None:
    if not isinstance(query, str):
        raise SearchError(f"The query must be text, not {type(query).__name__}.")
    if len(query) > MAX_QUERY_CHARACTERS:
        raise SearchError(f"The query has {len(query):,} characters. Shorten it to {MAX_QUERY_CHARACTERS:,}.")
    if not isinstance(limit, int) or isinstance(limit, bool) or limit < 0:
        raise SearchError(f"limit must be a whole number, 0 or more, not {limit!r}.")
