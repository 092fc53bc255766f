"""The API's `usage`, and what it costs."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from keepwarm.core.profiles import Model, Prices

BATCH_DISCOUNT = 0.5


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
        return self.read + self.written

    @property
    def prompt(self) -> int:
        return self.input + self.cached

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input + other.input,
            self.read + other.read,
            self.write_5m + other.write_5m,
            self.write_1h + other.write_1h,
            self.output + other.output,
        )


def read_usage(usage: dict[str, Any]) -> Usage:
    """One pass over the prompt: the top-level figures, or one entry of `iterations`."""
    written = usage.get("cache_creation_input_tokens") or 0
    write_1h = min(written, (usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0)
    return Usage(
        input=usage.get("input_tokens") or 0,
        read=usage.get("cache_read_input_tokens") or 0,
        write_5m=written - write_1h,
        write_1h=write_1h,
        output=usage.get("output_tokens") or 0,
    )


def billed_passes(usage: dict[str, Any], model: str) -> list[tuple[str, Usage]]:
    """Each billed pass with its model. The top-level figures omit compaction, advisor and refused passes."""
    return [(step.get("model") or model, read_usage(step)) for step in usage.get("iterations") or [usage]]


def prices_for(model: Model, prompt_tokens: int) -> Prices | None:
    if model.long_prompt_tokens is not None and prompt_tokens > model.long_prompt_tokens:
        return model.long_prompt_prices
    return model.prices


def cost_usd(usage: Usage, model: Model, *, batch: bool = False) -> float | None:
    """None for an unpriced model, which must never be shown as free."""
    prices = prices_for(model, usage.prompt)
    if prices is None:
        return None
    per_million = (
        usage.input * prices.input
        + usage.read * prices.cache_read
        + usage.write_5m * prices.cache_write_5m
        + usage.write_1h * prices.cache_write_1h
        + usage.output * prices.output
    )
    return per_million / 1e6 * (BATCH_DISCOUNT if batch else 1)


def total_usd(costs: Sequence[float | None]) -> float | None:
    """None if any part is unpriced."""
    return None if None in costs else sum(filter(None, costs), 0.0)
