"""BM25F: word counts are weighted and summed across fields before they saturate."""

from collections.abc import Sequence
from functools import cache
from itertools import chain

import numpy as np
import Stemmer
from numpy.typing import NDArray

from keepwarm.search.entries import Entry
from keepwarm.search.words import STOP_WORDS, words

FIELD_WEIGHTS = {"short_name": 3.0, "server": 1.5, "description": 1.0, "parameters": 0.3}
K1, B = 1.2, 0.75


def _terms(text: str) -> list[str]:
    kept = [word for word in words(text) if word not in STOP_WORDS]
    return kept + ["~" + stem for stem in Stemmer.Stemmer("english", 0).stemWords(kept)]


class KeywordIndex:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self._size = size = len(entries)
        self._ids: dict[str, int] = {}

        @cache
        def ids(chunk: str) -> list[int]:
            return [self._ids.setdefault(term, len(self._ids)) for term in _terms(chunk)]

        keys, weights = [], []
        for field, weight in FIELD_WEIGHTS.items():
            rows = [list(chain.from_iterable(map(ids, getattr(entry, field).split()))) for entry in entries]
            lengths = np.array([len(row) for row in rows], np.int64)
            mean = max(1, lengths.sum() / max(1, size))
            keys.append(np.fromiter(chain.from_iterable(rows), np.int64) * size + np.repeat(np.arange(size), lengths))
            weights.append(np.repeat(weight / (1 - B + B * lengths / mean), lengths))
        pairs, inverse = np.unique(np.concatenate(keys), return_inverse=True)
        counts = np.bincount(inverse, np.concatenate(weights))
        terms, self._tools = np.divmod(pairs, size)
        spread = np.bincount(terms)
        self._starts = [0, *spread.cumsum().tolist()]
        self._weights = np.log1p((size - spread + 0.5) / (spread + 0.5))[terms] * counts / (counts + K1)

    def scores(self, query: str) -> NDArray[np.float64]:
        scores = np.zeros(self._size)
        for term in dict.fromkeys(_terms(query)):
            if (number := self._ids.get(term)) is not None:
                span = slice(self._starts[number], self._starts[number + 1])
                scores[self._tools[span]] += self._weights[span]
        return scores
