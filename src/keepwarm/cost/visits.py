"""Past requests, and the idle spells that they show: of each conversation, and of each head."""

from collections.abc import Sequence
from typing import NamedTuple

from keepwarm.api.limits import DAY_SECONDS, LONG, SHORT
from keepwarm.cost.pauses import Spell

UNMARKED_TOKENS = 256  # With more uncached than this, the end of the prompt had no marker.
LEAST_STAKE_TOKENS = 500  # Sizes are estimates, so all smaller requests weigh alike.
_NEWEST_FIRSTS = 31
_NEWEST_RETURNS = 60
_NEWEST_BETS, _FORGIVEN_BETS = 200, 2
_USUALLY_KEPT, _USUAL_WEIGHT = 0.9, 2
_DISTRUST_SECONDS = DAY_SECONDS
_HARDLY_SHORTER = 0.95  # as a prompt may be once what was carried has gone
_TOLERATED = 0.02  # of the bill


class Visit(NamedTuple):
    """One past request."""

    started: float
    continued_at: float | None  # when the first request that went on from it began
    depth: int  # 1 for a conversation's first request
    tokens: int  # of its prompt
    read: int = 0
    warm_until: float = 0  # with its refreshes
    conversation: str = ""
    model: str = ""
    head: int = 0
    head_tokens: int = 0
    honoured: int | None = None  # whether it got the hour that it asked for, if that shows
    parent_started: float | None = None
    parent_tokens: int | None = None
    parent_warm_until: float | None = None
    is_intact: int = 0  # nothing changed that would have lost the parent's entry
    cost_usd: float | None = None  # as it would have been, if it was only observed
    saved_usd: float | None = None
    reread: int | None = None  # see `Row.reread_tokens`
    app: int = 0

    @property
    def stake(self) -> int:
        """The tokens that a marker at its end puts at stake."""
        return max(self.tokens - self.read, LEAST_STAKE_TOKENS)


def as_returned_to(visits: Sequence[Visit], returning: str | None, now: float) -> list[Visit]:
    """`visits` are newest first. One that was tried again or undone is idle only until its conversation goes on."""
    following = {returning: now}
    result = []
    for visit in visits:
        is_replaced = visit.continued_at is None and visit.conversation in following
        result.append(visit._replace(continued_at=following[visit.conversation]) if is_replaced else visit)
        following[visit.conversation] = visit.started
    return result


def shared_tokens(visits: Sequence[Visit]) -> int:
    """What a new conversation, or one whose own entry has expired, usually finds warm. A pause does not lose that."""
    firsts = [visit.read for visit in visits if visit.depth == 1]
    too_late = [visit.read for visit in visits if _came_after_expiry(visit)]
    samples = (sorted(reads[:_NEWEST_FIRSTS]) for reads in (firsts, too_late) if reads)
    return max((reads[(len(reads) - 1) // 2] for reads in samples), default=0)


def leeway_usd(visits: Sequence[Visit]) -> float:
    """What keepwarm could still lose on these requests, and keep its promise not to cost more than going direct."""
    return sum([(visit.saved_usd or 0) + _TOLERATED * (visit.cost_usd or 0) for visit in visits])


def has_lost_its_bets(visits: Sequence[Visit], now: float) -> bool:
    """Whether keepwarm has lately been dearer than it may be, even if every write that is still warm pays for itself.

    The largest few losses are the price of learning, so that no single one stops the writes that would pay.
    """
    recent = [v for index, v in enumerate(visits) if index < _NEWEST_BETS or now - v.started < LONG]
    settled = [v for v in recent if now >= max(v.started + SHORT, v.warm_until) or (v.saved_usd or 0) >= 0]
    return leeway_usd(sorted(settled, key=lambda visit: visit.saved_usd or 0)[_FORGIVEN_BETS:]) < 0


def kept_share(visits: Sequence[Visit], shared: int) -> float:
    """Of an idle prompt, how much a return can read. Edits lower it, and so does an upstream that evicts early."""
    returns = [v for v in visits if v.parent_tokens and v.started - (v.parent_started or 0) >= SHORT][:_NEWEST_RETURNS]
    idle = sum(max((visit.parent_tokens or 0) - shared, 0) for visit in returns)
    kept = sum(max(min(_readable(visit), visit.parent_tokens or 0) - shared, 0) for visit in returns)
    seen = len(returns) if idle else 0
    return (seen * kept / (idle or 1) + _USUAL_WEIGHT * _USUALLY_KEPT) / (seen + _USUAL_WEIGHT)


def short_only(visits: Sequence[Visit], now: float) -> frozenset[str]:
    """The models that were last seen to write a five-minute entry when asked for an hour."""
    last = {visit.model: visit for visit in reversed(visits) if visit.honoured is not None}
    return frozenset(m for m, visit in last.items() if not visit.honoured and now - visit.started < _DISTRUST_SECONDS)


def spells(visits: Sequence[Visit], now: float, shared: int, from_depth: int = 1) -> list[Spell]:
    """Newest first, as if each conversation had begun at that depth."""
    found, fresh = [], 0
    for visit in reversed(visits):
        if visit.depth < from_depth:
            continue
        own = max(visit.tokens - shared, 1)
        fresh += own if visit.depth == from_depth else max(min(visit.tokens - _readable(visit), own), 0)
        seconds = (now if visit.continued_at is None else visit.continued_at) - visit.started
        if seconds >= SHORT:
            found.append(Spell(seconds, visit.continued_at is not None, own, fresh))
            fresh = 0
    return found[::-1]


def head_spells(visits: Sequence[Visit], now: float) -> list[Spell]:
    """Newest first. `visits` must leave no request out, or a gap between them would pass for a pause."""
    found: list[Spell] = []
    following: dict[int, float] = {}
    oldest: dict[int, int] = {}  # where in `found` each head's first spell is
    for visit in visits:
        seconds = following.get(visit.head, now) - visit.started
        if visit.head_tokens and seconds >= SHORT:
            oldest[visit.head] = len(found)
            found.append(Spell(seconds, visit.head in following, visit.head_tokens))
        following[visit.head] = visit.started
    for index in oldest.values():
        found[index] = found[index]._replace(fresh=found[index].tokens)
    return found


def shared_heads(visits: Sequence[Visit]) -> frozenset[int]:
    users: dict[int, str] = {}
    return frozenset(v.head for v in visits if v.head and users.setdefault(v.head, v.conversation) != v.conversation)


def _came_after_expiry(visit: Visit) -> bool:
    has_paused = visit.parent_started is not None and visit.started - visit.parent_started >= SHORT
    return has_paused and visit.started >= (visit.parent_warm_until or 0)


def _readable(visit: Visit) -> int:
    """What it read, or would have read had its parent's entry been warm."""
    if visit.parent_tokens is None or not visit.is_intact or visit.started < (visit.parent_warm_until or 0):
        return visit.read
    was_trimmed = visit.tokens < _HARDLY_SHORTER * visit.parent_tokens
    return visit.read if was_trimmed else max(visit.read, min(visit.parent_tokens, visit.tokens))
