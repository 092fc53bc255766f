"""What to change next: settings and changes in the application, ranked by what they would have saved."""

from typing import TYPE_CHECKING

from keepwarm.analysis.advise.items import Advice, Item, is_worthwhile
from keepwarm.settings import Settings

if TYPE_CHECKING:
    from keepwarm.store.ledger import Ledger

__all__ = ["Advice", "Item", "advise_ledger"]


def advise_ledger(ledger: "Ledger", settings: Settings, newest: int = 20_000) -> Advice:
    """The advice on a ledger's `newest` rows. It may take seconds, so call it off the path of a request or a page."""
    from keepwarm.analysis.explain.ledger import explain_ledger
    from keepwarm.store.queries import id_range

    report = explain_ledger(ledger, settings.profiles, after=id_range(ledger.database)[1] - newest)
    items = []
    if is_worthwhile(saving := report.would_save_usd or 0, report):
        detail = "These requests went as they were sent."
        title = "Let keepwarm act: stop observing."
        items.append(Item(kind="setting", title=title, saves_usd=saving, detail=detail, settings={"observe": False}))
    return Advice.of(items, report)
