"""From explained traffic to advice."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import structs

from keepwarm.analysis.advise import estimates, signs
from keepwarm.analysis.advise.items import KEEP_ALIVE, LEAST_SHARE, Advice, Item, is_worthwhile
from keepwarm.analysis.advise.sample import QUICK, Budget
from keepwarm.analysis.explain.misses import CAUSES, TOOL_CAUSES
from keepwarm.analysis.explain.pauses import price_pauses
from keepwarm.analysis.explain.report import Cause, Report, cost_of
from keepwarm.analysis.explain.sources import Source
from keepwarm.settings import Settings
from keepwarm.text import counted

_TRIED_FOR: list[Cause] = ["expired", "rebased", "tool_removed", *filter(estimates.has_a_remedy, CAUSES)]
_RUN_BEHIND = Item(
    kind="setting",
    code="act",
    title="Run behind keepwarm, as with `keepwarm run -- COMMAND`.",
    detail="keepwarm planned each of these requests, and priced its plan.",
)


class _Found(NamedTuple):
    acting: Item | None  # the advice to let keepwarm act, unless it already does
    items: list[Item]
    left_usd: dict[Cause, float]  # what each cause would still lose after all of those
    rehearsed: int = 0  # requests
    is_sample: bool = False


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
    merged: dict[object, Item] = {}
    rehearsed, by_markers = 0, list[float]()
    for source in map(_without_past_observing, sources):
        report = source.report
        report.pauses = report.pauses or price_pauses(report.conversations, settings.profiles)
        if source.kind == "transcripts":
            found, in_force = _on_transcripts(report, settings), settings
        else:
            in_force = _in_force(report, settings)
            found = _on_requests(_without_the_holdout(source), in_force, budget, advance)
        for item in _with_estimates(found, report, in_force):
            earlier = merged.get(key := (item.title, *item.settings.items()))
            merged[key] = structs.replace(item, saves_usd=item.saves_usd + (earlier.saves_usd if earlier else 0))
        rehearsed += found.rehearsed
        by_markers += _saved_by_two_markers(source, in_force)
    items = [*merged.values()]
    if len(sources) > 1:  # What is worth having on a small source may be a trifle beside the others.
        items = [item for item in items if item.code == "act" or not item.saves_usd or is_worthwhile(item, whole)]
    return Advice.of(items, whole, rehearsed, sum(by_markers) if by_markers else None)


def _without_past_observing(source: Source) -> Source:
    """An application that was observed, and has been acted on ever since, is judged as it runs now."""
    last_observed: dict[str | None, float] = {}
    acted_on: dict[str | None, list[float]] = {}
    conversations = source.report.conversations
    for each in conversations if source.ledger else ():
        app, times = each.labels.get("app"), [step.started or 0 for step in each.steps]
        if each.arm == "observe":
            last_observed[app] = max([last_observed.get(app, 0), *times])
        elif each.arm == "keepwarm":
            acted_on.setdefault(app, []).extend(times)
    over = {app for app, last in last_observed.items() if min(acted_on.get(app) or [-1]) >= last}
    current = [each for each in conversations if each.arm != "observe" or each.labels.get("app") not in over]
    return source._replace(report=Report.of(current)) if over else source


def _without_the_holdout(source: Source) -> Source:
    """No setting applies to it, so none may be credited with its misses."""
    others = [each for each in source.report.conversations if each.arm != "holdout"]
    return source._replace(report=Report.of(others)) if len(others) < len(source.report.conversations) else source


def _in_force(report: Report, settings: Settings) -> Settings:
    """A ledger shows some of the settings that it was written under, which need not be this folder's."""
    from keepwarm.analysis.rehearsal import changed  # The engine is slow to import, and transcripts need none.

    apps = {conversation.labels.get("app") for conversation in report.conversations}
    settings = settings.for_app(apps.pop()) if len(apps) == 1 else settings
    kinds = {change.kind for each in report.conversations for step in each.steps for change in step.changes}
    return changed(
        settings,
        keep_alive=settings.keep_alive or any(conversation.refreshes for conversation in report.conversations),
        history="patient" if "history_held" in kinds else settings.history,
        defer=settings.defer or ("auto" if "deferral" in kinds else ()),
    )


def _on_requests(source: Source, settings: Settings, budget: Budget, advance: Callable[[], None]) -> _Found:
    """A ledger or a request log, which can be rehearsed."""
    from keepwarm.analysis.advise.candidates import unknown_upstream
    from keepwarm.analysis.advise.choosing import Choice
    from keepwarm.analysis.advise.trials import Trials

    report, acting = source.report, None
    if source.ledger and (item := unknown_upstream(report)):
        return _Found(None, [item], {})
    if waiting := [each for each in report.conversations if each.awaits_keepwarm]:
        acting = structs.replace(_RUN_BEHIND, saves_usd=sum(each.saved_usd or 0 for each in waiting))
    if acting and source.ledger:
        title = "Let keepwarm act: stop observing."
        detail = f"keepwarm only observed {counted(len(waiting), 'conversation')}, and priced what it would have done."
        acting = structs.replace(acting, title=title, detail=detail, settings={"observe": False})
    if not _is_worth_trying(report, settings):
        return _Found(acting, [], {total.cause: total.cost_usd or 0 for total in report.causes})
    trials = Trials(source, settings, budget, advance)
    choice = Choice(report, trials, settings)
    return _Found(acting, choice.items, choice.left_usd, len(trials.past), trials.is_sample)


def _is_worth_trying(report: Report, settings: Settings) -> bool:
    """Healthy traffic is not rehearsed, so advice on it takes no time."""
    may_defer = not settings.defer and signs.has_many_tools(report)
    is_lossy = cost_of(signs.misses_from(report, *_TRIED_FOR)) > LEAST_SHARE * (report.cost_usd or 0)
    return bool(report.cost_usd) and (may_defer or is_lossy or signs.may_gain_from_splits(report, settings))


def _on_transcripts(report: Report, settings: Settings) -> _Found:
    """They hold too little of a request to rehearse it, so the misses and the pauses have to do."""
    carried, left_usd = [], defaultdict[Cause, float](float)
    for step, miss in report.missed_steps():
        if miss.cause in TOOL_CAUSES and settings.profiles.get(step.model).can.tool_changes_by_reference:
            carried.append(miss)
        else:
            left_usd[miss.cause] += miss.cost_usd or 0
    by_lifetime = by_refreshes = 0.0
    if (pauses := report.pauses) and not signs.asks_for_an_hour(report):
        by_lifetime = max(0, pauses.actual_usd - pauses.one_hour_usd)
        by_refreshes = pauses.actual_usd - by_lifetime - pauses.keep_alive_usd
    expired = [miss for miss in report.misses if miss.cause == "expired"]
    facts = signs.evidence(carried + expired, "after a change of tools or a pause")
    acting = structs.replace(
        _RUN_BEHIND,
        saves_usd=cost_of(carried) + by_lifetime,
        detail=f"It keeps the cache when tools change, and chooses how long entries last. {facts}".strip(),
        catch="This holds for an API key. Requests made with a Claude subscription are only observed.",
    )
    keeping = structs.replace(KEEP_ALIVE, saves_usd=by_refreshes, detail=signs.evidence(expired, "after a pause"))
    return _Found(acting, [keeping] if is_worthwhile(keeping, report) else [], left_usd)


def _with_estimates(found: _Found, report: Report, settings: Settings) -> list[Item]:
    changes = [
        *estimates.lines_to_move(report),
        *estimates.remedies(report, found.left_usd, is_sample=found.is_sample),
        *estimates.shorter_lifetime(report),
    ]
    items = [*found.items, *estimates.failures(report, settings, is_acting=found.acting is None)]
    items += [item for item in changes if is_worthwhile(item, report)]
    # No setting does anything until keepwarm acts.
    is_needed = any(item.settings or item.basis in ("rehearsal", "sample") for item in items)
    is_needed |= any(miss.api_reason == "refused_markers" for miss in report.misses)
    if found.acting and (is_needed or is_worthwhile(found.acting, report)):
        items.insert(0, found.acting)
    return items or [*estimates.unmended(report)]


def _saved_by_two_markers(source: Source, settings: Settings) -> list[float]:
    """Empty unless keepwarm saves enough to ask. Every command takes the same sample, and so gives the same figure."""
    saving = (source.report.saved_usd or 0) + (source.report.would_save_usd or 0)
    if saving <= LEAST_SHARE * (source.report.cost_usd or 0):
        return []
    from keepwarm.analysis.advise.trials import Trials

    return [min(max(0, Trials(source, settings, QUICK, lambda: None).saved_by_two_markers()), saving)]
