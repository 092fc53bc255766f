"""95% confidence intervals over conversations, since the requests of one conversation are not independent."""

from math import exp, hypot, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MIN_CONVERSATIONS = 30
_Z = 1.959964
Numbers = NDArray[np.float64]


class Estimate(NamedTuple):
    value: float | None = None
    low: float | None = None  # None where there is too little data
    high: float | None = None


def mean(totals: Numbers, counts: Numbers) -> Estimate:
    """Of something positive, from one total and one count per conversation. Costs are skewed, hence the log scale."""
    value, error, t = _ratio(totals, counts)
    if not (value and t):
        return Estimate(value)
    return Estimate(value, value * exp(-t * error / value), value * exp(t * error / value))


def mean_or_none_at_all(totals: Numbers, counts: Numbers) -> Estimate:
    """Of something that one side never does. Enough conversations without it make a firm zero."""
    is_firm_zero = not totals.any() and np.count_nonzero(counts) >= MIN_CONVERSATIONS
    return Estimate(0, 0, 0) if is_firm_zero else mean(totals, counts)


def share(hits: Numbers, trials: Numbers) -> Estimate:
    """Wilson's interval, on as many independent trials as the conversations are worth."""
    value, error, t = _ratio(hits, trials)
    if value is None or not t:
        return Estimate(value)
    # With no hits, or nothing else, nothing shows how they bunch: each conversation counts as one trial.
    worth = value * (1 - value) / error**2 if error else trials.sum() if 0 < value < 1 else np.count_nonzero(trials)
    spread = t**2 / float(min(worth, trials.sum()))
    middle, half = value + spread / 2, sqrt(spread * value * (1 - value) + spread**2 / 4)
    return Estimate(value, max(0, (middle - half) / (1 + spread)), min(1, (middle + half) / (1 + spread)))


def percentile(values: Numbers, conversations: NDArray[np.int64], percent: float) -> Estimate:
    """Woodruff's method: an interval for the share of values under the percentile, turned back into values."""
    if not len(values):
        return Estimate()
    wanted = percent / 100
    value = float(np.quantile(values, wanted, method="inverted_cdf"))
    under, counts = np.bincount(conversations, values <= value), np.bincount(conversations)
    _, error, t = _ratio(under.astype(float), counts.astype(float))
    margin = t * max(error, sqrt(wanted * (1 - wanted) / len(values)))
    if not t or not margin < wanted < 1 - margin:
        return Estimate(value)
    low, high = np.quantile(values, [wanted - margin, wanted + margin], method="inverted_cdf")
    return Estimate(value, float(low), float(high))


def difference(first: Estimate, second: Estimate) -> Estimate:
    """The second less the first. Adding the squared margins of each end keeps lopsided intervals lopsided."""
    if first.value is None or second.value is None:
        return Estimate()
    value = second.value - first.value
    if first.low is None or first.high is None or second.low is None or second.high is None:
        return Estimate(value)
    below = hypot(second.value - second.low, first.high - first.value)
    return Estimate(value, value - below, value + hypot(second.high - second.value, first.value - first.low))


def _ratio(totals: Numbers, counts: Numbers) -> tuple[float | None, float, float]:
    """The ratio of the sums, its standard error, and Student's t, which is 0 with too few conversations."""
    if not (conversations := int(np.count_nonzero(counts))):
        return None, 0, 0
    value = float(totals.sum() / counts.sum())
    if conversations < MIN_CONVERSATIONS:
        return value, 0, 0
    squares = float(((totals - value * counts) ** 2).sum()) * conversations / (conversations - 1)
    return value, sqrt(squares) / float(counts.sum()), _Z + (_Z**3 + _Z) / (4 * (conversations - 1))
