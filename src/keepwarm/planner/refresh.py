"""When keeping an idle conversation's cache alive is worth its price, and the request that does it."""

from keepwarm.api.codec import encode, fields_of, hide_surrogates, restore_surrogates
from keepwarm.api.profiles import Model
from keepwarm.api.request import Request
from keepwarm.api.usage import Usage, cost_usd

LEAD_SECONDS = 30  # how long before expiry a refresh starts


def can_refresh(request: Request) -> bool:
    """The API refuses `max_tokens: 0` with these, and taking them out would name another cache entry."""
    return not (
        request.option("thinking", "type") == "enabled"
        or request.option("output_config", "format")
        or request.option("tool_choice", "type") in ("any", "tool")
        or request.fields.get("thread")
        or request.fields.get("compaction")
        or request.repeat_token
    )


def refresh_body(wire: bytes) -> bytes:
    fields = {key: value for key, value in fields_of(hide_surrogates(wire)).items() if key != "stream"}
    return restore_surrogates(encode(fields | {"max_tokens": 0}))


def refresh_usd(usage: Usage, model: Model) -> float | None:
    return cost_usd(Usage(input=usage.input, read=usage.cached), model)


def break_even_usd(usage: Usage, model: Model, lifetime: int) -> float:
    """What letting the entry expire would cost. Refreshes stop before they have cost more."""
    rewritten = (
        Usage(usage.input, write_1h=usage.cached) if lifetime > 300 else Usage(usage.input, write_5m=usage.cached)
    )
    return (cost_usd(rewritten, model) or 0) - (refresh_usd(usage, model) or 0)
