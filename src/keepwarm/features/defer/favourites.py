"""Which of an application's tools stay loaded under `defer = "auto"`."""

from collections import Counter
from collections.abc import Iterable

_OFTEN = 0.1  # of its conversations
_AT_LEAST = 2  # conversations
_AT_MOST = 40  # tools


def favourites(calls: Iterable[tuple[str, Iterable[str]]]) -> frozenset[str]:
    """`calls` has, for each request of a sample, its conversation and the tools whose results it brought."""
    called: dict[str, set[str]] = {}
    for conversation, names in calls:
        called.setdefault(conversation, set()).update(names)
    counts = Counter(name for names in called.values() for name in names)
    often = [name for name, count in counts.items() if count >= max(_AT_LEAST, _OFTEN * len(called))]
    return frozenset(sorted(often, key=lambda name: (-counts[name], name))[:_AT_MOST])
