"""What an application's past requests say of the next: whether it will come, and how many more will follow."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from keepwarm.api.limits import LIFETIME_SECONDS

_SHORT = LIFETIME_SECONDS["5m"]
_ENOUGH = 8  # conversations that have plainly ended or gone on, before their evidence overrules a client
_FEWEST_TO_COME, _MOST_TO_COME = 1, 30


class Visit(NamedTuple):
    """One past request."""

    started: float
    continued_at: float | None  # when the first request that went on from it began
    depth: int  # 1 for a conversation's first request
    tokens: int  # of its prompt


class Tally(Struct, frozen=True):
    """Of the requests at one depth. Those that are too recent to have ended are `pending`."""

    continued: int = 0  # within five minutes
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


class Outlook(Struct, frozen=True):
    first: Tally = Tally()
    second: Tally = Tally()
    later: Tally = Tally()

    def at(self, depth: int) -> Tally:
        return self.first if depth <= 1 else self.second if depth == 2 else self.later

    def requests_to_come(self, depth: int) -> float:
        """Without evidence, a conversation is taken to be halfway through."""
        now, later = self.at(depth), self.later
        settled = later.continued + later.ended
        run = (later.continued + 1) / (later.ended + 1) if settled >= _ENOUGH and later.ended else depth
        return min(max(now.hopeful_chance * (1 + run), _FEWEST_TO_COME), _MOST_TO_COME)


def outlook_of(visits: Sequence[Visit], now: float) -> Outlook:
    counts = [[0, 0, 0] for _ in range(3)]
    for started, continued_at, depth, _ in visits:
        came_back = continued_at is not None and continued_at - started < _SHORT
        counts[min(depth, 3) - 1][0 if came_back else 1 if now - started >= _SHORT else 2] += 1
    return Outlook(*(Tally(*tally) for tally in counts))
