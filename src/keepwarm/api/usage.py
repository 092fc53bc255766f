"""The API's `usage`, and what it costs."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct, structs

from keepwarm.api.profiles import Model, Prices, Profile

BATCH_DISCOUNT = 0.5
_REGIONAL_URL = re.compile(r"-aiplatform\.|\.rep\.googleapis\.com|/locations/(?!global\b)")


class Usage(Struct, frozen=True, gc=False):
    """Tokens billed for one request. `input` is the uncached part of the prompt."""

    input: int = 0
    read: int = 0
    write_5m: int = 0
    write_1h: int = 0
    output: int = 0

    @property
    def written(self) -> int:
        return self.write_5m + self.write_1h

    @property
    def cached(self) -> int:
        """How much of the prompt is in the cache after this request."""
        return self.read + self.write_5m + self.write_1h

    @property
    def prompt(self) -> int:
        return self.input + self.read + self.write_5m + self.write_1h

    def usd(self, prices: Prices) -> float:
        per_million = (
            self.input * prices.input
            + self.read * prices.cache_read
            + self.write_5m * prices.cache_write_5m
            + self.write_1h * prices.cache_write_1h
            + self.output * prices.output
        )
        return per_million / 1e6

    def scaled(self, factor: float) -> "Usage":
        return Usage(*[round(tokens * factor) for tokens in structs.astuple(self)])

    def as_reported(self) -> dict[str, Any]:
        """In the API's own shape."""
        return {
            "input_tokens": self.input,
            "cache_creation_input_tokens": self.written,
            "cache_read_input_tokens": self.read,
            "cache_creation": {"ephemeral_5m_input_tokens": self.write_5m, "ephemeral_1h_input_tokens": self.write_1h},
            "output_tokens": self.output,
        }

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input + other.input,
            self.read + other.read,
            self.write_5m + other.write_5m,
            self.write_1h + other.write_1h,
            self.output + other.output,
        )


def read_usage(usage: Mapping[str, Any]) -> Usage:
    """The top-level figures, or one entry of `iterations`."""
    written = usage.get("cache_creation_input_tokens") or 0
    write_1h = min(written, (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0)
    return Usage(
        input=usage.get("input_tokens") or 0,
        read=usage.get("cache_read_input_tokens") or 0,
        write_5m=written - write_1h,
        write_1h=write_1h,
        output=usage.get("output_tokens") or 0,
    )


class Terms(Struct, frozen=True, gc=False):
    """What moves a request's prices away from the model's list prices."""

    fast: bool = False
    regional: bool = False
    batch: bool = False


STANDARD = Terms()


def terms_of(profile: Profile, fields: Mapping[str, Any], url: str = "") -> Terms:
    """`fields` is a request's top level, or its reply's `usage`, which says under the same names how it was served."""
    regional_url = profile.platform.regional_urls_cost_more and _REGIONAL_URL.search(url)
    return Terms(
        fast=profile.fast_id or fields.get("speed") == "fast",
        regional=bool(profile.regional_id or regional_url or fields.get("inference_geo") == "us"),
        batch=fields.get("service_tier") == "batch",
    )


def prices_for(model: Model, prompt_tokens: int, terms: Terms = STANDARD) -> Prices | None:
    """The prices in force for a prompt of this size, cached tokens included. None for an unpriced model."""
    is_long = model.long_prompt_tokens is not None and prompt_tokens > model.long_prompt_tokens
    prices = model.long_prompt_prices if is_long else model.prices
    if prices is None or terms == STANDARD:
        return prices
    factor = price_factor(model, terms)
    return Prices(*(price * factor for price in structs.astuple(prices)))


def price_factor(model: Model, terms: Terms) -> float:
    """Terms scale every price of tokens alike."""
    speed = model.fast_price_factor if terms.fast else 1
    region = model.regional_price_factor if terms.regional else 1
    return speed * region * (BATCH_DISCOUNT if terms.batch else 1)


def cost_usd(usage: Usage, model: Model, terms: Terms = STANDARD) -> float | None:
    """Of one pass. None for an unpriced model, which must never be shown as free."""
    prices = prices_for(model, usage.prompt, terms)
    return None if prices is None else usage.usd(prices)


def total_usd(costs: Sequence[float | None]) -> float | None:
    """None if any part is unpriced."""
    return None if None in costs else sum(filter(None, costs), 0.0)
