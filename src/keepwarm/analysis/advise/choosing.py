"""Trying each candidate on top of those already taken, and keeping the ones that pay."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from msgspec import structs

from keepwarm.analysis.advise import stand_ins
from keepwarm.analysis.advise.candidates import candidates
from keepwarm.analysis.advise.items import Item, is_worthwhile, setting
from keepwarm.analysis.advise.sample import Budget, groups, sample
from keepwarm.analysis.advise.trials import Result, names_its_user, rehearse
from keepwarm.analysis.explain.report import Cause, ExplainedConversation, ExplainedRequest, Report
from keepwarm.analysis.explain.sources import Source
from keepwarm.analysis.rehearsal import Past
from keepwarm.api.profiles import Profiles
from keepwarm.api.usage import cost_usd
from keepwarm.settings import Settings

_NEED_A_NAME = {"volatile", "history", "instructions"}  # These keep text that may be one user's own.
_NEARLY = 0.8
_NAME_THE_USER = "Name the user in the keepwarm-user header."
_WHY_A_NAME = "Without a name, keepwarm cannot tell one person's changes from another person's request, and rebases."


class Chosen(NamedTuple):
    items: list[Item]
    left_usd: dict[Cause, float]  # what each cause would still lose
    rehearsed: int  # requests


class _Trial:
    """Samples of one source, each of which stands for the input bill of its own group of conversations."""

    def __init__(self, source: Source, settings: Settings, budget: Budget) -> None:
        self._settings = settings
        parts = groups(source.report, budget)
        self._samples = [_recall(source, settings, sample(*part)) for part in parts]
        self.past = [each for some in self._samples for each in some]
        results = [rehearse(some, settings, {}) for some in self._samples]
        bills = [_input_usd(group, settings.profiles) for group, _ in parts]
        self._scales = [
            bill / each.input_usd if each.input_usd else 0 for bill, each in zip(bills, results, strict=True)
        ]
        self.unchanged = self._scaled(results)

    def under(self, changes: Mapping[str, Any], *, named: bool) -> Result:
        return self._scaled([rehearse(some, self._settings, changes, named=named) for some in self._samples])

    def _scaled(self, results: list[Result]) -> Result:
        input_usd, lost_usd = 0.0, defaultdict[Cause, float](float)
        for scale, result in zip(self._scales, results, strict=True):
            input_usd += scale * result.input_usd
            for cause, lost in result.lost_usd.items():
                lost_usd[cause] += scale * lost
        return Result(input_usd, dict(lost_usd))


def choose(source: Source, settings: Settings, budget: Budget) -> Chosen:
    trial = _Trial(source, settings, budget)
    report, past, best = source.report, trial.past, trial.unchanged
    is_sample = 2 * len(past) < report.requests
    taken: dict[str, Any] = {}
    items: list[Item] = []
    passed_over: list[Item] = []

    def priced(item: Item, *, named: bool = False) -> tuple[Item, Result]:
        result = trial.under(taken | item.settings, named=named)
        return structs.replace(item, saves_usd=best.input_usd - result.input_usd), result

    for candidate in candidates(report, past, settings):
        is_moot = candidate.settings == {"instructions": "supersede"} and "system_changed" not in best.lost_usd
        if is_moot or candidate.settings.items() <= taken.items():
            continue
        if is_sample and "keep_alive" in candidate.settings:
            # A sample is too short for keep-alive to learn from, so the estimate from all the pauses stands.
            items += [candidate] * is_worthwhile(candidate, report)
            continue
        item, result = priced(candidate)
        if is_worthwhile(item, report):
            items.append(item)
            taken, best = taken | item.settings, result
        else:
            passed_over.append(item)
    if not all(map(names_its_user, past)):
        with_names = [priced(candidate, named=True) for candidate in _with_named_users(passed_over, taken)]
        most = max(item.saves_usd for item, _ in with_names)
        # The mildest is taken unless another saves clearly more.
        for item, result in with_names:
            if is_worthwhile(item, report) and item.saves_usd >= _NEARLY * most:
                items.append(item)
                best = result
                break
    # Filler cannot repeat every kind of change, so a cause that the rehearsal never met is not mended by that.
    unmended = _unmended_usd(report) if source.ledger else {}
    unmet = {cause: lost for cause, lost in unmended.items() if cause not in trial.unchanged.lost_usd}
    return Chosen(items, best.lost_usd | unmet, len(past))


def _would_save_usd(conversation: ExplainedConversation, step: ExplainedRequest) -> float:
    """If keepwarm acted on it. A holdout is meant to go untouched."""
    return 0 if conversation.arm in ("keepwarm", "holdout") else step.saved_usd or 0


def _unmended_usd(report: Report) -> dict[Cause, float]:
    """What each cause loses even when keepwarm acts."""
    totals = defaultdict[Cause, float](float)
    for conversation in (each for each in report.conversations if each.arm != "holdout"):
        for step in conversation.steps:
            if step.miss:
                totals[step.miss.cause] += (step.miss.cost_usd or 0) - _would_save_usd(conversation, step)
    return totals


def _input_usd(conversations: list[ExplainedConversation], profiles: Profiles) -> float:
    """The part of their bill that the cache can change, once keepwarm acts."""
    total = 0.0
    for conversation in conversations:
        for step in conversation.steps + conversation.refreshes:
            model = profiles.get(step.model).model
            if step.usage and step.cost_usd and (listed := cost_usd(step.usage, model)):
                total += step.cost_usd * (cost_usd(structs.replace(step.usage, output=0), model) or 0) / listed
                total -= _would_save_usd(conversation, step)
    return total


def _recall(source: Source, settings: Settings, steps: list[ExplainedRequest]) -> list[Past]:
    if source.ledger:
        return stand_ins.recall(steps, source.ledger, settings)
    chosen = set(map(id, steps))
    return [each for each in source.past if id(each.step) in chosen]


def _with_named_users(passed_over: list[Item], taken: dict[str, Any]) -> Iterator[Item]:
    """The name alone comes first, since the boundary line or a setting that needs it may be in use already."""
    yield structs.replace(setting(_NAME_THE_USER, _WHY_A_NAME), kind="application")
    for item in passed_over:
        if item.settings.keys() & _NEED_A_NAME - taken.keys():
            title, detail = f"{_NAME_THE_USER} Then: {item.title}", f"{item.detail} {_WHY_A_NAME}"
            yield structs.replace(item, kind="application", title=title, detail=detail)
