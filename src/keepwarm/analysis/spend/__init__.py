"""Who spent what: the ledger summed as it grows, for `usage`, /metrics and the dashboard."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from keepwarm import forks

if TYPE_CHECKING:
    from keepwarm.analysis.spend.bookkeeper import Bookkeeper
    from keepwarm.stage.services import Services


def counter_of(services: "Services") -> Callable[[], float]:
    """`Bookkeeper.count_some` for the background. A short program ends before it imports anything."""

    @cache
    def bookkeeper() -> "Bookkeeper":
        with forks.held_off():
            from keepwarm.analysis.spend.bookkeeper import Bookkeeper

        return Bookkeeper(services.ledger, services.settings.profiles)

    return lambda: bookkeeper().count_some()
