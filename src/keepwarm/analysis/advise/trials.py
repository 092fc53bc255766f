"""What past requests would cost after a change: the real engine sends them, and the cache model bills them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import structs

from keepwarm.analysis.advise import stand_ins
from keepwarm.analysis.advise.edits import edited_calls, with_two_markers
from keepwarm.analysis.advise.sample import Budget, groups, sample
from keepwarm.analysis.explain.ledger import explain_ledger
from keepwarm.analysis.explain.prompts import MALFORMED
from keepwarm.analysis.explain.report import Cause, ExplainedConversation, ExplainedRequest, Report
from keepwarm.analysis.explain.sources import Source
from keepwarm.analysis.rehearsal import BilledRehearsal, Past, changed, temporary_store
from keepwarm.api.cache import PromptCache
from keepwarm.api.codec import decode
from keepwarm.api.context_edits import render_as_edited
from keepwarm.api.usage import cost_usd
from keepwarm.settings import Settings


class Proposal(NamedTuple):
    settings: Mapping[str, Any] = {}
    named: bool = False  # Each conversation names its user.
    with_boundary: bool = False  # The boundary line stands before what changes in the system prompt.


class Result(NamedTuple):
    input_usd: float
    lost_usd: dict[Cause, float]


class Trials:
    """Samples of one source, each of which stands for the input bill of its own group of conversations."""

    def __init__(self, source: Source, settings: Settings, budget: Budget, advance: Callable[[], None]) -> None:
        """`advance` is called for each request that is rehearsed."""
        self._settings, self._advance = settings, advance
        parts = groups(source.report, budget)
        steps = [sample(*part) for part in parts]
        self._groups = [group for group, _ in parts]
        self._samples = [_recall(source, settings, some) for some in steps]
        self._scales: list[float] = []
        self.past = [each for some in self._samples for each in some]
        answered = sum(bool(step.usage) for each in source.report.conversations for step in each.steps)
        self.is_sample = sum(map(len, steps)) < answered

    def as_it_is(self) -> Result:
        """Once keepwarm acts. It sets the scale of the other results, so it comes first."""
        reports = [self._rehearse(some, Proposal()) for some in self._samples]
        for group, report in zip(self._groups, reports, strict=True):
            to_come = sum(would_save_usd(each, step) for each in group for step in each.steps)
            self._scales.append((self._input_usd(group) - to_come) / report.cost_usd if report.cost_usd else 0)
        return self._scaled(reports)

    def under(self, proposal: Proposal) -> Result:
        return self._scaled([self._rehearse(some, proposal) for some in self._samples])

    def saved_by_two_markers(self) -> float:
        """Against the client's own markers, with no keepwarm in between."""
        total = 0.0
        for group, some in zip(self._groups, self._samples, strict=True):
            direct = self._input_usd(group) + sum(each.saved_usd or 0 for each in group if each.arm == "keepwarm")
            if as_sent := _direct_usd(some, has_two_markers=False):
                total += direct * (1 - _direct_usd(some, has_two_markers=True) / as_sent)
        return total

    def _rehearse(self, past: list[Past], proposal: Proposal) -> Report:
        followers = {each.parent: each for each in reversed(past)}
        calls = edited_calls(past, named=proposal.named, with_boundary=proposal.with_boundary)
        with temporary_store() as store:
            rehearsal = BilledRehearsal(changed(self._settings, observe=False, **proposal.settings), store)
            for each in past:
                rehearsal.send_again(replace(each, call=calls[each]), followers.get(each))
                self._advance()
            return explain_ledger(rehearsal.engine.ledger, self._settings.profiles)

    def _scaled(self, reports: list[Report]) -> Result:
        input_usd, lost_usd = 0.0, defaultdict[Cause, float](float)
        for scale, report in zip(self._scales, reports, strict=True):
            input_usd += scale * (report.cost_usd or 0)
            for total in report.causes:
                lost_usd[total.cause] += scale * (total.cost_usd or 0)
        return Result(input_usd, dict(lost_usd))

    def _input_usd(self, conversations: list[ExplainedConversation]) -> float:
        """The part of their bill that the cache can change."""
        total = 0.0
        for step in (step for each in conversations for step in each.steps + each.refreshes):
            model = self._settings.profiles.get(step.model).model
            if step.usage and step.cost_usd and (listed := cost_usd(step.usage, model)):
                total += step.cost_usd * (cost_usd(structs.replace(step.usage, output=0), model) or 0) / listed
        return total


def would_save_usd(conversation: ExplainedConversation, step: ExplainedRequest) -> float:
    return (step.saved_usd or 0) if conversation.awaits_keepwarm else 0


def _recall(source: Source, settings: Settings, steps: list[ExplainedRequest]) -> list[Past]:
    if source.ledger:
        return stand_ins.recall(steps, source.ledger, settings)
    chosen = set(map(id, steps))
    return [each for each in source.past if id(each.step) in chosen]


def _direct_usd(past: list[Past], *, has_two_markers: bool) -> float:
    cache, total = PromptCache(), 0.0
    for each in past:
        with suppress(*MALFORMED):
            body = decode(each.request.body)
            prompt = render_as_edited(
                with_two_markers(body) if has_two_markers else body, each.request.betas, each.profile
            )
            total += cost_usd(cache.bill(prompt, each.started), each.profile.model) or 0
    return total
