"""What the first page says about all conversations together, from the store's totals or from a report."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from keepwarm.analysis.explain.report import ExplainedConversation
from keepwarm.analysis.figures import money_format
from keepwarm.api.limits import DAY_SECONDS
from keepwarm.api.usage import Usage
from keepwarm.labels import stored_labels, write_labels
from keepwarm.store.spending import Spender
from keepwarm.store.totals import Kind, Sums
from keepwarm.web.chart import Chart
from keepwarm.web.misses import ShownMiss

_K = TypeVar("_K", bound=Hashable)
Cells = Sequence[tuple[Kind, Sums]]
EXAMPLES = 3  # misses shown for each cause
_ARMS = ("keepwarm", "holdout", "observe", "")
_NAMES = 4  # labels that get a table


class Blamed(NamedTuple):
    """The misses of one cause in one arm."""

    cause: str
    sums: Sums
    examples: list[ShownMiss]


class Breakdown(NamedTuple):
    name: str  # of a label, or empty for the model
    rows: list[tuple[str, Sums]]  # the dearest first


class Overview(NamedTuple):
    total: Sums
    arms: dict[str, Sums]  # The arm is empty for a source that has none.
    chart: Chart | None
    causes: dict[str, list[Blamed]]  # by arm, the dearest first
    breakdowns: list[Breakdown]

    @classmethod
    def of(cls, cells: Cells, chart: Chart | None, examples: Callable[[str, str], list[ShownMiss]]) -> "Overview":
        """`examples` takes an arm and a cause."""
        by_arm = summed((kind.arm, sums) for kind, sums in cells)
        arms = {arm: by_arm[arm] for arm in _ARMS if arm in by_arm}
        causes: dict[str, list[Blamed]] = {arm: [] for arm in arms}
        blamed = summed(((kind.arm, kind.cause), sums) for kind, sums in cells if kind.cause)
        for (arm, cause), sums in sorted(blamed.items(), key=lambda each: (-each[1].lost_usd, -each[1].lost_tokens)):
            causes[arm].append(Blamed(cause, sums, examples(arm, cause)))
        return cls(Sums.of(arms.values()), arms, chart, causes, [*_breakdowns(cells)])

    @property
    def usd(self) -> Callable[[float | None], str]:
        return money_format(self.total.cost_usd)


def summed(parts: Iterable[tuple[_K, Sums]]) -> dict[_K, Sums]:
    groups = defaultdict[_K, list[Sums]](list)
    for key, sums in parts:
        groups[key].append(sums)
    return {key: Sums.of(each) for key, each in groups.items()}


def _breakdowns(cells: Cells) -> Iterator[Breakdown]:
    labelled = [(stored_labels(text), sums) for text, sums in summed((k.labels, sums) for k, sums in cells).items()]
    covered = summed((name, sums) for labels, sums in labelled for name in labels)
    names = sorted(covered, key=lambda name: (-covered[name].requests, name))[:_NAMES]
    tables = {name: summed((labels.get(name, ""), sums) for labels, sums in labelled) for name in names}
    for name, table in [*tables.items(), ("", summed((kind.model, sums) for kind, sums in cells))]:
        if len(table) > 1:
            rows = sorted(table.items(), key=lambda each: -each[1].cost_usd)
            yield Breakdown(name, rows)


def cells_of(conversation: ExplainedConversation) -> Cells:
    """What the store's totals would hold of it."""
    arm, cells = conversation.arm or "", []
    for steps, requests in ((conversation.steps, 1), (conversation.refreshes, 0)):
        for step in steps:
            usage, miss, billed, saved = step.usage or Usage(), step.miss, bool(step.usage), step.saved_usd
            sums = Sums(
                requests,
                failed=not billed,
                billed=billed,
                unpriced=billed and step.cost_usd is None,
                unestimated=billed and saved is None,
                input_tokens=usage.input,
                read_tokens=usage.read,
                written_tokens=usage.written,
                output_tokens=usage.output,
                cost_usd=step.cost_usd or 0,
                saved_usd=(saved or 0) * (arm == "keepwarm"),
                would_save_usd=(saved or 0) * (arm != "keepwarm"),
            )
            if miss:
                sums = sums._replace(misses=1, lost_tokens=miss.lost_tokens, lost_usd=miss.cost_usd or 0)
            day, labels = int((step.started or 0) // DAY_SECONDS), write_labels(step.labels or {})
            cells.append((Kind(day, labels, step.model, arm, miss.cause if miss else ""), sums))
    return cells


def spender_of(conversation: ExplainedConversation, cells: Cells) -> Spender:
    steps = conversation.steps
    models, latest = [*dict.fromkeys(step.model for step in steps)], max([0, *(step.started or 0 for step in steps)])
    arm = conversation.arm or ("" if conversation.kind == "main" else conversation.kind)
    return Spender(
        conversation.id, latest, arm, models, write_labels(conversation.labels), Sums.of(s for _, s in cells)
    )
