"""What the pages say about all conversations together, kept small enough for a million requests."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from heapq import nlargest
from typing import NamedTuple

from msgspec import Struct

from keepwarm.analysis.explain.report import ExplainedConversation, ExplainedRequest, Miss, Notice, Report, priced_total
from keepwarm.api.usage import Usage

EXAMPLES = 3  # misses shown for each cause


class Listed(Struct, gc=False):
    """A conversation, without its requests."""

    id: str
    kind: str
    arm: str | None
    model: str
    last: float
    requests: int
    usage: Usage
    cost_usd: float | None
    saved_usd: float | None
    lost_usd: float | None
    misses: tuple[Miss, ...]
    warnings: tuple[Notice, ...]
    unpriced: tuple[str, ...]  # the model of each such request

    @classmethod
    def of(cls, conversation: ExplainedConversation) -> "Listed":
        steps, misses = conversation.steps, tuple(conversation.misses)
        return cls(
            conversation.id,
            conversation.kind,
            conversation.arm,
            steps[-1].model if steps else "",
            steps[-1].started or 0 if steps else 0,
            len(steps),
            conversation.usage,
            conversation.cost_usd,
            conversation.saved_usd,
            priced_total([miss.cost_usd for miss in misses]),
            misses,
            tuple(conversation.warnings),
            tuple(conversation.unpriced),
        )


ORDERS: dict[str, Callable[[Listed], tuple[float, ...]]] = {
    "lost": lambda each: (each.lost_usd or 0, len(each.misses), each.cost_usd or 0),
    "cost": lambda each: (each.cost_usd or 0,),
    "recent": lambda each: (each.last,),
}


class Overview(NamedTuple):
    report: Report
    conversations: list[Listed]
    examples: dict[str, list[Miss]]

    @classmethod
    def of(cls, report: Report, conversations: list[Listed]) -> "Overview":
        examples: dict[str, list[Miss]] = defaultdict(list)
        for miss in report.misses:
            shown = examples[miss.cause]
            if len(shown) < EXAMPLES and all(miss.detail != other.detail for other in shown):
                shown.append(miss)
        return cls(report, conversations, examples)

    @property
    def lost_usd(self) -> float | None:
        return priced_total([cause.cost_usd for cause in self.report.causes])

    def first(self, count: int, order: str = "lost", search: str = "") -> list[Listed]:
        return nlargest(count, (each for each in self.conversations if search in each.id), key=ORDERS[order])


def summed(conversations: Iterable[Listed]) -> Overview:
    """The same totals as `explain` gives, from one stand-in conversation per arm with a step for each real one."""
    listed, arms = [*conversations], dict[str | None, ExplainedConversation]()
    for each in listed:
        arm = arms.get(each.arm) or arms.setdefault(each.arm, ExplainedConversation("", arm=each.arm))
        arm.steps += [ExplainedRequest("", None, None, None, miss) for miss in each.misses]
        arm.steps += [ExplainedRequest(model, None, Usage(), None) for model in each.unpriced]
        arm.steps.append(ExplainedRequest("", None, each.usage, each.cost_usd or 0))
        arm.warnings += each.warnings
        if each.saved_usd is not None:
            arm.saved_usd = (arm.saved_usd or 0) + each.saved_usd
    report = Report.of([*arms.values()])
    report.requests, report.conversations = sum(each.requests for each in listed), []
    report.cost_usd = report.cost_usd or (None if report.unpriced else 0)
    return Overview.of(report, listed)
