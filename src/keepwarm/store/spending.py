"""What `usage` and the dashboard ask of the totals. Nothing here writes."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from keepwarm.api.limits import DAY_SECONDS
from keepwarm.labels import write_labels
from keepwarm.store.base import Database
from keepwarm.store.totals import OF_A_REQUEST, Kind, Sums

Order = Literal["lost", "cost", "recent", "misses", "requests", "read"]
_BLANKS = {"day": "0"}  # for a field of Kind that is not text
_LATEST = 20_000
_SUMS = ", ".join(f"SUM({name})" for name in Sums._fields)
_OF_A_MISS = ("COUNT(request)", "COALESCE(SUM(lost_tokens), 0)", "COALESCE(SUM(lost_usd), 0)")
_SUMS_OF_REQUESTS = ", ".join([*(f"SUM({each})" for each in OF_A_REQUEST), *_OF_A_MISS])
_ORDERS: dict[Order, tuple[str, ...]] = {
    "lost": ("SUM(lost_usd)", "SUM(misses)", "SUM(cost_usd)"),
    "cost": ("SUM(cost_usd)",),
    "recent": ("MAX(latest)",),
    "misses": ("SUM(misses)", "SUM(lost_usd)"),
    "requests": ("SUM(requests)",),
    "read": ("SUM(read_tokens) / (SUM(input_tokens + read_tokens + written_tokens) + 1)",),
}


class Selection(NamedTuple):
    """Which requests a report is about. An empty field selects all."""

    labels: Mapping[str, str] = {}
    model: str = ""
    arm: str = ""
    cause: str = ""
    first_day: int | None = None
    last_day: int | None = None
    since: float | None = None  # These two divide a day, which only questions about single requests can do.
    until: float | None = None


class Spender(NamedTuple):
    """A conversation's selected requests."""

    id: str
    latest: float
    arm: str
    models: list[str]
    labels: str
    sums: Sums


def daily(database: Database, selection: Selection, by: Sequence[str] = Kind._fields) -> list[tuple[Kind, Sums]]:
    """Summed over the fields of Kind that are not in `by`, which come back empty."""
    where, values = conditions(selection)
    columns = [name if name in by else _BLANKS.get(name, "''") for name in Kind._fields]
    grouped = f"GROUP BY {', '.join(name for name in Kind._fields if name in by)}" if by else ""
    rows = database.rows(f"SELECT {', '.join(columns)}, {_SUMS} FROM daily_totals WHERE {where} {grouped}", values)
    return [(Kind(*row[:5]), Sums(*row[5:])) for row in rows if row[5] is not None]


def within_a_day(database: Database, selection: Selection, since: float, until: float) -> list[tuple[Kind, Sums]]:
    """From the requests that the ledger still has, since the totals do not divide a day."""
    where, values = conditions(selection, of_requests=True)
    query = f"""SELECT labels, model, arm, COALESCE(cause, ''), {_SUMS_OF_REQUESTS}
        FROM requests LEFT JOIN misses ON request = id
        WHERE started >= ? AND started < ? AND status IS NOT NULL AND {where} GROUP BY 1, 2, 3, 4"""
    day = int(since // DAY_SECONDS)
    return [(Kind(day, *row[:4]), Sums(*row[4:])) for row in database.rows(query, (since, until, *values))]


def by_period(database: Database, selection: Selection, since: float, seconds: int) -> list[tuple[int, Sums]]:
    """By the number of periods of that length since 1970, from the requests that the ledger still has."""
    where, values = conditions(selection, of_requests=True)
    query = f"""SELECT CAST(started AS BIGINT) / {seconds:d}, {_SUMS_OF_REQUESTS}
        FROM requests LEFT JOIN misses ON request = id WHERE started >= ? AND status IS NOT NULL
        AND {where} GROUP BY 1"""
    return [(row[0], Sums(*row[1:])) for row in database.rows(query, (since, *values))]


def requests_kept(database: Database, selection: Selection) -> int:
    """How many of the counted requests have been neither forgotten nor expired."""
    return _total(database, "SUM(requests)", *conditions(selection))


def misses_kept(database: Database, selection: Selection) -> int:
    where, values = conditions(selection, of_requests=True)
    query = f"SELECT COUNT(*) FROM misses CROSS JOIN requests WHERE id = request AND {where}"
    return database.number(query, values)


def dearest_misses(database: Database, selection: Selection, limit: int, offset: int = 0) -> list[int]:
    """Their requests. The cross join makes SQLite start from the misses, which are far fewer."""
    where, values = conditions(selection, of_requests=True)
    query = f"""SELECT request FROM misses CROSS JOIN requests WHERE id = request AND {where}
        ORDER BY lost_usd DESC, request DESC LIMIT {limit:d} OFFSET {offset:d}"""
    return database.column(query, values)


def worst(database: Database, selection: Selection, count: int) -> list[str]:
    """Conversations that lost much on one day to one cause, which is quicker to find than those that lost most."""
    where, values = _of_conversations(selection)
    query = f"SELECT conversation FROM conversation_totals WHERE misses > 0 AND {where} ORDER BY lost_usd DESC"
    return _first_distinct(database, query, values, count)


def newest(database: Database, selection: Selection, count: int) -> list[str]:
    """Among the latest requests, so that a selection of few does not make it read them all."""
    where, values = conditions(selection._replace(cause=""), of_requests=True)
    query = f"""SELECT conversation FROM requests WHERE id > (SELECT MAX(id) FROM requests) - {_LATEST} AND {where}
        ORDER BY id DESC"""
    return _first_distinct(database, query, values, count)


def _first_distinct(database: Database, query: str, values: Sequence[Any], count: int) -> list[str]:
    return [*dict.fromkeys(database.column(f"{query} LIMIT {20 * count:d}", values))][:count]


def choices(database: Database, limit: int) -> list[list[str]]:
    """The models, arms, causes and sets of labels that there are to filter by. Of too many, the most used."""
    query = "SELECT {0} FROM daily_totals WHERE {0} <> '' GROUP BY {0} ORDER BY SUM(requests) DESC LIMIT {1:d}"
    columns = ("model", "arm", "cause", "labels")
    return [sorted(database.column(query.format(column, limit))) for column in columns]


def conversations(
    database: Database,
    selection: Selection,
    words: Sequence[str],
    order: Order,
    limit: int,
    offset: int = 0,
    *,
    reverse: bool = False,
) -> tuple[int, list[Spender]]:
    """How many match, and one page of them. Each of `words` is a part of an id, model, arm or label, in any case."""
    where, values = _of_conversations(selection)
    ranking = ", ".join(f"{figure} {'ASC' if reverse else 'DESC'}" for figure in _ORDERS[order])
    for word in words:
        text = "LOWER(conversation || ' ' || model || ' ' || arm || ' ' || REPLACE(labels, '\":\"', '='))"
        where, values = f"{where} AND REPLACE({text}, LOWER(?), '') <> {text}", [*values, word]
    query = f"""SELECT conversation, COUNT(*) OVER () FROM conversation_totals WHERE {where} GROUP BY conversation
        ORDER BY {ranking}, conversation LIMIT {limit:d} OFFSET {offset:d}"""
    found = database.rows(query, values)
    count = found[0][1] if found else _total(database, "COUNT(DISTINCT conversation)", where, values)
    return count, spenders(database, selection, [name for name, _ in found])


def spenders(database: Database, selection: Selection, names: Sequence[str]) -> list[Spender]:
    """In the same order. Under a cause, they still have the sums of all their other requests."""
    where, values = conditions(selection._replace(cause=""))
    query = f"""SELECT latest, arm, model, labels, {", ".join(Sums._fields)} FROM conversation_totals
        WHERE conversation = ? AND {where} ORDER BY latest"""
    found = []
    for name in names:
        if rows := database.rows(query, (name, *values)):
            (latest, arm, _, labels), models = rows[-1][:4], [*dict.fromkeys(row[2] for row in rows)]
            found.append(Spender(name, latest, arm, models, labels, Sums.of(row[4:] for row in rows)))
    return found


def _total(database: Database, expression: str, where: str, values: Sequence[Any]) -> int:
    return database.number(f"SELECT {expression} FROM conversation_totals WHERE {where}", values)


def _of_conversations(selection: Selection) -> tuple[str, list[Any]]:
    """Their totals are by day. Where the period divides a day, a conversation needs a request in the part it covers."""
    where, values = conditions(selection)
    since, until = selection.since or 0, selection.until or 0
    if since % DAY_SECONDS:
        where, values = f"{where} AND latest >= ?", [*values, since]
    if until % DAY_SECONDS:
        last_day = int(until // DAY_SECONDS)
        active = "SELECT conversation FROM requests WHERE started >= ? AND started < ?"
        where += f" AND (day < ? OR conversation IN ({active}))"
        values += [last_day, max(since, last_day * DAY_SECONDS), until]
    return where, values


def conditions(selection: Selection, *, of_requests: bool = False) -> tuple[str, list[Any]]:
    tests: list[tuple[str, Any]] = [
        (f"{name} = ?", value) for name in ("model", "arm", "cause") if (value := getattr(selection, name))
    ]
    # Quotes within a value are escaped, so a pair cannot be found inside another. LIKE would ignore case on SQLite.
    tests += [
        ("REPLACE(labels, ?, '') <> labels", write_labels(dict([pair]))[1:-1]) for pair in selection.labels.items()
    ]
    column, scale = ("started", DAY_SECONDS) if of_requests else ("day", 1)
    if selection.first_day is not None:
        tests.append((f"{column} >= ?", selection.first_day * scale))
    if selection.last_day is not None:
        tests.append((f"{column} < ?", (selection.last_day + 1) * scale))
    if of_requests:
        moments = [("started >= ?", selection.since), ("started < ?", selection.until)]
        tests += [(test, moment) for test, moment in moments if moment is not None]
    return " AND ".join(test for test, _ in tests) or "1 = 1", [value for _, value in tests]
