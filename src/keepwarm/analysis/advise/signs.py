"""What a report shows by itself, without a rehearsal."""

from collections.abc import Iterator

from msgspec import structs

from keepwarm.analysis.advise.items import LEAST_SHARE, NAME_THE_USER, Item, setting
from keepwarm.analysis.explain.report import Cause, CauseTotal, PauseCosts, Report
from keepwarm.analysis.figures import dollars
from keepwarm.api.limits import LIFETIME_SECONDS
from keepwarm.rewrite.reasons import Why
from keepwarm.settings import Settings

_MANY_TOOLS_BYTES = 16_000  # With fewer, `defer = "auto"` does nothing on any model.


def evidence(report: Report, *causes: Cause) -> str:
    """Empty if there was no miss for any of these causes."""
    totals = [total for total in report.causes if total.cause in causes] + behind_no_marker(report, *causes)
    count, lost = sum(total.misses for total in totals), sum(total.cost_usd or 0 for total in totals)
    return counted(count, lost, ", ".join(total.cause for total in totals)) if count else ""


def counted(misses: int, lost_usd: float, causes: str) -> str:
    return f"{misses:,} {'miss' if misses == 1 else 'misses'} ({causes}) cost {dollars(lost_usd)}."


def behind_no_marker(report: Report, *causes: Cause) -> list[CauseTotal]:
    """Misses for want of a marker, on requests where one of these changes would have made a marker useless."""
    if all(total.cause != "no_marker" for total in report.causes):
        return []
    steps = (step for conversation in report.conversations for step in conversation.steps)
    unmarked = [(step.miss, step.changes) for step in steps if step.miss and step.miss.cause == "no_marker"]
    misses = [miss for miss, changes in unmarked if any(change.kind in causes for change in changes)]
    return [CauseTotal("no_marker", len(misses), 0, sum(miss.cost_usd or 0 for miss in misses))] if misses else []


def has_many_tools(report: Report) -> bool:
    """In a conversation whose client does not defer tools itself, since keepwarm leaves such a one alone."""
    heads = (step.tools for each in report.conversations if not each.defers_its_tools for step in each.steps[-1:])
    return any(sum(len(t.definition) for t in tools or () if not t.deferred) >= _MANY_TOOLS_BYTES for tools in heads)


def may_gain_from_splits(report: Report, settings: Settings) -> bool:
    """Whether enough is lost where requests may part in the middle of a block, on a model that checks thinking."""
    steps = (step for conversation in report.conversations for step in conversation.steps)
    lost = sum(
        miss.cost_usd or 0
        for step in steps
        if (miss := step.miss) and miss.lost_tokens > miss.behind_tokens
        if miss.topic in ("system_differs", "messages_shared") or miss.cause in ("system_changed", "history_changed")
        if settings.profiles.get(step.model).model.binds_thinking
    )
    return settings.reversible and lost > LEAST_SHARE * (report.cost_usd or 0)


def keep_alive(report: Report) -> Item:
    """Priced from the pauses alone, against the better lifetime, which `ttl = "auto"` chooses."""
    costs = report.pauses or PauseCosts()
    return Item(
        kind="setting",
        title="Set keep_alive = true.",
        saves_usd=0 if _asks_for_an_hour(report) else min(costs.actual_usd, costs.one_hour_usd) - costs.keep_alive_usd,
        detail=evidence(report, "expired"),
        catch="keepwarm sends requests of its own to refresh idle conversations, and holds them in memory until then.",
        settings={"keep_alive": True},
    )


def hour_would_save_usd(report: Report) -> float:
    costs = report.pauses
    return max(0, costs.actual_usd - costs.one_hour_usd) if costs and not _asks_for_an_hour(report) else 0


def shorter_lifetime(report: Report) -> Iterator[Item]:
    """keepwarm keeps a lifetime that the client states. A short stretch of traffic says nothing of its pauses."""
    if not (report.pauses and _asks_for_an_hour(report)):
        return
    times = [each.steps[0].started or 0 for each in report.conversations if each.steps]
    if max(times) - min(times) > LIFETIME_SECONDS["1h"]:
        yield Item(
            kind="application",
            title="Stop asking for one-hour cache entries.",
            saves_usd=report.pauses.actual_usd - report.pauses.five_minutes_usd,
            detail=f"Only {report.pauses.pauses:,} pauses lasted 5 minutes or more, too few to pay for dearer writes.",
            catch="keepwarm keeps a lifetime that the client states, and chooses one where it states none.",
        )


def _asks_for_an_hour(report: Report) -> bool:
    left_open = sum(each.leaves_the_lifetime_to_keepwarm for each in report.conversations)
    return report.usage.write_1h > report.usage.write_5m and 2 * left_open < len(report.conversations)


def unknown_upstream(report: Report) -> Item | None:
    """keepwarm adds nothing for an upstream that it does not know, so no other setting would help."""
    misses = [miss for miss in report.misses if miss.reason == Why.unknown_platform.name]
    if not misses:
        return None
    return Item(
        kind="application",
        title="Tell keepwarm which platform its upstream leads to, with --platform.",
        saves_usd=sum(miss.cost_usd or 0 for miss in misses),
        detail=f"{len(misses):,} changes could not be carried, because the upstream is unknown.",
        catch="The saving is what these misses cost, so it is the most that the change can gain.",
    )


def unread(report: Report) -> Iterator[Item]:
    """What they could save is not known, since the ledger holds nothing of their prompts."""
    for warning in report.warnings:
        if warning.kind == "unread":
            yield Item(kind="application", title=warning.detail, saves_usd=0, detail=warning.fix)


def not_recognised(report: Report) -> Item:
    """The ledger does not link such a request to its conversation, so this cannot be rehearsed."""
    costs = [miss.cost_usd or 0 for miss in report.misses if miss.topic == "not_recognised"]
    detail = f"{counted(len(costs), sum(costs), 'rebased')} The credential changed in the middle of a conversation."
    return structs.replace(NAME_THE_USER, saves_usd=sum(costs), detail=f"{detail} {NAME_THE_USER.detail}")


def strip_thinking(report: Report, settings: Settings) -> Iterator[Item]:
    refused = sum(miss.api_reason == "refused_thinking" for miss in report.misses)
    if refused and settings.stale_thinking != "strip":
        detail = f"The API refused {refused:,} of the requests, for thinking that an edit had made stale."
        catch = "Such a request is sent again without that thinking, where now it fails."
        yield setting('Set stale_thinking = "strip".', detail, catch, stale_thinking="strip")
