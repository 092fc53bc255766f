"""When keeping an idle conversation's cache alive is worth its price."""

from keepwarm.api.profiles import Model
from keepwarm.api.usage import Usage, cost_usd

LEAD_SECONDS = 30  # how long before expiry a refresh starts


def refresh_usd(usage: Usage, model: Model) -> float | None:
    return cost_usd(Usage(input=usage.input, read=usage.cached), model)


def break_even_usd(usage: Usage, model: Model, lifetime: int) -> float:
    """What letting the entry expire would cost. Refreshes stop before they have cost more."""
    rewritten = (
        Usage(usage.input, write_1h=usage.cached) if lifetime > 300 else Usage(usage.input, write_5m=usage.cached)
    )
    return (cost_usd(rewritten, model) or 0) - (refresh_usd(usage, model) or 0)
