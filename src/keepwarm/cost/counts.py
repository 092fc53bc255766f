"""What an application, or a whole account, has sent, and how soon each class of it came again."""

from bisect import bisect_right
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct, field

from keepwarm.api.limits import SHORT
from keepwarm.cost.classes import PrefixClass
from keepwarm.cost.tuning import INTERVAL_ENDS

KEPT_SECONDS = 14 * 86400

# An application is taken not to send thinking back after so many replies that had none, or else once so many that
# had some have gone unanswered for five minutes.
_PLAIN_REPLIES, _THOUGHTFUL_REPLIES = 8, 30
_first_of = attrgetter("first")


class Cohort(Struct, array_like=True, gc=False):
    """The tokens of one class that were sent at about one time."""

    first: float
    last: float
    sendings: int = 0
    sent: int = 0
    dropped: int = 0  # Their conversation went on without them, so there is no need to wait and see.
    returned: list[int] = field(default_factory=lambda: [0] * len(INTERVAL_ENDS))

    def absorb(self, newer: "Cohort") -> None:
        self.last = newer.last
        self.sendings += newer.sendings
        self.sent += newer.sent
        self.dropped += newer.dropped
        self.returned = [ours + theirs for ours, theirs in zip(self.returned, newer.returned, strict=True)]


class Sent(NamedTuple):
    kind: PrefixClass
    at: float
    tokens: int


class Returned(NamedTuple):
    kind: PrefixClass  # as it was sent
    at: float  # when that was
    tokens: int
    after_seconds: float


class Dropped(NamedTuple):
    kind: PrefixClass
    at: float
    tokens: int


class Answered(NamedTuple):
    at: float
    had_thinking: bool
    replayed_thinking: bool  # in the request
    later_passes_gained: float = 0  # from any marker, if server tools ran
    had_tool_results: bool = False


Event = Sent | Returned | Dropped | Answered


class Counts(Struct, array_like=True):
    cohorts: dict[PrefixClass, list[Cohort]] = {}  # oldest first
    replies: int = 0
    thoughtful_replies: int = 0
    enough_thought_at: float = 0  # when there had been _THOUGHTFUL_REPLIES
    replays_thinking: bool = False
    later_passes_gain: float = 0  # on average, of late
    runs_tool_loops: bool = False

    def leaves_thinking_behind(self, now: float, *, expects_thinking: bool = False) -> bool:
        """Whether the application has been seen not to send thinking back."""
        if self.replays_thinking:
            return False
        if not self.thoughtful_replies:
            return self.replies >= _PLAIN_REPLIES and not expects_thinking
        return self.thoughtful_replies >= _THOUGHTFUL_REPLIES and now - self.enough_thought_at >= SHORT

    def add(self, event: Event) -> None:
        if isinstance(event, Answered):
            self._add_reply(event)
            return
        cohort = self._cohort(event.kind, event.at)
        if isinstance(event, Sent):
            cohort.sendings += 1
            cohort.sent += event.tokens
        elif isinstance(event, Dropped):
            cohort.dropped += event.tokens
        elif (interval := bisect_right(INTERVAL_ENDS, event.after_seconds)) < len(INTERVAL_ENDS):
            cohort.returned[interval] += event.tokens

    def _add_reply(self, reply: Answered) -> None:
        self.replies += 1
        averaged = min(self.replies, _PLAIN_REPLIES)
        self.later_passes_gain += (reply.later_passes_gained - self.later_passes_gain) / averaged
        self.replays_thinking |= reply.replayed_thinking
        self.runs_tool_loops |= reply.had_tool_results
        self.thoughtful_replies += reply.had_thinking
        if reply.had_thinking and self.thoughtful_replies == _THOUGHTFUL_REPLIES:
            self.enough_thought_at = reply.at

    def _cohort(self, kind: PrefixClass, at: float) -> Cohort:
        cohorts = self.cohorts.setdefault(kind, [])
        index = bisect_right(cohorts, at, key=_first_of)
        if index and at <= max(cohorts[index - 1].last, cohorts[index - 1].first + 1):
            cohort = cohorts[index - 1]
            cohort.last = max(cohort.last, at)
            return cohort
        cohorts.insert(index, Cohort(at, at))
        return cohorts[index]

    def compact(self, now: float) -> None:
        """Join cohorts that are closer to each other than to the present, so that a class has a few dozen at most."""
        for kind, cohorts in [*self.cohorts.items()]:
            kept: list[Cohort] = []
            for cohort in cohorts:
                age = now - cohort.last
                if kept and cohort.last - kept[-1].first <= max(age, 1):
                    kept[-1].absorb(cohort)
                elif abs(age) < KEPT_SECONDS:
                    kept.append(cohort)
            if kept:
                self.cohorts[kind] = kept
            else:
                del self.cohorts[kind]
