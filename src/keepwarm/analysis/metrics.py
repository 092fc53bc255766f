"""The gateway's /metrics page. Its counters are in the store, so every worker gives the same answer."""

import logging
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from keepwarm.analysis.pilot.measures import PERCENTILES, Histogram
from keepwarm.analysis.spend.bookkeeper import Bookkeeper
from keepwarm.analysis.spend.counters import ALL_TOOLS, Counters, Labelled, Timed
from keepwarm.api.limits import DAY_SECONDS
from keepwarm.api.profiles import Profiles
from keepwarm.errors import StoreError
from keepwarm.labels import stored_labels
from keepwarm.store import versions
from keepwarm.store.ledger import Ledger
from keepwarm.store.queries import live_altered_conversations

log = logging.getLogger("keepwarm")
_BATCHES = 10  # A scrape counts no more than these. A longer backlog is left to the background.
_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 600, 1800)
_GROUP = ("arm", "model")
_TOOL = (*_GROUP, "tool", "version")
_TAKEN = {*_GROUP, "action", "kind", "cause", "job", "instance", "le", "quantile"}


class Metrics:
    def __init__(self, ledger: Ledger, profiles: Profiles, clock: Callable[[], float] = time.time) -> None:
        self._bookkeeper, self._clock = Bookkeeper(ledger, profiles), clock
        self._database = ledger.database

    def render(self) -> bytes:
        try:
            for _ in range(_BATCHES):
                if self._bookkeeper.count_some() == math.inf:
                    break
        except StoreError as error:  # What has been counted can still be shown, if the store can be read.
            log.error("%s", error)
        now = self._clock()
        altered = GaugeMetricFamily(
            "keepwarm_altered_conversations",
            "Conversations of the last day whose thinking needs keepwarm.",
            live_altered_conversations(self._database, now),
        )
        held = len(versions.held(self._database))
        holds = GaugeMetricFamily("keepwarm_held_tools", "Tool versions that wait for an operator's decision.", held)
        families = [*_families(self._bookkeeper.books().counters, self._bookkeeper.backlog(), now), altered, holds]
        return generate_latest(SimpleNamespace(collect=lambda: families))


def _families(counters: Counters, backlog: int, now: float) -> Iterator[Metric]:
    today = int(now // DAY_SECONDS)
    since = counters.since or today * DAY_SECONDS
    yield GaugeMetricFamily("keepwarm_counting_since_seconds", "When the counters were zero.", since)
    yield GaugeMetricFamily("keepwarm_uncounted_requests", "Requests that wait to be counted, at most.", backlog)
    yield from _totals([(_labels(*key), each) for key, each in sorted(counters.labelled.items())])
    timed, is_current = sorted(counters.timed.items()), counters.day == today
    overall = {(arm, model): each for (arm, model, tool), each in timed if tool == ALL_TOOLS}
    yield from _ratios_and_times("keepwarm", _GROUP, overall, is_current)
    yield from _tool_calls(counters)
    changed = counters.newest_changes()
    in_force = {(arm, model, *tool): each for (arm, model, tool), each in timed if tool in changed}
    tokens = CounterMetricFamily("keepwarm_tool_version_tokens", "Tokens billed.", labels=(*_TOOL, "kind"))
    for labels, each in in_force.items():
        for kind in ("read", "written", "uncached", "output"):
            tokens.add_metric((*labels, kind), getattr(each.ever, kind))
    yield tokens
    yield from _ratios_and_times("keepwarm_tool_version", _TOOL, in_force, is_current)


def _labels(arm: str, model: str, labels: str) -> dict[str, str]:
    return {"arm": arm, "model": model} | {_label_name(name): value for name, value in stored_labels(labels).items()}


def _label_name(name: str) -> str:
    """Two names never become one, since Prometheus refuses a page on which two series look alike."""
    if re.fullmatch(r"[a-z0-9_]+", name) and name not in _TAKEN and not name.startswith("label_"):
        return name
    return "label_" + name.replace(".", "_DOT_").replace("-", "_DASH_")


def _totals(series: list[tuple[dict[str, str], Labelled]]) -> Iterator[Metric]:
    for name, attribute, split_by, about in (
        ("requests", "actions", "action", "Finished requests."),
        ("failed_requests", "failed", "", "Requests that ended in an error or a hang-up."),
        ("unpriced_requests", "unpriced", "", "Requests whose cost is not known."),
        ("tokens", "tokens", "kind", "Tokens billed."),
        ("cost_usd", "cost_usd", "", "Dollars, from the API's usage."),
        ("misses", "misses", "cause", "Requests that missed the cache."),
        ("lost_usd", "lost_usd", "cause", "Dollars that misses cost, over the price of a read."),
    ):
        family = CounterMetricFamily(f"keepwarm_{name}", about)
        for labels, each in series:
            value = getattr(each, attribute)
            for part, amount in sorted(value.items()) if split_by else [("", value)]:
                family.add_sample(f"{family.name}_total", labels | ({split_by: part} if part else {}), round(amount, 9))
        yield family
    saved = GaugeMetricFamily("keepwarm_estimated_saved_usd", "An estimate. In other arms, what would be saved.")
    for labels, each in series:
        saved.add_sample(saved.name, labels, round(each.saved_usd, 9))
    yield saved


def _tool_calls(counters: Counters) -> Iterator[Metric]:
    for name, about in (
        ("calls", "Tool results, by the version in force when the model made the call."),
        ("errors", "Tool results marked is_error."),
        ("retries", "Calls of a tool straight after its error."),
    ):
        family = CounterMetricFamily(f"keepwarm_tool_{name}", about, labels=_TOOL)
        for (arm, model, tool), calls in sorted(counters.calls.items()):
            family.add_metric((arm, model, *tool), getattr(calls, name))
        yield family


def _ratios_and_times(
    prefix: str, names: tuple[str, ...], series: Mapping[Any, Timed], is_current: bool
) -> Iterator[Metric]:
    """The gauges cover the day so far, so there are none until a request of this day `is_current`."""
    share = GaugeMetricFamily(f"{prefix}_cache_read_ratio", "Share of input read from the cache.", labels=names)
    for labels, timed in series.items():
        if is_current and timed.today.read_share is not None:
            share.add_metric(labels, timed.today.read_share)
    yield share
    for name, about in (
        ("first_output", "From a request to its first text or tool call."),
        ("task", "From a user's turn to the final answer."),
    ):
        histogram = HistogramMetricFamily(f"{prefix}_{name}_seconds", about, labels=names)
        percentiles = GaugeMetricFamily(f"{prefix}_{name}_percentile_seconds", about, labels=(*names, "percentile"))
        for labels, timed in series.items():
            times: Histogram = getattr(timed.ever, name)
            buckets = [(str(float(edge)), times.up_to(edge * 1000)) for edge in _BUCKETS]
            histogram.add_metric(labels, [*buckets, ("+Inf", times.counts.total())], round(times.total_ms / 1000, 6))
            for percent in PERCENTILES if is_current else ():
                if (ms := getattr(timed.today, name).percentile(percent)) is not None:
                    percentiles.add_metric((*labels, str(percent)), round(ms / 1000, 6))
        yield from (histogram, percentiles)
