"""Trying each candidate on top of those already taken, and keeping the ones that pay."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import structs

from keepwarm.analysis.advise import stand_ins
from keepwarm.analysis.advise.candidates import candidates
from keepwarm.analysis.advise.items import Item, is_worthwhile
from keepwarm.analysis.advise.sample import Budget, sample
from keepwarm.analysis.advise.trials import Result, names_its_user, rehearse
from keepwarm.analysis.explain.report import Cause, Report
from keepwarm.analysis.explain.sources import Source
from keepwarm.analysis.rehearsal import Past
from keepwarm.settings import Settings

_NEED_PROOF = {"volatile", "history"}  # keepwarm applies these only to a conversation that is proven to be one user's.


class Chosen(NamedTuple):
    items: list[Item]
    left_usd: dict[Cause, float]  # what each cause would still lose
    rehearsed: int  # requests


def choose(source: Source, settings: Settings, budget: Budget, input_usd: float) -> Chosen:
    """`input_usd` is the input bill of all the traffic under `settings`. A rehearsal gives shares of it."""
    report, past = source.report, _recall(source, settings, budget)
    best = unchanged = rehearse(past, settings, {})
    scale = input_usd / best.input_usd if best.input_usd else 0
    is_sample = 2 * len(past) < report.requests
    taken: dict[str, Any] = {}
    items: list[Item] = []
    passed_over: list[Item] = []

    def priced(item: Item, *, named: bool = False) -> tuple[Item, Result]:
        result = rehearse(past, settings, taken | item.settings, named=named)
        return structs.replace(item, saves_usd=(best.input_usd - result.input_usd) * scale), result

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
    for candidate in _with_named_users(passed_over, taken) if not all(map(names_its_user, past)) else ():
        item, result = priced(candidate, named=True)
        if is_worthwhile(item, report):
            items.append(item)
            best = result
            break
    left = {cause: lost * scale for cause, lost in best.lost_usd.items()}
    if source.ledger and "history_changed" not in unchanged.lost_usd:  # Filler cannot repeat every kind of edit.
        left["history_changed"] = _unmended_edits_usd(report)
    return Chosen(items, left, len(past))


def _unmended_edits_usd(report: Report) -> float:
    total = 0.0
    for conversation in report.conversations:
        for step in conversation.steps:
            if step.miss and step.miss.cause == "history_changed":
                would_save = 0 if conversation.arm == "keepwarm" else step.saved_usd or 0
                total += max(0, (step.miss.cost_usd or 0) - would_save)
    return total


def _recall(source: Source, settings: Settings, budget: Budget) -> list[Past]:
    steps = sample(source.report.conversations, budget)
    if source.ledger:
        return stand_ins.recall(steps, source.ledger, settings)
    chosen = set(map(id, steps))
    return [each for each in source.past if id(each.step) in chosen]


def _with_named_users(passed_over: list[Item], taken: dict[str, Any]) -> Iterator[Item]:
    for item in passed_over:
        if item.settings.keys() & _NEED_PROOF - taken.keys():
            title = f"Name the user in the keepwarm-user header. Then: {item.title}"
            detail = f"{item.detail} Replies of text alone do not prove whose conversation it is."
            yield structs.replace(item, kind="application", title=title, detail=detail)
