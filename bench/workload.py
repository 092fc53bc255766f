"""The two kinds of workload in the fleet benchmark. Each gives its bill through keepwarm, and its baselines."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from bench import idle
from bench.applications.parts import DataAbsent
from bench.metering import MeteredSite, with_two_markers
from bench.optimum import optimum
from tests.support.world import OPUS

DIRECT = "direct"
CHEAPER = "the cheaper of direct and two markers"
NEAR_BEST_RULE = "three points above the best fixed rule"


class Limit(NamedTuple):
    """A bill may be `factor` times a baseline's, or times keepwarm's own on the workload that `of` names."""

    factor: float
    of: str
    once_learnt: bool = False  # Only the second half of the requests counts.


class Outcome(NamedTuple):
    bills: list[float]  # dollars, in the order in which they were spent
    reported_saving: float
    requests: int


class Baselines(NamedTuple):
    """The last two are shares of the first."""

    direct_usd: float
    two_markers: float
    optimum: float


@dataclass(frozen=True)
class Workload:
    """`play` sends requests through a site to the emulator. Bills leave out the output."""

    name: str
    play: Callable
    limit: Limit | None = None
    model: str = OPUS
    replicas: int = 1
    settings: dict = field(default_factory=dict)

    def through_keepwarm(self, settings):
        with MeteredSite(self.model, self.replicas, **(self.settings | settings)) as site:
            self.play(site)
            return Outcome(site.prompt_bills(), site.bill().reported_saving, len(site.sent))

    def baselines(self):
        with MeteredSite(self.model, 0) as site:
            self.play(site)
            direct, least = sum(site.prompt_bills()), optimum(site)
        with MeteredSite(self.model, 0, with_two_markers) as site:
            self.play(site)
            return Baselines(direct, sum(site.prompt_bills()) / direct, least / direct)


@dataclass(frozen=True)
class Pauses:
    """The traces of bench/idle.py. Bills include the output, and the best fixed rule stands in for the optimum.

    With `in_turn`, the first 40 requests of 220 traces run one after another, and only `usage` shows their sizes.
    """

    name: str
    limit: Limit
    keep_alive: bool = False
    in_turn: bool = False
    prices = idle.prices_at(0.05)

    def traces(self):
        if not idle.DATA.is_file():
            raise DataAbsent(f"the recorded timings are absent ({idle.DATA})")
        traces = idle.read_traces(idle.DATA, parity=0)
        return idle.one_after_another(traces[:220], requests=40) if self.in_turn else traces

    def through_keepwarm(self, settings):
        traces = self.traces()
        bill = idle.through_keepwarm(traces, self.prices, self.in_turn, **({"keep_alive": self.keep_alive} | settings))
        return Outcome([bill.cost], bill.reported_saving, sum(map(len, traces)))

    def baselines(self):
        """The client already sets two plain markers."""
        traces = self.traces()
        direct = idle.direct(traces, self.prices)
        best = idle.best_with_refreshes if self.keep_alive else idle.best_lifetime
        return Baselines(direct, 1.0, best(traces, self.prices) / direct)
