"""Samples of the ledger, from which an application's habits are learnt."""

from itertools import pairwise
from math import inf
from typing import Literal, NamedTuple

from keepwarm.api.limits import DAY_SECONDS, LONG, SHORT
from keepwarm.cost.prices import COLD_ANYWAY
from keepwarm.cost.visits import UNMARKED_TOKENS, Visit
from keepwarm.store.database import Database

Whose = Literal["app", "credential"]
# The age at which each stretch of time begins, and how many of its requests are read.
_STRETCHES = ((0, 300), (SHORT, 300), (900, 300), (1800, 300), (LONG, 600), (3 * LONG, 2200))
_FEW = 50  # An application with fewer requests is read in one query.
_OLDEST_SECONDS = 14 * DAY_SECONDS


def _tokens(row: str) -> str:
    billed = f"{row}.input_tokens + {row}.read_tokens + {row}.write_5m_tokens + {row}.write_1h_tokens"
    return f"COALESCE({row}.tried_tokens, {billed})"


def _warm_until(row: str) -> str:
    """Outside keepwarm's own arm it is as it would have been, so that observing learns what running would."""
    has_no_entry, is_short = f"{row}.input_tokens > {UNMARKED_TOKENS}", f"{row}.write_5m_tokens > 0"
    billed = f"CASE WHEN {has_no_entry} THEN 0 WHEN {is_short} THEN {SHORT} ELSE {row}.lifetime END"
    return f"{row}.warm_at + COALESCE({row}.tried_lifetime, {billed})"


_HONOURED = f"""
    CASE WHEN r.write_1h_tokens > 0 THEN 1
    WHEN r.arm = 'keepwarm' AND r.write_5m_tokens > 0 AND r.passes IS NULL
        AND (r.lifetime = {LONG} OR (r.head_lifetime = {LONG} AND r.read_tokens = 0)) THEN 0 END"""
_LOSES_THE_ENTRY = ('"outcome":"rebased"', '"kind":"history_changed"', '"kind":"compaction"', '"kind":"model_changed"')
_IS_INTACT = " AND ".join("r.changes NOT LIKE ?" for _ in _LOSES_THE_ENTRY)
_STRETCH = f"""
    SELECT r.started, r.continued_at, r.depth, {_tokens("r")}, COALESCE(r.tried_read_tokens, r.read_tokens),
        {_warm_until("r")}, r.conversation, r.model, r.head, r.head_tokens, {_HONOURED},
        p.started, {_tokens("p")}, {_warm_until("p")},
        CASE WHEN r.changes = '[]' OR ({_IS_INTACT}) OR r.reason LIKE ? THEN 1 ELSE 0 END,
        r.cost_usd - CASE WHEN r.arm = 'keepwarm' THEN 0 ELSE COALESCE(r.saved_usd, 0) END, r.saved_usd,
        r.reread_tokens, r.app
    FROM requests r LEFT JOIN requests p ON p.id = r.parent
    WHERE r.{{}} = ? AND r.started <= ? AND r.started > ? AND r.depth > 0 AND r.input_tokens IS NOT NULL
    ORDER BY r.started DESC, r.id DESC LIMIT ?"""
_PATTERNS = (*(f"%{text}%" for text in _LOSES_THE_ENTRY), f"{COLD_ANYWAY}%")


class Sample(NamedTuple):
    visits: list[Visit]  # newest first
    unbroken: int  # No request was left out among so many of the first.


def sample(database: Database, by: Whose, whose: int, now: float) -> Sample:
    """The newest requests of each age. A busy application's very newest are too young to show who comes back."""

    def between(youngest: float, oldest: float, limit: int) -> list[Visit]:
        rows = database.rows(_STRETCH.format(by), (*_PATTERNS, whose, now - youngest, now - oldest, limit))
        return [*map(Visit._make, rows)]

    if len(visits := between(0, _OLDEST_SECONDS, _FEW)) < _FEW:
        return Sample(visits, len(visits))
    visits, unbroken = [], inf
    spare = 0  # What one stretch does not need goes to the next.
    for (youngest, limit), (oldest, _) in pairwise([*_STRETCHES, (_OLDEST_SECONDS, 0)]):
        found = between(youngest, oldest, limit + spare)
        visits += found
        spare += limit - len(found)
        if not spare:
            unbroken = min(unbroken, len(visits))
    return Sample(visits, int(min(unbroken, len(visits))))
