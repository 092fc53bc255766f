"""When refreshes must start so that none arrives late, and how many may run at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from keepwarm.cost.forecast import REFRESH_LEAD_SECONDS

MOST_AT_ONCE = 100
EARLIEST_SECONDS = 200  # before expiry. Any earlier, and a refresh would be due again almost at once.
_SAFETY_SECONDS = 3
_SAMPLES = 16
_USUAL_LATENCY_SECONDS = 2
_SLACK = 1.3  # An upstream slows down under a crowd.
_LONGEST_MARGIN_SECONDS = 100
_SLOWEST_LOOKS_SECONDS = 90


@dataclass(slots=True)
class Pace:
    """What the upstream and the host have lately shown of their speed."""

    latencies: tuple[float, ...] = ()  # of the last refreshes, oldest first
    ends: tuple[float, ...] = ()  # when the last ones since the host looked were answered
    looked_at: float | None = None
    between_looks: tuple[float, float] = (0, 0)  # the last two waits

    def note_refresh(self, began: float, ended: float) -> None:
        self.latencies, self.ends = (*self.latencies, ended - began)[-_SAMPLES:], (*self.ends, ended)[-_SAMPLES:]

    @property
    def latency(self) -> float | None:
        """The slowest of late. Once there are enough, one straggler is not held against the rest."""
        slowest = sorted(self.latencies)
        return slowest[-2 if len(slowest) == _SAMPLES else -1] if slowest else None

    def has_room(self, running: int, seconds_left: float) -> bool:
        """Whether one more would be in time even if it queued behind those, at the rate that they are answered."""
        ends = self.ends
        each = (ends[-1] - ends[0]) / (len(ends) - 1) if len(ends) > 1 else 0
        return not running or _SLACK * each * (running + 1) + _SAFETY_SECONDS < seconds_left

    def note_look(self, now: float) -> None:
        if self.looked_at is not None and now > self.looked_at:
            self.between_looks = self.between_looks[1], now - self.looked_at
        self.looked_at, self.ends = now, ()

    @property
    def margin(self) -> float:
        """With less time left than this, a refresh might arrive after the expiry, and pay for a write."""
        return min(_SAFETY_SECONDS + 2 * (self.latency or 0), _LONGEST_MARGIN_SECONDS)

    @property
    def lead(self) -> float:
        """With this much time left, a refresh is due. It is more if the upstream is slow, or the host seldom looks."""
        wait = min(self.between_looks)
        until_next_look = wait if wait <= _SLOWEST_LOOKS_SECONDS else 0
        return min(
            max(REFRESH_LEAD_SECONDS, self.margin + max(until_next_look, REFRESH_LEAD_SECONDS / 2)), EARLIEST_SECONDS
        )

    def backlog(self, seconds_left: Sequence[float]) -> int:
        """How many of these, soonest first, must start now for the rest to be done in time."""
        latency = self.latency
        each = _SLACK * (_USUAL_LATENCY_SECONDS if latency is None else latency) / MOST_AT_ONCE
        if not each:
            return 0
        spare = self.lead - REFRESH_LEAD_SECONDS / 4
        behind = (count - max(left - spare, 0) / each for count, left in enumerate(seconds_left, 1 - MOST_AT_ONCE))
        return max(0, ceil(max(behind, default=0)))
