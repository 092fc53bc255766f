"""Choosing the requests that settings are tried on, so that advice takes about as long on any amount of traffic."""

from typing import NamedTuple

from keepwarm.analysis.explain.report import ExplainedConversation, ExplainedRequest

_STRETCHES = 3


class Budget(NamedTuple):
    requests: int
    tokens: int


THOROUGH, QUICK = Budget(1500, 15_000_000), Budget(400, 3_000_000)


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
