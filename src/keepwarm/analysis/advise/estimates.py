"""Advice that cannot be rehearsed. Its saving is worked out from the misses and the pauses."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from keepwarm.analysis.advise.items import LARGE_SHARE, NAME_THE_USER, Item, setting
from keepwarm.analysis.advise.signs import asks_for_an_hour, evidence
from keepwarm.analysis.explain.report import Cause, Miss, Report, cost_of
from keepwarm.analysis.figures import dollars
from keepwarm.api.limits import LONG
from keepwarm.api.system import BOUNDARY
from keepwarm.settings import Settings
from keepwarm.text import counted, shorten

_in_the_application = partial(Item, kind="application")
_AT_MOST = "The saving is what these misses cost, so it is the most that the change can gain."


class _Remedy(NamedTuple):
    title: str  # Where it is empty, the miss's own fix says what to do.
    catch: str = ""
    is_noticed: bool = True  # by the model


# By a miss's topic, or else its cause. A removed tool has no remedy, since keeping it may cost more than the miss.
_REMEDIES = {
    "system_changed": _Remedy("Move what changes in the system prompt into a message."),
    "history_changed": _Remedy(
        "Send earlier messages back as they were, and trim them seldom and all at once.",
        'If the edits only take text out, history = "patient" does this for you.',
    ),
    "tool_added": _Remedy("Declare every tool from the first request on, deferred if need be."),
    "tool_changed": _Remedy("Keep changing values out of tool definitions."),
    "first_deferred_tool": _Remedy("Declare one deferred tool from the first request on.", is_noticed=False),
    "model_changed": _Remedy(
        "Switch models between tasks, or give the work to a subagent.",
        "Staying on a dearer model can cost more than that.",
    ),
    "parameter_changed": _Remedy("Keep thinking, effort, tool_choice and the output format fixed in a conversation."),
    "betas_changed": _Remedy("Send the same anthropic-beta values from the first request on.", is_noticed=False),
    "marker_changed": _Remedy("Give markers the same lifetime and scope on every request.", is_noticed=False),
    "edited_by_the_server": _Remedy("", "What is no longer taken out has to be read instead."),
    "side_call": _Remedy(
        "Keep the conversation's tools and system prompt on summary and title calls.",
        "Put such a call's instructions in a last user message. The model may then try to call a tool.",
    ),
    "not_recognised": _Remedy(NAME_THE_USER.title, is_noticed=False),
}
_MENDED_BY_NO_SETTING = ("side_call", "not_recognised")


def has_a_remedy(cause: Cause) -> bool:
    return cause in _REMEDIES


def remedies(report: Report, left_usd: Mapping[Cause, float], *, is_sample: bool) -> Iterator[Item]:
    """`left_usd` is what each cause would still cost once the settings are taken, perhaps going by a sample."""
    by_code = defaultdict[str, list[Miss]](list)
    for miss in report.misses:
        by_code[miss.topic or miss.cause].append(miss)
    for code, misses in by_code.items():
        dearest, lost = misses[0], cost_of(misses)
        is_a_habit = len(misses) > 1 or dearest.topic
        if is_a_habit and (remedy := _REMEDIES.get(code)):
            is_all_left = code in _MENDED_BY_NO_SETTING
            yield _in_the_application(
                code=code,
                title=remedy.title or dearest.fix,
                saves_usd=lost if is_all_left else min(lost, left_usd.get(dearest.cause, 0)),
                basis="sampled_estimate" if is_sample and not is_all_left else "estimate",
                detail=f"{evidence(misses, 'of this kind')} In the dearest, {dearest.detail}.",
                diff=dearest.diff,
                catch=f"{_AT_MOST} {remedy.catch}".strip(),
                changes_what_the_model_sees=remedy.is_noticed,
                needs_named_users=code == "not_recognised",
            )


def lines_to_move(report: Report) -> Iterator[Item]:
    """One item for each place where conversations differ ahead of text that they share."""
    by_place = defaultdict[tuple[str, str], list[Miss]](list)
    for miss in report.misses:
        if miss.behind_tokens:
            by_place[miss.topic, miss.place].append(miss)
    for (topic, place), misses in by_place.items():
        first = misses[0]
        line = next((each[2:] for each in first.diff.split("\n") if each.startswith("+")), first.diff[2:])
        if topic == "system_differs":
            title = f'Move "{shorten(line, 80)}" from {place or "its place"} of the system prompt to its end.'
            catch = f"Put a {BOUNDARY} line before it. The model reads the same words in another place."
        elif topic == "messages_differ":
            title, catch = first.fix, "The model reads the same words, in another order or in two blocks."
        else:
            title, catch = "Give every conversation the same tool definitions.", first.fix
        yield _in_the_application(
            code=topic,
            title=title,
            saves_usd=sum((miss.cost_usd or 0) * miss.behind_tokens / miss.lost_tokens for miss in misses),
            detail=f"{counted(len(misses), 'conversation')} paid for text that another had just sent: {first.detail}.",
            place=place,
            diff=first.diff,
            catch=catch,
            changes_what_the_model_sees=True,
        )


def shorter_lifetime(report: Report) -> Iterator[Item]:
    """Less than an hour of traffic says nothing of its pauses."""
    starts = [each.steps[0].started or 0 for each in report.conversations if each.steps]
    if report.pauses and asks_for_an_hour(report) and max(starts) - min(starts) > LONG:
        yield _in_the_application(
            code="shorter_lifetime",
            title="Stop asking for one-hour cache entries.",
            saves_usd=report.pauses.actual_usd - report.pauses.five_minutes_usd,
            detail=f"With {counted(report.pauses.pauses, 'pause')} of 5 minutes or more, the dearer writes do not pay.",
            catch="keepwarm keeps a lifetime that the client states, and chooses one where it states none.",
        )


def failures(report: Report, settings: Settings, *, is_acting: bool) -> Iterator[Item]:
    """Advice on requests that the API refused or keepwarm could not read. It is given though it has no saving."""
    refused = defaultdict[str, list[Miss]](list)
    for miss in report.misses:
        if miss.cause == "refused" and miss.api_reason:
            refused[miss.api_reason].append(miss)
    for topic, misses in refused.items():
        detail = f"{len(misses):,} of the requests failed, because {misses[0].detail.rstrip('.')}."
        if topic == "refused_thinking":
            catch = "Such a request is sent again without that thinking, where now it fails."
            item = setting('Set stale_thinking = "strip".', detail, catch, stale_thinking="strip")
            yield from [item] if settings.stale_thinking != "strip" else []
        elif topic != "refused_markers" or is_acting:  # Once it acts, keepwarm mends the markers.
            yield _in_the_application(code=topic, title=misses[0].fix, detail=detail)
    for warning in report.warnings:
        if warning.kind == "unread":
            yield _in_the_application(code="unread", title=warning.detail, detail=warning.fix)


def unmended(report: Report) -> Iterator[Item]:
    """A large loss that no change was found to mend. keepwarm's own choices and the holdout's misses are none."""
    misses = [miss for each in report.conversations if each.arm != "holdout" for miss in each.misses]
    misses = [miss for miss in misses if miss.cause != "rebased"]
    if (lost := cost_of(misses)) > LARGE_SHARE * (report.cost_usd or 0):
        dearest = max(misses, key=lambda miss: miss.cost_usd or 0)
        yield _in_the_application(
            code="unmended",
            title=f"Look into the cache misses, which cost {dollars(lost)}. keepwarm found no change that cures them.",
            detail=f"In the dearest, {dearest.detail}. `keepwarm explain` has a fix for each.",
            diff=dearest.diff,
        )
