"""The shape of a logged `usage`, and the price of the tokens that a request should have read."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, TypedDict

from msgspec import Meta, Raw, Struct, convert, json, structs

from keepwarm.api.bill import Bill, Course, price_reply
from keepwarm.api.profiles import Model, Profiles
from keepwarm.api.usage import Terms, Usage, cost_usd, terms_of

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


class _Written(Struct, gc=False):
    ephemeral_1h_input_tokens: _Count = 0


class _Searches(Struct, gc=False):
    web_search_requests: _Count = 0
    web_fetch_requests: _Count = 0


class _Kind(Struct, gc=False):
    type: str | None = None
    model: str | None = None


class _Summary(Struct, gc=False):
    """The top level of a `usage`, and enough of the rest to tell whether that is the whole bill."""

    input_tokens: _Count = 0
    output_tokens: _Count = 0
    cache_read_input_tokens: _Count = 0
    cache_creation_input_tokens: _Count = 0
    cache_creation: _Written | None = None
    iterations: tuple[_Kind, ...] | None = None
    server_tool_use: _Searches | None = None
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None


_ONE_PASS, _NO_SEARCHES = (None, (), (_Kind("message"),)), (None, _Searches())
_read_summary, _read_usage = json.Decoder(_Summary).decode, json.Decoder(LoggedUsage).decode


def bill_of(source: Raw, model: str, profiles: Profiles, course: Course | None) -> Bill:
    """Nearly every reply is a single pass, which is priced here in a third of the time that `price_reply` takes."""
    said = _read_summary(source)
    if course or said.iterations not in _ONE_PASS or said.server_tool_use not in _NO_SEARCHES:
        return price_reply(_read_usage(source), model, profiles, course=course)
    written, lifetimes = said.cache_creation_input_tokens or 0, said.cache_creation
    long = min(written, lifetimes.ephemeral_1h_input_tokens or 0) if lifetimes else 0
    read, output = said.cache_read_input_tokens or 0, said.output_tokens or 0
    usage = Usage(said.input_tokens or 0, read, written - long, long, output)
    facts, terms = _tariff(profiles, model, said.speed, said.inference_geo, said.service_tier)
    return Bill(usage, cost_usd(usage, facts, terms), usage, usage, terms, ())


@lru_cache(maxsize=64)
def _tariff(
    profiles: Profiles, model: str, speed: str | None, geo: str | None, tier: str | None
) -> tuple[Model, Terms]:
    profile = profiles.get(model)
    return profile.model, terms_of(profile, {"speed": speed, "inference_geo": geo, "service_tier": tier})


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
