"""The shape of a logged `usage`, and the price of the tokens that a request should have read."""

from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

from msgspec import Meta, convert, structs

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


def read_logged_usage(usage: Mapping[str, Any]) -> LoggedUsage | None:
    """Also in the OpenAI format that proxies log. None if it does not say what was cached."""
    if "prompt_tokens" not in usage or "input_tokens" in usage:
        logged = convert(usage, LoggedUsage)
        return logged if logged.get("input_tokens") is not None else None
    details = usage.get("prompt_tokens_details") or {}
    read = usage.get("cache_read_input_tokens", details.get("cached_tokens"))
    names = ("cache_creation_tokens", "cache_write_tokens")
    written = usage.get("cache_creation_input_tokens", next((details[n] for n in names if n in details), None))
    if read is None or written is None:
        return None
    # Most proxies count the whole prompt in `prompt_tokens`. Old versions of LiteLLM left out what was written.
    unread = usage["prompt_tokens"] - read
    counts = {
        "input_tokens": unread - written if unread >= written else unread if unread >= 0 else usage["prompt_tokens"],
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "cache_creation": usage.get("cache_creation") or details.get("cache_creation_token_details"),
        "output_tokens": usage.get("completion_tokens"),
    }
    return convert(counts, LoggedUsage)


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
