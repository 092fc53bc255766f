"""What past requests would cost after a change: the real engine sends them, and the cache model bills them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import structs

from keepwarm.analysis.advise import stand_ins
from keepwarm.analysis.advise.edits import edited_calls, with_two_markers
from keepwarm.analysis.advise.sample import Budget, sample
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
    """A sample of one source, rehearsed on one store, and scaled to the input bill of each group of conversations."""

    def __init__(self, source: Source, settings: Settings, budget: Budget, advance: Callable[[], None]) -> None:
        """`advance` is called for each request that is rehearsed."""
        self._settings, self._advance, self._conversations = settings, advance, source.report.conversations
        steps, self._groups, is_whole = sample(source.report, budget)
        self.past, self.is_sample = _recall(source, settings, steps), not is_whole
        self._end = max((step.started or 0 for each in self._conversations for step in each.steps), default=0)
        self._group_of = {
            id(step): number for number, group in enumerate(self._groups) for each in group for step in each.steps
        }
        self._scales: list[float] = []

    def as_it_is(self) -> Result:
        """Once keepwarm acts. It sets the scale of the other results, so it comes first."""
        reports = self._rehearse(Proposal())
        for group, report in zip(self._groups, reports, strict=True):
            to_come = sum(would_save_usd(each, step) for each in group for step in each.steps)
            self._scales.append((self._input_usd(group) - to_come) / report.cost_usd if report.cost_usd else 0)
        return self._scaled(reports)

    def under(self, proposal: Proposal) -> Result:
        return self._scaled(self._rehearse(proposal))

    def saved_by_two_markers(self) -> float:
        """Against the client's own markers, with no keepwarm in between."""
        saved = sum(each.saved_usd or 0 for each in self._conversations if each.arm == "keepwarm")
        as_sent, marked = (_direct_usd(self.past, has_two_markers=each) for each in (False, True))
        return (self._input_usd(self._conversations) + saved) * (1 - marked / as_sent) if as_sent else 0

    def _rehearse(self, proposal: Proposal) -> list[Report]:
        """Gives a report for each group."""
        followers = {each.parent: each for each in reversed(self.past)}
        calls = edited_calls(self.past, named=proposal.named, with_boundary=proposal.with_boundary)
        group_of_row: dict[int | None, int] = {}
        with temporary_store() as store:
            rehearsal = BilledRehearsal(changed(self._settings, observe=False, **proposal.settings), store)
            for each in self.past:
                if row := rehearsal.send_again(replace(each, call=calls[each]), followers.get(each)).row:
                    group_of_row[row.id] = self._group_of[id(each.step)]
                self._advance()
            # A sample ends early, but the refreshes of its last conversations would have gone on.
            rehearsal.wait_until(self._end)
            rehearsed = explain_ledger(rehearsal.engine.ledger, self._settings.profiles).conversations
        by_group: list[list[ExplainedConversation]] = [[] for _ in self._groups]
        for conversation in rehearsed:
            # The refreshes of a shared prompt are a conversation without requests, and go with the first group.
            by_group[group_of_row.get(conversation.steps[0].row, 0) if conversation.steps else 0].append(conversation)
        return [*map(Report.of, by_group)]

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
