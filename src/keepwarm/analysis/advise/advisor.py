"""From explained traffic to advice."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import structs

from keepwarm.analysis.advise import application, signs
from keepwarm.analysis.advise.items import LEAST_SHARE, Advice, Item, is_worthwhile
from keepwarm.analysis.advise.sample import QUICK, Budget
from keepwarm.analysis.explain.pauses import price_pauses
from keepwarm.analysis.explain.report import Cause, Report
from keepwarm.analysis.explain.sources import Source
from keepwarm.api.profiles import Profiles
from keepwarm.settings import Settings

# What keepwarm mends by default, on a model that takes tool changes.
_CARRIED: tuple[Cause, ...] = ("tool_added", "tool_removed", "tool_changed", "tool_order", "first_deferred_tool")
_TRIED_FOR: set[Cause] = {"expired", "rebased", "tool_removed", *application.MENDABLE}


class _Found(NamedTuple):
    items: list[Item]
    rehearsed: int = 0  # requests
    two_markers_usd: float | None = None


def advise(
    sources: Sequence[Source],
    whole: Report,
    settings: Settings,
    budget: Budget,
    advance: Callable[[], None] = lambda: None,
) -> Advice:
    """Each source is priced alone, since they share no cache. The same advice from several is added up.

    `advance` is called for each request that is rehearsed.
    """
    found = [_advise_on(_without_past_observing(source), settings, budget, advance) for source in sources]
    merged: dict[object, Item] = {}
    for item in (item for each in found for item in each.items):
        earlier = merged.get(key := (item.title, *item.settings.items()))
        merged[key] = structs.replace(item, saves_usd=item.saves_usd + (earlier.saves_usd if earlier else 0))
    by_markers = [each.two_markers_usd for each in found if each.two_markers_usd is not None]
    rehearsed = sum(each.rehearsed for each in found)
    return Advice.of([*merged.values()], whole, rehearsed, sum(by_markers) if by_markers else None)


def _without_past_observing(source: Source) -> Source:
    """An application that was observed, and has been acted on ever since, is judged as it runs now."""
    if source.kind != "ledger":
        return source
    last_observed: dict[str | None, float] = {}
    acted_on: dict[str | None, list[float]] = {}
    conversations = source.report.conversations
    for each in conversations:
        app, times = each.labels.get("app"), [step.started or 0 for step in each.steps]
        if each.arm == "observe":
            last_observed[app] = max([last_observed.get(app, 0), *times])
        elif each.arm == "keepwarm":
            acted_on.setdefault(app, []).extend(times)
    over = {app for app, last in last_observed.items() if min(acted_on.get(app) or [-1]) >= last}
    current = [each for each in conversations if each.arm != "observe" or each.labels.get("app") not in over]
    return source._replace(report=Report.of(current)) if over else source


def _advise_on(source: Source, settings: Settings, budget: Budget, advance: Callable[[], None]) -> _Found:
    report, settings = source.report, _in_force(source.report, settings)
    report.pauses = report.pauses or price_pauses(report.conversations, settings.profiles)
    if source.kind == "ledger" and (item := signs.unknown_upstream(report)):
        return _Found([item])
    acting = _let_keepwarm_act(source, settings.profiles)
    left = {total.cause: total.cost_usd or 0 for total in report.causes}
    items: list[Item] = []
    rehearsed = 0
    if source.kind == "transcripts":
        left = _not_carried(report, settings.profiles)
        items += [item for item in [signs.keep_alive(report)] if is_worthwhile(item, report)]
    elif _is_worth_trying(report, settings):
        # The engine is slow to import.
        from keepwarm.analysis.advise.choosing import Choice
        from keepwarm.analysis.advise.trials import Trials

        trials = Trials(source, settings, budget, advance)
        choice = Choice(report, trials, settings)
        items, left, rehearsed = choice.items, choice.left_usd, len(trials.past)
    items += signs.strip_thinking(report, settings)
    items += signs.unread(report)
    changes = [*application.lines_to_move(report), *application.remedies(report, left)]
    changes += [*signs.shorter_lifetime(report), signs.not_recognised(report)]
    items += [item for item in changes if is_worthwhile(item, report)]
    items += application.refusals(
        report, "refused_references", "refused_signature", *["refused_markers"] * (acting is None)
    )
    # No setting does anything until keepwarm acts.
    is_needed = any(item.settings or item.basis != "estimate" for item in items)
    is_needed |= any(miss.api_reason == "refused_markers" for miss in report.misses)
    if acting and (is_needed or is_worthwhile(acting, report)):
        items.insert(0, acting)
    return _Found(items or [*application.unmended(report)], rehearsed, _saved_by_two_markers(source, settings))


def _saved_by_two_markers(source: Source, settings: Settings) -> float | None:
    """None unless keepwarm saves enough to ask. Every command takes the same sample, and so gives the same figure."""
    saving = (source.report.saved_usd or 0) + (source.report.would_save_usd or 0)
    if saving <= LEAST_SHARE * (source.report.cost_usd or 0):
        return None
    from keepwarm.analysis.advise.trials import Trials

    return min(max(0, Trials(source, settings, QUICK, lambda: None).saved_by_two_markers()), saving)


def _is_worth_trying(report: Report, settings: Settings) -> bool:
    """Healthy traffic is not rehearsed, so advice on it takes no time."""
    totals = [total for total in report.causes if total.cause in _TRIED_FOR]
    lost = sum(total.cost_usd or 0 for total in totals + signs.behind_no_marker(report, *_TRIED_FOR))
    may_defer = not settings.defer and signs.has_many_tools(report)
    is_lossy = lost > LEAST_SHARE * (report.cost_usd or 0)
    return bool(report.cost_usd) and (may_defer or is_lossy or signs.may_gain_from_splits(report, settings))


def _in_force(report: Report, settings: Settings) -> Settings:
    """A ledger shows some of the settings that it was written under, which need not be this folder's."""
    from keepwarm.analysis.rehearsal import changed

    apps = {conversation.labels.get("app") for conversation in report.conversations}
    settings = settings.for_app(apps.pop()) if len(apps) == 1 else settings
    kinds = {change.kind for each in report.conversations for step in each.steps for change in step.changes}
    return changed(
        settings,
        keep_alive=settings.keep_alive or any(conversation.refreshes for conversation in report.conversations),
        history="patient" if "history_held" in kinds else settings.history,
        defer=settings.defer or ("auto" if "deferral" in kinds else ()),
    )


def _let_keepwarm_act(source: Source, profiles: Profiles) -> Item | None:
    """None if it already does. A holdout is meant to go untouched, and a subscription's requests always do."""
    report = source.report
    if source.kind == "ledger":
        observed = [conversation for conversation in report.conversations if conversation.arm == "observe"]
        observed = [conversation for conversation in observed if not conversation.is_on_a_subscription]
        if not observed:
            return None
        saving = sum(conversation.saved_usd or 0 for conversation in observed)
        title, detail = "Let keepwarm act: stop observing.", f"{len(observed):,} conversations were only observed."
        return Item(kind="setting", title=title, saves_usd=saving, detail=detail, settings={"observe": False})
    if source.kind == "requests":
        saving = sum(each.saved_usd or 0 for each in report.conversations if not each.is_on_a_subscription)
        detail = "keepwarm planned each of these requests, and priced its plan."
    else:
        lost = sum(total.cost_usd or 0 for total in report.causes)
        saving = lost - sum(_not_carried(report, profiles).values()) + signs.hour_would_save_usd(report)
        detail = f"It carries changes of tools, and chooses lifetimes. {signs.evidence(report, 'expired', *_CARRIED)}"
    return Item(
        kind="setting", title="Run behind keepwarm, as with `keepwarm run -- COMMAND`.", saves_usd=saving, detail=detail
    )


def _not_carried(report: Report, profiles: Profiles) -> dict[Cause, float]:
    """For transcripts, which hold too little of a request to rehearse it."""
    left: dict[Cause, float] = {}
    for step in (step for conversation in report.conversations for step in conversation.steps if step.miss):
        miss = step.miss
        if miss and not (miss.cause in _CARRIED and profiles.get(step.model).can.tool_changes_by_reference):
            left[miss.cause] = left.get(miss.cause, 0) + (miss.cost_usd or 0)
    return left
