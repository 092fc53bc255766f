"""The gateway's /metrics page. It is counted from the ledger, so every worker gives the same answer."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from keepwarm.analysis.pilot.measures import PERCENTILES, Calls, Group, Histogram, Measures, Tally, ToolVersion
from keepwarm.analysis.pilot.steps import Follower
from keepwarm.api.profiles import Profiles
from keepwarm.errors import StoreError
from keepwarm.store.ledger import Ledger
from keepwarm.text import printable, shorten

MAX_TOOL_VERSIONS = 200
MAX_CHANGES = 20
_DAY = 86_400
_OTHER = "(other)"
_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600, 1800)
_Series = dict[tuple[str, ...], Tally]


class Metrics:
    """Counters start again at midnight UTC. Retention would make longer totals dip, which Prometheus misreads."""

    def __init__(self, ledger: Ledger, profiles: Profiles, clock: Callable[[], float] = time.time) -> None:
        self._ledger, self._profiles, self._clock = ledger, profiles, clock
        self._lock = threading.Lock()
        self._since: float | None = None

    def render(self) -> bytes:
        with self._lock:
            since = self._clock() // _DAY * _DAY
            if since != self._since or self._follower.lost_rows():
                self._follower: Follower = Follower(self._ledger.database, since)
                self._measures, self._since = Measures(self._ledger), since
            try:
                for step in self._follower.new_steps():
                    self._measures.add(step)
            except StoreError:
                self._since = None  # Part of a batch went uncounted, so the next page counts afresh.
                raise
            return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("keepwarm_counting_since_seconds", "When the counters were zero.", self._since)
        groups = self._bounded(self._measures.groups())
        yield from _totals(groups)
        yield from _cache_and_times("keepwarm", Group._fields, groups)
        yield from self._tool_calls()
        changed = {each for change in self._measures.changes(MAX_CHANGES) for each in (change.old, change.new) if each}
        in_force: _Series = {}
        for version in sorted(changed, key=_tool_labels):
            in_force |= self._bounded(self._measures.groups(self._measures.sets.having(version)), _tool_labels(version))
        yield from _cache_and_times("keepwarm_tool_version", (*Group._fields, "tool", "version"), in_force)

    def _labels(self, group: Group) -> tuple[str, str]:
        model = self._profiles.get(group.model).model_id
        return group.arm, model if model in self._profiles.models else _OTHER

    def _bounded(self, groups: dict[Group, Tally], more: tuple[str, ...] = ()) -> _Series:
        series: _Series = defaultdict(Tally)
        for group, tally in groups.items():
            series[*self._labels(group), *more].merge(tally)
        return series

    def _tool_calls(self) -> Iterator[Metric]:
        first = self._measures.first_called
        named = set(sorted(first, key=lambda version: (first[version], version.name))[:MAX_TOOL_VERSIONS])
        series: dict[tuple[str, ...], Calls] = defaultdict(Calls)
        for (group, version), seen in self._measures.calls.items():
            tool = _tool_labels(version) if version in named else (_OTHER, _OTHER)
            series[*self._labels(group), *tool].add(seen.calls, seen.errors, seen.retries)
        for name, about in (
            ("calls", "Tool results, by the version in force when the model made the call."),
            ("errors", "Tool results marked is_error."),
            ("retries", "Calls of a tool straight after its error."),
        ):
            family = CounterMetricFamily(f"keepwarm_tool_{name}", about, labels=(*Group._fields, "tool", "version"))
            for labels in sorted(series):
                family.add_metric(labels, getattr(series[labels], name))
            yield family


def _tool_labels(version: ToolVersion) -> tuple[str, str]:
    return shorten(printable(version.name), 128), version.label


def _totals(series: _Series) -> Iterator[Metric]:
    requests = CounterMetricFamily("keepwarm_requests", "Finished requests.", labels=(*Group._fields, "action"))
    for labels, tally in series.items():
        for action, count in sorted(tally.actions.items()):
            requests.add_metric((*labels, action), count)
    yield requests
    for kind, name, attribute, about in (
        (CounterMetricFamily, "failed_requests", "failed", "Requests that ended in an error or a hang-up."),
        (CounterMetricFamily, "unpriced_requests", "unpriced", "Requests whose cost is not known."),
        (CounterMetricFamily, "cost_usd", "cost_usd", "Dollars, from the API's usage."),
        (GaugeMetricFamily, "estimated_saved_usd", "saved_usd", "An estimate. In other arms, what would be saved."),
    ):
        family = kind(f"keepwarm_{name}", about, labels=Group._fields)
        for labels, tally in series.items():
            family.add_metric(labels, round(getattr(tally, attribute), 6))
        yield family


def _cache_and_times(prefix: str, names: tuple[str, ...], series: _Series) -> Iterator[Metric]:
    tokens = CounterMetricFamily(f"{prefix}_tokens", "Tokens billed.", labels=(*names, "kind"))
    share = GaugeMetricFamily(f"{prefix}_cache_read_ratio", "Share of input read from the cache.", labels=names)
    for labels, tally in series.items():
        for kind in ("read", "written", "uncached", "output"):
            tokens.add_metric((*labels, kind), getattr(tally, kind))
        if tally.read_share is not None:
            share.add_metric(labels, tally.read_share)
    yield from (tokens, share)
    for name, about in (
        ("first_output", "From a request to its first text or tool call."),
        ("task", "From a user's turn to the final answer."),
    ):
        histogram = HistogramMetricFamily(f"{prefix}_{name}_seconds", about, labels=names)
        percentiles = GaugeMetricFamily(f"{prefix}_{name}_percentile_seconds", about, labels=(*names, "percentile"))
        for labels, tally in series.items():
            times: Histogram = getattr(tally, name)
            buckets = [(str(float(edge)), times.up_to(edge * 1000)) for edge in _BUCKETS]
            histogram.add_metric(labels, [*buckets, ("+Inf", times.counts.total())], round(times.total_ms / 1000, 6))
            for percent in PERCENTILES:
                if (ms := times.percentile(percent)) is not None:
                    percentiles.add_metric((*labels, str(percent)), round(ms / 1000, 6))
        yield from (histogram, percentiles)
