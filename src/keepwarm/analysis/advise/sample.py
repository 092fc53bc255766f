"""Choosing the requests that settings are tried on, so that advice takes about as long on any amount of traffic."""

from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple

from keepwarm.analysis.explain.report import Cause, ExplainedConversation, ExplainedRequest, Report

_STRETCHES = 3
_MOST_CAUSES = 4


class Budget(NamedTuple):
    requests: int
    tokens: int

    def share(self, parts: int) -> "Budget":
        return Budget(max(1, self.requests // parts), self.tokens // parts)


THOROUGH, QUICK = Budget(1500, 15_000_000), Budget(400, 3_000_000)


class Sample(NamedTuple):
    steps: list[ExplainedRequest]
    groups: list[list[ExplainedConversation]]  # all the conversations; each group's steps stand for the whole of it
    is_whole: bool


def sample(report: Report, budget: Budget) -> Sample:
    """All the requests, or runs of neighbours from early, middle and late.

    Neighbours keep each other's cache warm and teach keepwarm its habits, so a run is never thinned out.
    """
    answered = _answered(report.conversations)
    steps = _first(answered, budget)
    if len(steps) == sum(map(len, answered)):
        return Sample(steps, [report.conversations], is_whole=True)
    if len(answered) >= _STRETCHES:
        edges = [len(answered) * number // _STRETCHES for number in range(_STRETCHES + 1)]
        stretches = (answered[start:end] for start, end in pairwise(edges))
        steps = [step for stretch in stretches for step in _first(stretch, budget.share(_STRETCHES))]
    groups, taken = _by_largest_loss(report), set(map(id, steps))
    for group in groups:
        if not any(id(step) in taken for conversation in group for step in conversation.steps):
            steps += _first(_answered(group), budget.share(_STRETCHES * len(groups)))
    return Sample(steps, groups, is_whole=False)


def _by_largest_loss(report: Report) -> list[list[ExplainedConversation]]:
    """Each group is scaled by itself, so that no large loss is left out or multiplied."""
    causes = [each.cause for each in report.causes if each.cause != "expired"][:_MOST_CAUSES]
    by_cause: defaultdict[Cause | None, list[ExplainedConversation]] = defaultdict(list)
    for conversation in report.conversations:
        losses = Counter[Cause | None]({None: 0})
        for miss in conversation.misses:
            losses[miss.cause if miss.cause in causes else None] += miss.lost_tokens
        by_cause[losses.most_common(1)[0][0]].append(conversation)
    return [*by_cause.values()]


def _answered(conversations: list[ExplainedConversation]) -> list[list[ExplainedRequest]]:
    return [[step for step in conversation.steps if step.usage] for conversation in conversations]


def _first(conversations: list[list[ExplainedRequest]], budget: Budget) -> list[ExplainedRequest]:
    taken: list[ExplainedRequest] = []
    tokens = 0
    for step in (step for steps in conversations for step in steps):
        if len(taken) >= budget.requests or tokens >= budget.tokens:
            break
        taken.append(step)
        tokens += step.usage.prompt if step.usage else 0
    return taken
