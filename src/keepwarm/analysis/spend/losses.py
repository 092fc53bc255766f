"""What some requests lost, as `explain` judges it, without reading the whole of their conversations."""

import logging
from collections.abc import Collection

from keepwarm.analysis.explain.ledger import misses_among
from keepwarm.analysis.explain.misses import WORTH_A_MARKER
from keepwarm.analysis.explain.report import Miss
from keepwarm.api.profiles import Profiles
from keepwarm.errors import StoreError
from keepwarm.store import queries
from keepwarm.store.ledger import Ledger
from keepwarm.store.totals import Loss

log = logging.getLogger("keepwarm")


def losses_among(requests: Collection[int], ledger: Ledger, profiles: Profiles) -> dict[int, Loss]:
    found = misses_of(queries.worth_explaining(ledger.database, requests, WORTH_A_MARKER), ledger, profiles)
    return {request: Loss(miss.cause, miss.lost_tokens, miss.cost_usd or 0) for request, miss in found.items()}


def misses_of(requests: Collection[int], ledger: Ledger, profiles: Profiles) -> dict[int, Miss]:
    """By request. They are not numbered, since the rest of each conversation is not read."""
    try:
        return misses_among(set(requests), queries.rows_with_their_past(ledger, requests), ledger, profiles)
    except StoreError:
        raise
    except Exception:  # It must not stop the counting of dollars, or retention with it.
        log.exception("A fault in keepwarm, so some misses go uncounted. Please report it with this traceback.")
        return {}
