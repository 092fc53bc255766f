"""A memory cache with a bound in bytes."""

from collections.abc import Hashable
from typing import Generic, TypeVar

_V = TypeVar("_V")


class Memo(Generic[_V]):
    """Two generations: when the young one is full, whatever was not used since the last swap goes.

    A hit in `young` is a plain dict lookup, and races between threads only cost a recomputation.
    """

    def __init__(self, max_bytes: int) -> None:
        self.young: dict[Hashable, _V] = {}
        self._old: dict[Hashable, _V] = {}
        self._weights: dict[Hashable, int] = {}
        self._old_weights: dict[Hashable, int] = {}
        self._room = self._generation = max_bytes // 2

    def get(self, key: Hashable) -> _V | None:
        value = self.young.get(key)
        if value is None and (value := self._old.get(key)) is not None:
            self.put(key, value, self._old_weights.get(key, 0))
        return value

    def put(self, key: Hashable, value: _V, size: int) -> _V:
        if size > self._generation:
            return value
        self._room += self._weights.pop(key, 0)
        if size > self._room:
            self._old, self._old_weights, self.young, self._weights = self.young, self._weights, {}, {}
            self._room = self._generation
        self.young[key], self._weights[key] = value, size
        self._room -= size
        return value
