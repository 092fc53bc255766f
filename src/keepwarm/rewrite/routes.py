"""Which ways of carrying a change an upstream has refused lately, and which keep missing the cache."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from keepwarm.api.memo import Memo
from keepwarm.rewrite.state import Route

PAUSE_SECONDS = 3600
MISSES_IN_A_ROW = 3
SUSPECTED_IN_A_ROW = 3  # conversations
_MAX_TARGETS = 20_000


@dataclass(slots=True)
class _Record:
    rejected_until: dict[Route, float] = field(default_factory=dict)
    missing_until: dict[Route, float] = field(default_factory=dict)
    misses: dict[Route, int] = field(default_factory=dict)
    suspected_by: dict[Route, set[Hashable]] = field(default_factory=dict)


class RouteHealth:
    """A target is one account's use of one model on one upstream, so that no account can spoil a route for another."""

    def __init__(self) -> None:
        self._records: Memo[_Record] = Memo(_MAX_TARGETS)

    def _record(self, target: Hashable) -> _Record:
        return self._records.get(target) or self._records.put(target, _Record(), 1)

    def rejected(self, target: Hashable, now: float) -> frozenset[Route]:
        return _paused(self._record(target).rejected_until, now)

    def missing(self, target: Hashable, now: float) -> frozenset[Route]:
        return _paused(self._record(target).missing_until, now)

    def reject(self, target: Hashable, routes: Iterable[Route], now: float) -> None:
        self._record(target).rejected_until.update(dict.fromkeys(routes, now + PAUSE_SECONDS))

    def suspect(self, target: Hashable, routes: Iterable[Route], witness: Hashable) -> list[Route]:
        """Count an error that named no route. Returns the routes on which enough witnesses in a row have had one."""
        suspected_by = self._record(target).suspected_by
        for route in routes:
            suspected_by.setdefault(route, set()).add(witness)
        recurring = [route for route, witnesses in suspected_by.items() if len(witnesses) >= SUSPECTED_IN_A_ROW]
        self.accept(target, recurring)
        return recurring

    def accept(self, target: Hashable, routes: Iterable[Route]) -> None:
        """The upstream took these routes, so earlier errors were not theirs."""
        for route in routes:
            self._record(target).suspected_by.pop(route, None)

    def check(self, target: Hashable, routes: Iterable[Route], hit: bool, now: float) -> list[Route]:
        """Count one carried change. Returns the routes that this miss has just put on pause."""
        record, failing = self._record(target), []
        for route in routes:
            record.misses[route] = 0 if hit else record.misses.get(route, 0) + 1
            if record.misses[route] >= MISSES_IN_A_ROW and route not in _paused(record.missing_until, now):
                record.missing_until[route] = now + PAUSE_SECONDS
                failing.append(route)
        return failing


def _paused(until: dict[Route, float], now: float) -> frozenset[Route]:
    return frozenset(route for route, end in until.items() if now < end)
