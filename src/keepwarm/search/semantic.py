"""Scores by meaning, blended with keyword scores."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from keepwarm.search.english import STOP_WORDS
from keepwarm.search.entries import SearchEntry
from keepwarm.search.model import EmbeddingModel, unit
from keepwarm.search.vectors import cached_vectors
from keepwarm.search.words import words

NAME_WEIGHT = 0.5  # of the name's own vector, added to that of name and description
KEYWORD_WEIGHT = 0.6  # of the best keyword score, against the best similarity

# The similarity that counts as a match without a keyword. Gibberish lands close to tools with odd names,
# so the floor rises with the share of the query's words that the model does not know.
FLOOR, UNKNOWN_RISE = 0.3, 0.3


class SemanticIndex:
    def __init__(self, entries: Sequence[SearchEntry], model: EmbeddingModel) -> None:
        self._model = model
        texts = [(" ".join(words(f"{entry.server} {entry.short_name}")), entry.description) for entry in entries]
        keys = [hashlib.sha256(model.digest + ascii((NAME_WEIGHT, text)).encode()).digest() for text in texts]
        self._vectors = cached_vectors(keys, model.dimensions, lambda position: self._embed(*texts[position]))

    def _embed(self, name: str, description: str) -> NDArray[np.float32]:
        return unit(self._model.embed(f"{name}: {description}") + np.float32(NAME_WEIGHT) * self._model.embed(name))

    def blend(self, query: str, keyword_scores: NDArray[np.float64]) -> NDArray[np.float64]:
        """One score for each tool: zero where neither its words nor its meaning match."""
        known = [self._model.knows(word) for word in words(query) if word not in STOP_WORDS]
        if not (any(known) and len(keyword_scores)):
            return keyword_scores
        similarity = self._vectors @ self._model.embed(query)
        floor = FLOOR + UNKNOWN_RISE * known.count(False) / len(known)
        scale = KEYWORD_WEIGHT * max(similarity.max(), FLOOR) / (keyword_scores.max() or 1)
        return np.where((keyword_scores > 0) | (similarity >= floor), 1 + similarity + scale * keyword_scores, 0)
