"""The shape of a logged `usage`, and the price of the tokens that a request should have read."""

from typing import Annotated, TypedDict

from msgspec import Meta, structs

from keepwarm.api.bill import Bill
from keepwarm.api.profiles import Model
from keepwarm.api.usage import cost_usd

_Count = Annotated[int, Meta(ge=0, le=2**40)] | None


class _Lifetimes(TypedDict, total=False):
    ephemeral_1h_input_tokens: _Count


class _Pass(TypedDict, total=False):
    type: str | None
    model: str | None
    input_tokens: _Count
    output_tokens: _Count
    cache_read_input_tokens: _Count
    cache_creation_input_tokens: _Count
    cache_creation: _Lifetimes | None


class _ServerTools(TypedDict, total=False):
    web_search_requests: _Count
    web_fetch_requests: _Count


class LoggedUsage(_Pass, total=False):
    """The shape that a `usage` from a file must have."""

    iterations: list[_Pass] | None
    service_tier: str | None
    speed: str | None
    inference_geo: str | None
    server_tool_use: _ServerTools | None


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
    spent, needed = cost_usd(usage, model, paid.terms), cost_usd(warm, model, paid.terms)
    return None if spent is None or needed is None else spent - needed
