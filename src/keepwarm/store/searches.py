"""What deferral keeps in the ledger: a reply's hidden blocks, and the calls from which "auto" learns."""

import msgspec
from msgspec import msgpack

from keepwarm.api.limits import DAY_SECONDS
from keepwarm.errors import StoreDamaged
from keepwarm.rewrite.deferral_state import Hidden
from keepwarm.store.base import Database

# An application's favourite tools are chosen again when it has had so many conversations, and from then on once a day.
MILESTONES = (4, 16, 64, 256)
_OLDEST_DAYS = 14
_SAMPLE = 5000  # requests
_RECENT = 300  # requests
_OF_THE_APP = "FROM requests WHERE app = ? AND started >= ?"
unpack = msgpack.Decoder(tuple[Hidden, ...]).decode
_read_results = msgspec.json.Decoder(list[tuple[str, bool]]).decode

Cutoff = tuple[float, int]  # the start and the id of the first request that is too new to count


def pack(hidden: list[Hidden]) -> bytes | None:
    return msgpack.encode(hidden) if hidden else None


def keep(database: Database, request: int, hidden: list[Hidden]) -> None:
    """For a reply that is still arriving. They are in the request's own row, so they go when it does."""
    with database.transaction(checked=False) as connection:
        connection.execute("UPDATE requests SET hidden = ? WHERE id = ?", (pack(hidden), request))


def hidden_by(database: Database, request: int) -> tuple[Hidden, ...]:
    rows = database.rows("SELECT hidden FROM requests WHERE id = ? AND hidden IS NOT NULL", (request,))
    try:
        return unpack(rows[0][0]) if rows else ()
    except msgspec.DecodeError as error:
        raise StoreDamaged(error) from error


def cutoff(database: Database, app: int, now: float) -> tuple[Cutoff, bool]:
    """Where the evidence ends, which every replica agrees on, and whether that holds for the rest of the day."""
    query = f"SELECT started, id {_OF_THE_APP} AND depth = 1 ORDER BY started, id LIMIT {MILESTONES[-1]}"
    firsts = database.rows(query, (app, _oldest(now)))
    reached = max((count for count in MILESTONES if count <= len(firsts)), default=0)
    milestone = (firsts[reached - 1][0], firsts[reached - 1][1]) if reached else (0.0, 0)
    return max(milestone, (now // DAY_SECONDS * DAY_SECONDS, 0)), reached == MILESTONES[-1]


def calls_before(database: Database, app: int, end: Cutoff, now: float) -> list[tuple[str, list[str]]]:
    query = f"""SELECT conversation, results {_OF_THE_APP} AND started <= ? AND (started < ? OR id < ?) AND depth > 0
        ORDER BY started DESC, id DESC LIMIT {_SAMPLE}"""
    rows = database.rows(query, (app, _oldest(now), end[0], *end))
    return [(conversation, [name for name, _ in _read_results(results)]) for conversation, results in rows]


def has_noted(database: Database, app: int, kind: str, now: float) -> bool:
    """Whether one of the application's newest requests has a change of this kind."""
    newest = f"SELECT changes {_OF_THE_APP} ORDER BY started DESC LIMIT {_RECENT}"
    query = f"SELECT 1 FROM ({newest}) AS newest WHERE changes LIKE ? LIMIT 1"
    return bool(database.rows(query, (app, _oldest(now), f'%"kind":"{kind}"%')))


def _oldest(now: float) -> float:
    return (now // DAY_SECONDS - _OLDEST_DAYS) * DAY_SECONDS
