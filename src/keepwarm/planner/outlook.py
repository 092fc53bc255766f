"""What an application's past requests say of the next: whether it will come, and how many more will follow."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from math import inf

from msgspec import Struct, structs

from keepwarm.planner import visits as seen
from keepwarm.planner.pauses import SHORT, UNKNOWN, Pauses, pauses_of
from keepwarm.planner.visits import Visit

_ENOUGH = 8  # conversations that have plainly ended or gone on, before their evidence overrules a client
_MOST_OF_IT = 0.5  # of a head, whose size is only estimated
_FEWEST_TO_COME, _MOST_TO_COME = 1, 30


class Tally(Struct, frozen=True):
    """Of the requests at one depth. Those that are too recent to have ended are `pending`."""

    continued: int = 0  # while an entry would have been warm
    ended: int = 0
    pending: int = 0

    @property
    def cautious_chance(self) -> float:
        """Of a continuation, with every pending request taken to have ended."""
        return self.continued / (self.continued + self.ended + self.pending + 1)

    @property
    def hopeful_chance(self) -> float:
        """The same with the pending requests left out. It is 1 until there is enough to go by."""
        settled = self.continued + self.ended
        return (self.continued + 1) / (settled + 1) if settled >= _ENOUGH else 1


class Waits(Struct, frozen=True):
    """Of the requests at one depth, in seconds and sorted. A wait counts as 0 while the request's own entry lives."""

    gaps: list[float]  # until each that was continued was
    ages: list[float]  # of the others

    def tally(self, seconds: float) -> Tally:
        continued, pending = bisect_left(self.gaps, seconds), bisect_left(self.ages, seconds)
        return Tally(continued, len(self.gaps) + len(self.ages) - continued - pending, pending)


class Outlook(Struct, frozen=True):
    first: Tally = Tally()
    second: Tally = Tally()
    later: Tally = Tally()
    heads: Tally = Tally()  # of distinct heads; one is continued if a second request had it too
    waits: tuple[Waits, ...] = ()  # behind those three
    known_since: float = inf  # the start of the oldest request that was read

    pauses: Pauses = UNKNOWN
    first_pauses: Pauses = UNKNOWN  # after a conversation's first request
    later_pauses: Pauses = UNKNOWN
    head_pauses: Pauses = UNKNOWN  # between any two requests with the same head
    kept: float = 0.9  # the share of an idle prompt that its return could read
    shared_tokens: int = 0  # that a new conversation finds warm
    leeway_usd: float = 0  # what keepwarm may put at stake
    shared_heads: frozenset[int] = frozenset()
    short_only: frozenset[str] = frozenset()  # models on which the upstream does not honour an hour

    def within(self, seconds: float) -> "Outlook":
        """With the tallies for entries that stay warm so long."""
        if not self.waits:
            return self
        first, second, later = (waits.tally(seconds) for waits in self.waits)
        return structs.replace(self, first=first, second=second, later=later)

    def pauses_at(self, depth: int) -> Pauses:
        return self.first_pauses if depth <= 1 else self.later_pauses

    def at(self, depth: int) -> Tally:
        return self.first if depth <= 1 else self.second if depth == 2 else self.later

    def requests_to_come(self, depth: int) -> float:
        """Without evidence, a conversation is taken to be halfway through."""
        now, later = self.at(depth), self.later
        settled = later.continued + later.ended
        run = (later.continued + 1) / (later.ended + 1) if settled >= _ENOUGH and later.ended else depth
        return min(max(now.hopeful_chance * (1 + run), _FEWEST_TO_COME), _MOST_TO_COME)


def outlook_of(visits: Sequence[Visit], now: float) -> Outlook:
    """Who comes back. `visits` are newest first."""
    by_depth: list[tuple[list[float], list[float]]] = [([], []) for _ in range(3)]
    for visit in visits:
        gaps, ages = by_depth[min(visit.depth, 3) - 1]
        if visit.continued_at is not None:
            gaps.append(0 if visit.continued_at < visit.warm_until else visit.continued_at - visit.started)
        else:
            ages.append(0 if now < visit.warm_until else now - visit.started)
    waits = tuple(Waits(sorted(gaps), sorted(ages)) for gaps, ages in by_depth)
    since = visits[-1].started if visits else inf
    return Outlook(heads=_heads_tally(visits, now), waits=waits, known_since=since).within(SHORT)


def _heads_tally(visits: Sequence[Visit], now: float) -> Tally:
    uses = Counter(visit.head for visit in visits)
    # A busy application's sample leaves most requests out, so a read is a sign of another use too.
    once = [now - v.started for v in visits if uses[v.head] == 1 and v.read < _MOST_OF_IT * v.head_tokens]
    pending = sum(age < SHORT for age in once)
    return Tally(len(uses) - len(once), len(once) - pending, pending)


def with_pauses(outlook: Outlook, visits: Sequence[Visit], unbroken: int, now: float, like: Outlook | None) -> Outlook:
    """Adds how long they stay away. No request is missing among the first `unbroken` visits.

    Where the visits say little, the application is taken to be `like` another.
    """
    shared = seen.shared_tokens(visits)
    pauses = pauses_of(seen.spells(visits, now, shared), like.pauses if like else None)
    like_first, like_later = (like.first_pauses, like.later_pauses) if like else (pauses, pauses)
    return structs.replace(
        outlook,
        pauses=pauses,
        first_pauses=pauses_of(seen.spells([visit for visit in visits if visit.depth == 1], now, shared), like_first),
        later_pauses=pauses_of(seen.spells(visits, now, shared, from_depth=2), like_later),
        head_pauses=pauses_of(seen.head_spells(visits[:unbroken], now)),
        kept=seen.kept_share(visits, shared),
        shared_tokens=shared,
        leeway_usd=seen.leeway_usd(visits),
        shared_heads=seen.shared_heads(visits),
        short_only=seen.short_only(visits, now) | (like.short_only if like else frozenset()),
    )
