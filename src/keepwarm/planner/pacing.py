"""When refreshes must start so that none arrives late, and how many may run at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from keepwarm.planner.pauses import LEAD_SECONDS

MOST_AT_ONCE = 100
EARLIEST_SECONDS = 200  # before expiry. Any earlier, and a refresh would be due again almost at once.
_SAFETY_SECONDS = 3
_USUAL_LATENCY_SECONDS = 2
_SLACK = 1.3  # An upstream slows down under a crowd.
_LONGEST_MARGIN_SECONDS = 100
_SLOWEST_LOOKS_SECONDS = 90


@dataclass(slots=True)
class Pace:
    """What the upstream and the host have lately shown of their speed."""

    latency: float | None = None  # of a refresh. It rises at once, and falls slowly.
    looked_at: float | None = None
    between_looks: tuple[float, float] = (0, 0)  # the last two waits

    def note_refresh(self, seconds: float) -> None:
        self.latency = max(seconds, 0.9 * (self.latency or 0) + 0.1 * seconds)

    def note_look(self, now: float) -> None:
        if self.looked_at is not None and now > self.looked_at:
            self.between_looks = self.between_looks[1], now - self.looked_at
        self.looked_at = now

    @property
    def margin(self) -> float:
        """With less time left than this, a refresh might arrive after the expiry, and pay for a write."""
        return min(_SAFETY_SECONDS + 2 * (self.latency or 0), _LONGEST_MARGIN_SECONDS)

    @property
    def lead(self) -> float:
        """With this much time left, a refresh is due. It is more if the upstream is slow, or the host seldom looks."""
        wait = min(self.between_looks)
        until_next_look = wait if wait <= _SLOWEST_LOOKS_SECONDS else 0
        return min(max(LEAD_SECONDS, self.margin + max(until_next_look, LEAD_SECONDS / 2)), EARLIEST_SECONDS)

    def backlog(self, seconds_left: Sequence[float]) -> int:
        """How many of these, soonest first, must start now for the rest to be done in time."""
        each = _SLACK * (_USUAL_LATENCY_SECONDS if self.latency is None else self.latency) / MOST_AT_ONCE
        if not each:
            return 0
        spare = self.lead - LEAD_SECONDS / 4
        behind = (count - max(left - spare, 0) / each for count, left in enumerate(seconds_left, 1 - MOST_AT_ONCE))
        return max(0, ceil(max(behind, default=0)))
