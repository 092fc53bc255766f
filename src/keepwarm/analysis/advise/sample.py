"""Choosing the requests that settings are tried on, so that advice takes about as long on any amount of traffic."""

from collections import Counter, defaultdict
from typing import NamedTuple

from keepwarm.analysis.explain.report import Cause, ExplainedConversation, ExplainedRequest, Report

_STRETCHES = 3
_MOST_CAUSES = 4


class Budget(NamedTuple):
    requests: int
    tokens: int


THOROUGH, QUICK = Budget(1500, 15_000_000), Budget(400, 3_000_000)


def groups(report: Report, budget: Budget) -> list[tuple[list[ExplainedConversation], Budget]]:
    """Traffic over the budget is sampled by what it loses most to, so that no large loss is left out or multiplied."""
    conversations = report.conversations
    steps = [step for conversation in conversations for step in conversation.steps if step.usage]
    if len(_first([steps], budget)) == len(steps):
        return [(conversations, budget)]
    # keepwarm learns how long users pause, so a group that was chosen for its expiries would teach it wrongly.
    causes = [each.cause for each in report.causes if each.cause != "expired"][:_MOST_CAUSES]
    by_cause: defaultdict[Cause | None, list[ExplainedConversation]] = defaultdict(list)
    for conversation in conversations:
        losses = Counter[Cause | None]({None: 0})
        for miss in conversation.misses:
            losses[miss.cause if miss.cause in causes else None] += miss.lost_tokens
        by_cause[losses.most_common(1)[0][0]].append(conversation)
    share = Budget(budget.requests // len(by_cause), budget.tokens // len(by_cause))
    return [(group, share) for group in by_cause.values()]


def sample(conversations: list[ExplainedConversation], budget: Budget) -> list[ExplainedRequest]:
    """All of them, or runs of neighbours from early, middle and late, since neighbours share the cache."""
    answered = [[step for step in conversation.steps if step.usage] for conversation in conversations]
    whole = _first(answered, budget)
    if len(whole) == sum(map(len, answered)) or len(answered) < _STRETCHES:
        return whole
    share = Budget(budget.requests // _STRETCHES, budget.tokens // _STRETCHES)
    edges = [len(answered) * number // _STRETCHES for number in range(_STRETCHES + 1)]
    return [step for n in range(_STRETCHES) for step in _first(answered[edges[n] : edges[n + 1]], share)]


def _first(conversations: list[list[ExplainedRequest]], budget: Budget) -> list[ExplainedRequest]:
    taken: list[ExplainedRequest] = []
    tokens = 0
    for step in (step for steps in conversations for step in steps):
        if len(taken) >= budget.requests or tokens >= budget.tokens:
            break
        taken.append(step)
        tokens += step.usage.prompt if step.usage else 0
    return taken
