"""Samples of the ledger, from which an application's habits are learnt."""

from itertools import pairwise
from typing import Literal

from keepwarm.api.limits import LIFETIME_SECONDS
from keepwarm.planner.outlook import Visit
from keepwarm.store.database import Database

Whose = Literal["app", "credential"]
_EACH_STRETCH = 300
_STRETCH = f"""
    SELECT started, continued_at, depth, input_tokens + read_tokens + write_5m_tokens + write_1h_tokens FROM requests
    WHERE {{}} = ? AND started <= ? AND started > ? AND depth > 0 AND input_tokens IS NOT NULL
    ORDER BY started DESC LIMIT {_EACH_STRETCH}"""
_OLDEST_SECONDS = 14 * 86400


def sample(database: Database, by: Whose, whose: int, now: float) -> list[Visit]:
    """The newest requests of each age. A busy application's very newest are too young to show who comes back."""
    edges = [now, now - LIFETIME_SECONDS["5m"], now - LIFETIME_SECONDS["1h"], now - _OLDEST_SECONDS]
    query = " UNION ALL ".join(f"SELECT * FROM ({_STRETCH.format(by)}) AS stretch{n}" for n in range(3))
    bounds = [value for newest, oldest in pairwise(edges) for value in (whose, newest, oldest)]
    return [Visit(*row) for row in database.rows(query, bounds)]
