"""Forgetting conversations, so that their dollars stay in the totals and nothing else of them does."""

import logging
from collections.abc import Sequence

from keepwarm.analysis.spend.bookkeeper import Bookkeeper
from keepwarm.analysis.spend.counters import Counters
from keepwarm.api.profiles import Profiles
from keepwarm.errors import StoreError
from keepwarm.labels import stored_labels
from keepwarm.store import queries, retention, totals
from keepwarm.store.ledger import Ledger

log = logging.getLogger("keepwarm")


def erase(ledger: Ledger, profiles: Profiles, conversations: Sequence[str], user: str | None = None) -> int:
    """Returns how many requests they had. A label whose value is the `user`'s id loses that value."""
    database, bookkeeper = ledger.database, Bookkeeper(ledger, profiles)
    try:
        bookkeeper.catch_up()
    except StoreError as error:  # Erasing matters more.
        log.warning("The newest requests could not be added to the totals first. %s", error)
    known = queries.tool_names(database)
    count = retention.forget(database, *conversations)
    erased = known - queries.tool_names(database)

    def drop_series(counters: Counters) -> None:
        theirs = {labels for labels in counters.label_sets if user in stored_labels(labels).values()}
        counters.drop({tool for tool in counters.tools if tool[0] in erased}, theirs)

    bookkeeper.amend(drop_series)
    if user:
        totals.erase_label_value(database, user)
    return count
