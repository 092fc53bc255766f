"""From the API's `usage` to one request's bill, and the price of the tokens that it should have read."""

from functools import reduce
from operator import add
from typing import Annotated, Any, TypedDict

from msgspec import Meta, Struct, structs

from keepwarm.core.profiles import Model, Profiles
from keepwarm.core.usage import Usage, billed_passes, cost_usd, read_usage, total_usd

_Count = Annotated[int, Meta(ge=0, le=2**40)] | None


class _Lifetimes(TypedDict, total=False):
    ephemeral_1h_input_tokens: _Count


class _Pass(TypedDict, total=False):
    model: str | None
    input_tokens: _Count
    output_tokens: _Count
    cache_read_input_tokens: _Count
    cache_creation_input_tokens: _Count
    cache_creation: _Lifetimes | None


class LoggedUsage(_Pass, total=False):
    """The shape that a `usage` from a file must have."""

    iterations: list[_Pass] | None
    service_tier: str | None
    speed: str | None


class Bill(Struct, gc=False):
    total: Usage
    cost_usd: float | None
    first: Usage  # the pass that could read what the request before left
    last: Usage  # the pass whose cache entry the next request can read
    batch: bool = False


def bill(passes: list[tuple[str, Usage]], profiles: Profiles, *, batch: bool = False) -> Bill:
    costs = [cost_usd(usage, profiles.get(model).model, batch=batch) for model, usage in passes]
    total = reduce(add, [usage for _, usage in passes])
    return Bill(total, total_usd(costs), passes[0][1], passes[-1][1], batch)


def bill_logged(usage: Any, model: str, profiles: Profiles) -> Bill:
    """`usage` has been checked against LoggedUsage."""
    batch = usage.get("service_tier") == "batch"
    if (passes := usage.get("iterations")) and (len(passes) > 1 or passes[0].get("model")):
        return bill(billed_passes(usage, model), profiles, batch=batch)
    only = read_usage(passes[0] if passes else usage)  # the common case, at half the cost
    return Bill(only, cost_usd(only, profiles.get(model).model, batch=batch), only, only, batch)


def loss_usd(lost: int, paid: Bill, model: Model) -> float | None:
    """The bill, less what it would have been had `lost` more tokens been read."""
    usage = paid.first
    # In prompt order: one-hour writes come first, then five-minute writes, then uncached input.
    long = min(lost, usage.write_1h)
    short = min(lost - long, usage.write_5m)
    warm = structs.replace(
        usage,
        read=usage.read + lost,
        write_1h=usage.write_1h - long,
        write_5m=usage.write_5m - short,
        input=usage.input - (lost - long - short),
    )
    spent, needed = cost_usd(usage, model, batch=paid.batch), cost_usd(warm, model, batch=paid.batch)
    return None if spent is None or needed is None else spent - needed
