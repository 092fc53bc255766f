"""What a report shows by itself, without a rehearsal."""

from collections.abc import Sequence

from keepwarm.analysis.advise.items import LEAST_SHARE
from keepwarm.analysis.explain.report import Cause, Miss, Report, cost_of
from keepwarm.analysis.figures import dollars
from keepwarm.settings import Settings
from keepwarm.text import counted

_MANY_TOOLS_BYTES = 16_000  # With fewer, `defer = "auto"` does nothing on any model.


def misses_from(report: Report, *causes: Cause) -> list[Miss]:
    """A miss for want of a marker counts too, where one of these changes would have made a marker useless."""
    return [
        miss
        for step, miss in report.missed_steps()
        if miss.cause in causes or (miss.cause == "no_marker" and any(each.kind in causes for each in step.changes))
    ]


def evidence(misses: Sequence[Miss], occasion: str) -> str:
    """Such as "3 cache misses after a pause cost $1.20." It is empty if there are no misses."""
    return f"{counted(len(misses), 'cache miss')} {occasion} cost {dollars(cost_of(misses))}." if misses else ""


def has_many_tools(report: Report) -> bool:
    """In a conversation whose client does not defer tools itself, since keepwarm leaves such a one alone."""
    heads = (step.tools for each in report.conversations if not each.defers_its_tools for step in each.steps[-1:])
    return any(sum(len(t.definition) for t in tools or () if not t.deferred) >= _MANY_TOOLS_BYTES for tools in heads)


def may_gain_from_splits(report: Report, settings: Settings) -> bool:
    """Whether enough is lost where requests may part in the middle of a block, on a model that checks thinking."""
    lost = cost_of(
        miss
        for step, miss in report.missed_steps()
        if miss.topic in ("system_differs", "messages_shared") or miss.cause in ("system_changed", "history_changed")
        if miss.lost_tokens > miss.behind_tokens and settings.profiles.get(step.model).model.binds_thinking
    )
    return settings.reversible and lost > LEAST_SHARE * (report.cost_usd or 0)


def asks_for_an_hour(report: Report) -> bool:
    """Whether the client itself chose the one-hour lifetime, which keepwarm then keeps."""
    left_open = sum(each.leaves_the_lifetime_to_keepwarm for each in report.conversations)
    return report.usage.write_1h > report.usage.write_5m and 2 * left_open < len(report.conversations)
