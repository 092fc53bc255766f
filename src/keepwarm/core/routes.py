"""Which ways of carrying a change an upstream has refused lately, and which keep missing the cache."""

from collections.abc import Hashable, Iterable

from keepwarm.core.state import Route

PAUSE_SECONDS = 3600
MISSES_IN_A_ROW = 3
_MAX_TARGETS = 1000


class RouteHealth:
    """A target is one model on one upstream."""

    def __init__(self) -> None:
        self._rejected: dict[Hashable, dict[Route, float]] = {}
        self._missing: dict[Hashable, dict[Route, float]] = {}
        self._misses: dict[tuple[Hashable, Route], int] = {}

    def rejected(self, target: Hashable, now: float) -> frozenset[Route]:
        return _paused(self._rejected, target, now)

    def missing(self, target: Hashable, now: float) -> frozenset[Route]:
        return _paused(self._missing, target, now)

    def reject(self, target: Hashable, routes: Iterable[Route], now: float) -> None:
        _pause(self._rejected, target, routes, now)

    def check(self, target: Hashable, routes: Iterable[Route], hit: bool, now: float) -> list[Route]:
        """Count one carried change. Returns the routes that this miss has just put on pause."""
        if len(self._misses) > _MAX_TARGETS:
            self._misses.clear()
        failing = []
        for route in routes:
            misses = self._misses[target, route] = 0 if hit else self._misses.get((target, route), 0) + 1
            if misses >= MISSES_IN_A_ROW and route not in self.missing(target, now):
                failing.append(route)
        if failing:
            _pause(self._missing, target, failing, now)
        return failing


def _paused(table: dict[Hashable, dict[Route, float]], target: Hashable, now: float) -> frozenset[Route]:
    pauses = table.get(target)
    return frozenset(route for route, until in pauses.items() if now < until) if pauses else frozenset()


def _pause(table: dict[Hashable, dict[Route, float]], target: Hashable, routes: Iterable[Route], now: float) -> None:
    if len(table) > _MAX_TARGETS:
        table.clear()
    table[target] = table.get(target, {}) | dict.fromkeys(routes, now + PAUSE_SECONDS)
