"""The cache that the requests of one log share: what it would have billed them, and what each could have read."""

from collections import defaultdict, deque
from itertools import takewhile
from typing import NamedTuple

from keepwarm.analysis.explain import sharing
from keepwarm.analysis.explain.prompts import View
from keepwarm.analysis.explain.report import Miss
from keepwarm.api.bill import Bill
from keepwarm.api.cache import Found, PromptCache
from keepwarm.api.limits import LIFETIME_SECONDS
from keepwarm.api.prompt import Position, Prompt
from keepwarm.api.request import Request
from keepwarm.api.usage import Usage

# A log does not say when a response began. None begins sooner than the first of these, and few later than the second.
_SOONEST_SECONDS, _LATEST_SECONDS = 0.5, 30


class _Seen(NamedTuple):
    request: Request
    positions: list[Position]
    started: float | None
    lifetime: int
    wrote: bool
    sketch: bytes


class Workspace:
    def __init__(self) -> None:
        self._cache = PromptCache()
        self._unwritten: list[tuple[Prompt, Found, float]] = []
        self._recent: defaultdict[object, deque[_Seen]] = defaultdict(lambda: deque(maxlen=sharing.NEIGHBOURS))

    def bill(self, prompt: Prompt, now: float, *, may_overlap: bool) -> Usage:
        """A request that `may_overlap` others cannot read what those that started with it write."""
        while self._unwritten and not (may_overlap and now - self._unwritten[0][2] < _SOONEST_SECONDS):
            self._cache.write(*self._unwritten.pop(0))
        found = self._cache.read(prompt, now)
        self._unwritten.append((prompt, found, now))
        return PromptCache().write(prompt, found, now)

    def note(self, account: str, view: View, started: float | None, paid: Bill, sketch: bytes) -> None:
        lifetime = LIFETIME_SECONDS.get(view.ttl or "", 0)
        seen = _Seen(view.request, view.prompt.positions, started, lifetime, bool(paid.first.written), sketch)
        self._recent[account, view.profile.model_id].appendleft(seen)

    def unshared(self, account: str, view: View, started: float | None, paid: Bill, sketch: bytes) -> Miss | None:
        if not sharing.may_have_shared(paid, view.profile):
            return None
        others = [_opening(seen, view, started, paid) for seen in self._recent[account, view.profile.model_id]]
        own = sharing.Opening(view.request.tools.loaded, view.request.system.text, sketch=sketch)
        return sharing.unshared(own, others, paid, view.profile)


def _opening(seen: _Seen, view: View, now: float | None, paid: Bill) -> sharing.Opening:
    pairs = zip(view.prompt.positions, seen.positions, strict=False)
    common = [*takewhile(lambda pair: pair[0].key == pair[1].key, pairs)]
    head = max((own.tokens for own, _ in common if own.segment != "messages"), default=0)
    whole = common[-1][0].tokens if common else 0
    marked = max((own.tokens for own, theirs in common if own.ttl and theirs.ttl), default=0)
    age = None if now is None or seen.started is None else now - seen.started
    both_wrote_it = seen.wrote and 2 * (marked - paid.first.read) > whole - paid.first.read > 0
    was_being_written = both_wrote_it and (age or 0) < _LATEST_SECONDS
    request = seen.request
    return sharing.Opening(
        request.tools.loaded, request.system.text, age, seen.lifetime, was_being_written, whole - head, seen.sketch
    )
