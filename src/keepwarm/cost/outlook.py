"""What an application's past requests say of the next: whether it will come, and how many more will follow."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from math import inf
from typing import NamedTuple

from msgspec import Struct, structs

from keepwarm.api.limits import SHORT
from keepwarm.cost import visits as seen
from keepwarm.cost.pauses import UNKNOWN, Pauses, pauses_of
from keepwarm.cost.visits import LEAST_STAKE_TOKENS, Visit

_ENOUGH = 8  # conversations that have plainly ended or gone on, before their evidence overrules a client
_MOST_OF_IT = 0.5  # of a head, whose size is only estimated
_FEWEST_TO_COME, _MOST_TO_COME = 1, 30


class Fates(NamedTuple):
    """Of some requests. Those that are too recent to have ended are `pending`."""

    continued: float = 0  # while an entry would have been warm
    ended: float = 0
    pending: float = 0


class Tally(Struct, frozen=True):
    """The requests at one depth, counted, and weighed by their tokens, since a write is paid for by the token."""

    count: Fates = Fates()
    tokens: Fates = Fates()
    reread: int = 0  # of those tokens, how many a request read that did not go on from their writer

    @property
    def cautious_chance(self) -> float:
        """Of a continuation, with every pending request taken to have ended."""
        return self.count.continued / (sum(self.count) + 1)

    @property
    def hopeful_chance(self) -> float:
        """The same with the pending requests left out. It is 1 until there is enough to go by."""
        continued, ended, _ = self.count
        return (continued + 1) / (continued + ended + 1) if continued + ended >= _ENOUGH else 1

    def cautious_share(self, stake: float) -> float:
        """Of a write of so many tokens, how much will be read. Small requests say little of a large one."""
        return self.tokens.continued / (sum(self.tokens) + max(stake, LEAST_STAKE_TOKENS))

    def hopeful_share(self, stake: float) -> float:
        if self.count.continued + self.count.ended < _ENOUGH:
            return 1
        (continued, ended, _), stake = self.tokens, max(stake, LEAST_STAKE_TOKENS)
        return (continued + self.reread + stake) / (continued + ended + stake)


class Waits(Struct, frozen=True):
    """Some requests, sorted by how long each has waited. A wait counts as 0 while the request's own entry lives."""

    seconds: list[float]
    tokens_before: list[int]

    @classmethod
    def of(cls, waits: list[tuple[float, int]]) -> "Waits":
        """Each is a time and a number of tokens."""
        waits = sorted(waits)
        return cls([seconds for seconds, _ in waits], [*accumulate([tokens for _, tokens in waits], initial=0)])

    def under(self, seconds: float) -> tuple[int, int]:
        """How many are shorter, and their tokens."""
        count = bisect_left(self.seconds, seconds)
        return count, self.tokens_before[count]


class Depth(Struct, frozen=True):
    """The requests at one depth."""

    gaps: Waits  # until each that was continued was
    ages: Waits  # of the others
    reread: int

    def tally(self, seconds: float) -> Tally:
        sums = self.gaps.under(seconds), self.ages.under(seconds), self.gaps.under(inf), self.ages.under(inf)
        count, tokens = (
            Fates(continued, gaps + ages - continued - pending, pending)
            for continued, pending, gaps, ages in zip(*sums, strict=True)
        )
        return Tally(count, tokens, self.reread)


class Outlook(Struct, frozen=True):
    first: Tally = Tally()
    second: Tally = Tally()
    later: Tally = Tally()
    heads: Tally = Tally()  # of distinct heads; one is continued if a second request had it too
    marked: tuple[Tally, ...] = (Tally(),) * 3  # the first three again, of requests whose client marked a message
    depths: tuple[Depth, ...] = ()  # behind those six
    has_lost_its_bets: bool = False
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
        if not self.depths:
            return self
        first, second, later, *marked = (depth.tally(seconds) for depth in self.depths)
        return structs.replace(self, first=first, second=second, later=later, marked=tuple(marked))

    def pauses_at(self, depth: int) -> Pauses:
        return self.first_pauses if depth <= 1 else self.later_pauses

    def at(self, depth: int) -> Tally:
        return self.first if depth <= 1 else self.second if depth == 2 else self.later

    def marked_at(self, depth: int) -> Tally:
        return self.marked[min(depth, 3) - 1]

    def requests_to_come(self, depth: int) -> float:
        """Without evidence, a conversation is taken to be halfway through."""
        now, later = self.at(depth), self.later.count
        settled = later.continued + later.ended
        run = (later.continued + 1) / (later.ended + 1) if settled >= _ENOUGH and later.ended else depth
        return min(max(now.hopeful_chance * (1 + run), _FEWEST_TO_COME), _MOST_TO_COME)


def outlook_of(visits: Sequence[Visit], now: float) -> Outlook:
    """Who comes back. `visits` are newest first."""
    by_depth = [[each for each in visits if min(each.depth, 3) == depth] for depth in (1, 2, 3)]
    marked = [[each for each in some if each.reread is not None] for some in by_depth]
    depths = tuple(_depth(some, now) for some in by_depth + marked)
    return Outlook(
        heads=_heads_tally(visits, now),
        depths=depths,
        has_lost_its_bets=seen.has_lost_its_bets(visits, now),
        known_since=visits[-1].started if visits else inf,
    ).within(SHORT)


def _depth(visits: Sequence[Visit], now: float) -> Depth:
    gaps, ages = list[tuple[float, int]](), list[tuple[float, int]]()
    for visit in visits:
        waits, until = (ages, now) if visit.continued_at is None else (gaps, visit.continued_at)
        waits.append((0 if until < visit.warm_until else until - visit.started, visit.stake))
    return Depth(Waits.of(gaps), Waits.of(ages), sum([visit.reread or 0 for visit in visits]))


def _heads_tally(visits: Sequence[Visit], now: float) -> Tally:
    uses = Counter(visit.head for visit in visits)
    gaps, ages = list[tuple[float, int]](), list[tuple[float, int]]()
    for visit in {visit.head: visit for visit in visits}.values():
        # A busy application's sample leaves most requests out, so a read is a sign of another use too.
        if uses[visit.head] > 1 or visit.read >= _MOST_OF_IT * visit.head_tokens:
            gaps.append((0, visit.head_tokens))
        else:
            ages.append((now - visit.started, visit.head_tokens))
    return Depth(Waits.of(gaps), Waits.of(ages), 0).tally(SHORT)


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
