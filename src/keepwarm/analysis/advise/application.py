"""Changes in the application, for the losses that no setting mends."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from keepwarm.analysis.advise.items import LARGE_SHARE, Item
from keepwarm.analysis.advise.signs import counted
from keepwarm.analysis.explain.report import Cause, Miss, Report, Topic
from keepwarm.analysis.figures import dollars
from keepwarm.api.system import BOUNDARY
from keepwarm.text import shorten

_AT_MOST = "The saving is what these misses cost, so it is the most that the change can gain."
_CATCHES: dict[Cause, str] = {
    "history_changed": 'If the edits only take text out, history = "patient" does this for you.',
    "model_changed": "Staying on a dearer model can cost more than that.",
}
# What to do about a cause, and whether the model would notice. Keeping removed tools may cost more than the misses.
_REMEDIES: dict[Cause, tuple[str, bool]] = {
    "system_changed": ("Move what changes in the system prompt into a message.", True),
    "history_changed": ("Send earlier messages back as they were, and trim them seldom and all at once.", True),
    "tool_added": ("Declare every tool from the first request on, deferred if need be.", True),
    "tool_changed": ("Keep changing values out of tool definitions.", True),
    "first_deferred_tool": ("Declare one deferred tool from the first request on.", False),
    "model_changed": ("Switch models between tasks, or give the work to a subagent.", True),
    "parameter_changed": ("Keep thinking, effort, tool_choice and the output format fixed in a conversation.", True),
    "betas_changed": ("Send the same anthropic-beta values from the first request on.", False),
    "marker_changed": ("Give markers the same lifetime and scope on every request.", False),
}
MENDABLE = frozenset(_REMEDIES)


def lines_to_move(report: Report) -> Iterator[Item]:
    """One item for each place where conversations differ ahead of text that they share."""
    by_place: defaultdict[tuple[str, str], list[Miss]] = defaultdict(list)
    for miss in report.misses:
        if miss.behind_tokens:
            by_place[miss.topic, miss.place].append(miss)
    for misses in by_place.values():
        first, saving = misses[0], sum((m.cost_usd or 0) * m.behind_tokens / m.lost_tokens for m in misses)
        line = next((each[2:] for each in first.diff.split("\n") if each.startswith("+")), first.diff[2:])
        if first.topic == "system_differs":
            title = f'Move "{shorten(line, 80)}" from {first.place or "its place"} of the system prompt to its end.'
            catch = f"Put a {BOUNDARY} line before it. The model reads the same words in another place."
        elif first.topic == "messages_differ":
            title, catch = first.fix, "The model reads the same words, in another order or in two blocks."
        else:
            title, catch = "Give every conversation the same tool definitions.", first.fix
        detail = f"{len(misses):,} conversations paid for text that another had just sent: {first.detail}."
        yield _change(title, saving, detail, first.diff, catch, is_noticed=True)


def remedies(report: Report, left_usd: Mapping[Cause, float]) -> Iterator[Item]:
    """`left_usd` is what each cause would still cost once the settings are taken."""
    by_kind: defaultdict[tuple[Cause, Topic], list[Miss]] = defaultdict(list)
    for miss in (each for each in report.misses if each.cause in _REMEDIES):
        by_kind[miss.cause, miss.topic].append(miss)
    for (cause, topic), misses in by_kind.items():
        dearest, lost = misses[0], sum(miss.cost_usd or 0 for miss in misses)
        if len(misses) == 1 and not topic:  # One miss is an event, and not a habit.
            continue
        title, is_noticed = _REMEDIES[cause]
        saving, catch = min(lost, left_usd.get(cause, 0)), _CATCHES.get(cause, "")
        if topic == "edited_by_the_server":
            title, catch = dearest.fix, "What is no longer taken out has to be read instead."
        elif topic == "side_call":
            title, saving = "Keep the conversation's tools and system prompt on summary and title calls.", lost
            catch = "Put such a call's instructions in a last user message. The model may then try to call a tool."
        detail = f"{counted(len(misses), lost, cause)} In the dearest, {dearest.detail}."
        yield _change(title, saving, detail, dearest.diff, f"{_AT_MOST} {catch}".strip(), is_noticed=is_noticed)


def unmended(report: Report) -> Iterator[Item]:
    """A large loss that no change was found to mend. keepwarm's own choices and the holdout's misses are none."""
    misses = [miss for each in report.conversations if each.arm != "holdout" for miss in each.misses]
    misses = sorted((miss for miss in misses if miss.cause != "rebased"), key=lambda miss: -(miss.cost_usd or 0))
    lost = sum(miss.cost_usd or 0 for miss in misses)
    if lost > LARGE_SHARE * (report.cost_usd or 0):
        dearest = misses[0]
        title = f"Look into the cache misses, which cost {dollars(lost)}: no change that was tried recovers it."
        detail = f"In the dearest ({dearest.cause}), {dearest.detail}. {dearest.fix} `keepwarm explain` lists them all."
        yield _change(title, 0, detail, dearest.diff, "", is_noticed=False)


def refusals(report: Report, *topics: str) -> Iterator[Item]:
    for topic in topics:
        if misses := [miss for miss in report.misses if miss.api_reason == topic]:
            detail = f"{len(misses):,} of the requests failed: {misses[0].detail}"
            yield _change(misses[0].fix, 0, detail, "", "", is_noticed=False)


def _change(title: str, saving: float, detail: str, diff: str, catch: str, *, is_noticed: bool) -> Item:
    return Item(
        kind="application",
        title=title,
        saves_usd=saving,
        detail=detail,
        diff=diff,
        catch=catch,
        changes_what_the_model_sees=is_noticed,
    )
