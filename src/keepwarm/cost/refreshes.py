"""When keeping an idle prompt's cache alive is worth its price."""

from typing import NamedTuple

from keepwarm.api.limits import SHORT
from keepwarm.api.profiles import Model
from keepwarm.api.usage import Usage, cost_usd
from keepwarm.cost.pauses import LEAD_SECONDS, Pauses


class Stake(NamedTuple):
    """Two prices, in any one unit."""

    refresh: float
    miss: float  # what a return costs more if the entry has expired


def stake_usd(usage: Usage, model: Model, lifetime: int, at_risk: float) -> Stake | None:
    """For a prompt that was billed as `usage`, of which expiry would lose `at_risk` tokens. None if it is unpriced."""
    lost, safe = int(at_risk), usage.cached - int(at_risk)
    rewritten = Usage(usage.input, safe, write_1h=lost) if lifetime > SHORT else Usage(usage.input, safe, write_5m=lost)
    warm, cold = cost_usd(Usage(usage.input, usage.cached), model), cost_usd(rewritten, model)
    return Stake(warm, cold - warm) if warm and cold else None


def cost_of_idling(pauses: Pauses, lifetime: int, stake: Stake, allowance: float, done: int = 0) -> float:
    """What a spell is expected to cost in refreshes and misses from here on, with the best number of refreshes."""
    best = spent = 0.0
    for count, idle in enumerate(pauses.idle_after(lifetime)[done:]):
        cost = spent + (idle - pauses.never) * stake.miss
        best = min(best, cost) if count else cost
        if (count + 1) * stake.refresh > allowance:
            break
        spent += idle * stake.refresh
    return best


def expected_gain(pauses: Pauses, lifetime: int, stake: Stake, allowance: float, idle_at_expiry: float) -> float:
    """Of going on refreshing, for a prompt that has not come back yet. It looks past intervals in which few return."""
    shares = pauses.idle_after(lifetime)
    done = max(0, round((idle_at_expiry - lifetime) / (lifetime - LEAD_SECONDS)))
    if done >= len(shares) or not shares[done]:
        return 0
    left_alone = cost_of_idling(pauses, lifetime, stake, 0, done)
    return (left_alone - cost_of_idling(pauses, lifetime, stake, allowance, done)) / shares[done]
