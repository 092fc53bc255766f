"""Keyword scores by BM25F, in which word counts are weighted and summed across fields before they saturate."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from keepwarm.search.english import FILLER, STOP_WORDS, SYNONYMS, stems
from keepwarm.search.entries import SearchEntry
from keepwarm.search.words import joined_pairs, unspaced_characters, words

FIELD_WEIGHTS = {"short_name": 4.0, "server": 1.5, "summary": 1.0, "description": 1.0, "parameters": 0.4}
K1, B = 2.0, 0.75

# Weights of a query's terms, where a word and its stem each have 1.
JOINED_WEIGHT, RELATED_WEIGHT, FILLER_WEIGHT = 0.7, 0.4, 0.2
REPEAT_POWER = 0.7  # a word said twice counts for less than two
MIN_PREFIX, MAX_COMPLETIONS = 4, 8

NAME_BONUS = 0.6  # for a tool whose whole name is in the query, and pro rata for a part
SERVER_BONUS = 0.5  # times the typical score on the tool's server; more would bury the tools of large servers


class KeywordIndex:
    def __init__(self, entries: Sequence[SearchEntry]) -> None:
        self._size = size = len(entries)
        self._ids: dict[str, int] = {}

        @cache
        def term_ids(chunk: str) -> list[int]:
            return [self._ids.setdefault(term, len(self._ids)) for term in _terms(chunk)]

        keys, weights = [], []
        for field, weight in FIELD_WEIGHTS.items():
            rows = [list(chain.from_iterable(map(term_ids, getattr(entry, field).split()))) for entry in entries]
            lengths = np.array([len(row) for row in rows], np.int64)
            mean_length = lengths.sum() / max(1, np.count_nonzero(lengths)) or 1
            keys.append(_posting_keys(rows))
            weights.append(np.repeat(weight / (1 - B + B * lengths / mean_length), lengths))

        # One posting for each term of each tool, sorted by term.
        postings, inverse = np.unique(np.concatenate(keys), return_inverse=True)
        counts = np.bincount(inverse, np.concatenate(weights))
        terms, self._tools = np.divmod(postings, size)
        holders = np.bincount(terms)
        self._starts = [0, *holders.cumsum().tolist()]
        self._weights = np.log1p((size - holders + 0.5) / (holders + 0.5))[terms] * counts / (counts + K1)

        names = [[self._ids[stem] for stem in set(stems(_content(words(entry.short_name))))] for entry in entries]
        self._name_shares = np.zeros(len(postings), np.float32)
        self._name_shares[postings.searchsorted(_posting_keys(names))] = [1 / len(row) for row in names for _ in row]

        self._stems = sorted(term for term in self._ids if term.startswith("~"))
        _, self._servers, self._server_sizes = np.unique(
            np.array([entry.server for entry in entries], object), return_inverse=True, return_counts=True
        )

    def scores(self, query: str) -> NDArray[np.float64]:
        """One for each tool: zero where nothing matches."""
        scores, name_share = np.zeros(self._size), np.zeros(self._size)
        for term, weight in self._query_terms(query).items():
            if (number := self._ids.get(term)) is not None:
                span = slice(self._starts[number], self._starts[number + 1])
                tools = self._tools[span]
                scores[tools] += weight * self._weights[span]
                if term.startswith("~"):
                    name_share[tools] += min(weight, 1) * self._name_shares[span]
        scores *= 1 + NAME_BONUS * name_share
        typical = np.sqrt(np.bincount(self._servers, scores * scores) / self._server_sizes)
        scores += SERVER_BONUS * typical[self._servers] * (scores > 0)
        return scores

    def _query_terms(self, query: str) -> dict[str, float]:
        parts = words(query)
        counts = Counter(_content(parts))
        forms = [(stem, JOINED_WEIGHT) for stem in stems(_joined(parts))]
        for (word, count), stem in zip(counts.items(), stems(list(counts)), strict=True):
            weight = count**REPEAT_POWER * (FILLER_WEIGHT if word in FILLER else 1)
            forms += [(stem, weight), (word, weight)]
            related = [*SYNONYMS.get(stem, ()), *self._completions(word, stem)]
            forms += [(term, weight * RELATED_WEIGHT) for term in related]
        return dict(sorted(forms, key=lambda form: form[1]))  # a term keeps its highest weight

    def _completions(self, word: str, stem: str) -> list[str]:
        """For a word that no tool has, those that it begins: `calc` finds `calculator`."""
        if len(word) < MIN_PREFIX or stem in self._ids:
            return []
        start = bisect_right(self._stems, prefix := "~" + word)
        return [term for term in self._stems[start : start + MAX_COMPLETIONS] if term.startswith(prefix)]


def _terms(chunk: str) -> list[str]:
    parts = words(chunk)
    content = _content(parts)
    return [*content, *stems(content + _joined(parts)), *unspaced_characters(chunk)]


def _content(parts: list[str]) -> list[str]:
    return [word for word in parts if word not in STOP_WORDS]


def _joined(parts: list[str]) -> list[str]:
    """Neighbours as one word, so that `key vault`, `KeyVault` and `keyvault` find each other."""
    return [pair for pair in joined_pairs(parts) if pair.isascii()]


def _posting_keys(rows: list[list[int]]) -> NDArray[np.int64]:
    """Each term of each tool as one sortable number."""
    tools = np.repeat(np.arange(len(rows)), np.array([len(row) for row in rows], np.int64))
    return np.fromiter(chain.from_iterable(rows), np.int64) * len(rows) + tools
