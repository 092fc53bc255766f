"""What to change next: settings and changes in the application, ranked by what they would have saved."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from keepwarm.analysis.advise.advisor import advise
from keepwarm.analysis.advise.items import Advice, Item
from keepwarm.analysis.advise.sample import QUICK, THOROUGH, Budget
from keepwarm.analysis.explain.report import Report
from keepwarm.analysis.explain.sources import Source
from keepwarm.settings import Settings

if TYPE_CHECKING:
    from keepwarm.store.ledger import Ledger

__all__ = ["NEWEST", "QUICK", "THOROUGH", "Advice", "Item", "advise", "advise_ledger"]


NEWEST = 20_000


def advise_ledger(
    ledger: "Ledger",
    settings: Settings,
    newest: int = NEWEST,
    labels: Mapping[str, str] | None = None,
    rows: Collection[int] = (),
    budget: Budget = QUICK,
) -> Advice:
    """The advice on a ledger's `newest` rows, or on the `rows` with these ids.

    It may take seconds, so call it off the path of a request or a page.
    """
    from keepwarm.analysis.explain.ledger import explain_ledger
    from keepwarm.store.queries import id_range

    after = min(rows) - 1 if rows else id_range(ledger.database)[1] - newest
    report = explain_ledger(ledger, settings.profiles, after=after).only(labels or {})
    if ours := set(rows):
        report = Report.of([each for each in report.conversations if any(step.row in ours for step in each.steps)])
    return advise([Source("ledger", report, ledger)], report, settings, budget)
