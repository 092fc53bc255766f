"""`keepwarm usage`: the totals, grouped as asked."""

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Any, NamedTuple

from keepwarm.api.limits import DAY_SECONDS
from keepwarm.errors import KeepwarmError
from keepwarm.labels import BadLabels, read_labels, stored_labels
from keepwarm.store import spending
from keepwarm.store.base import Database
from keepwarm.store.spending import Selection
from keepwarm.store.totals import Kind, Sums

EPOCH = date(1970, 1, 1)
_FIELDS = ("day", "model", "arm", "cause")
_LABEL = "label:"  # names a label that is called like a column
_UNITS = {"m": 60, "h": 3600, "d": DAY_SECONDS, "w": 7 * DAY_SECONDS}
_LAST_MOMENT = 253_402_300_800  # the end of the year 9999
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")


class Usage(NamedTuple):
    by: list[str]
    groups: list[tuple[tuple[str | None, ...], Sums]]  # by day if that is asked for, and then the dearest first
    gaps: list[str]  # what is left out, in words

    @property
    def caveats(self) -> list[str]:
        return caveats(Sums.of(sums for _, sums in self.groups))

    def records(self) -> list[dict[str, Any]]:
        return [dict(zip(self.by, key, strict=True)) | _figures(sums) for key, sums in self.groups]

    def as_csv(self) -> str:
        writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        text.write(",".join([*self.by, *_figures(Sums())]) + "\n")
        writer.writerows(map(_inert, record.values()) for record in self.records())
        return text.getvalue()


def _figures(sums: Sums) -> dict[str, Any]:
    dollars = {
        "cost_usd": sums.known_cost_usd,
        "saved_usd": sums.known_saved_usd,
        "lost_usd": sums.known_lost_usd,
        "would_save_usd": sums.would_save_usd,
    }
    return {
        "requests": sums.requests,
        **{name: None if amount is None else round(amount, 10) + 0.0 for name, amount in dollars.items()},
        "misses": sums.misses,
        "input_tokens": int(sums.input_tokens),
        "cache_read_tokens": int(sums.read_tokens),
        "cache_write_tokens": int(sums.written_tokens),
        "output_tokens": int(sums.output_tokens),
        "failed_requests": sums.failed,
        "unpriced_requests": sums.unpriced,
        "saving_unknown_requests": sums.unestimated,
    }


def _inert(cell: Any) -> Any:
    """A spreadsheet runs text that begins like a formula, and clients choose their labels and their model's name."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def read_usage(
    database: Database, by: Sequence[str], selection: Selection, since: float | None = None, until: float | None = None
) -> Usage:
    """Of the requests that started at `since` or later, and before `until`."""
    by = [*dict.fromkeys(map(_checked, by))]
    fields = {name if name in _FIELDS else "labels" for name in by}
    found, notes = totals_between(database, selection, [*fields], since, until)
    groups = defaultdict[tuple[str | None, ...], list[Sums]](list)
    for kind, sums in found:
        groups[tuple(_value(kind, name) for name in by)].append(sums)
    summed = sorted(((key, Sums.of(parts)) for key, parts in groups.items()), key=lambda each: -each[1].cost_usd)
    if "day" in by:
        summed.sort(key=lambda each: each[0][by.index("day")] or "")
    return Usage(by, summed, notes)


def totals_between(
    database: Database, selection: Selection, fields: Sequence[str], since: float | None, until: float | None
) -> tuple[list[tuple[Kind, Sums]], list[str]]:
    """Whole days come from the totals, and parts of days from the requests. With what is left out, in words."""
    first_day = None if since is None else math.ceil(since / DAY_SECONDS)
    last_day = None if until is None else math.floor(until / DAY_SECONDS) - 1
    found = spending.daily(database, selection._replace(first_day=first_day, last_day=last_day), fields)
    notes = []
    for start, end in _parts_of_days(since, until):
        day = int(start // DAY_SECONDS)
        whole = selection._replace(first_day=day, last_day=day)
        if counted := sum(sums.requests for _, sums in spending.daily(database, whole, ())):
            found += spending.within_a_day(database, selection, start, end)
        if counted and (gone := counted - spending.requests_kept(database, whole)):
            notes.append(
                f"Of the requests of {day_name(day)}, {gone:,} were forgotten or have expired, and only its total "
                "remains. They are left out here; ask for whole days, in UTC, to count them."
            )
    return found, notes


def caveats(total: Sums) -> list[str]:
    notes = []
    if total.unpriced:
        notes.append(
            f"The dollars leave out {total.unpriced:,} of the requests, whose model has no price. "
            "Give its prices under [models] in keepwarm.toml."
        )
    if (unknown := total.unestimated - total.unpriced) > 0:
        notes.append(f"The saving on {unknown:,} of the requests is unknown, as for all that keepwarm 0.1.0 stored.")
    return notes


def _parts_of_days(since: float | None, until: float | None) -> Iterator[tuple[float, float]]:
    if since is not None and until is not None and since // DAY_SECONDS == until // DAY_SECONDS:
        yield since, until
        return
    if since is not None and since % DAY_SECONDS:
        yield since, math.ceil(since / DAY_SECONDS) * DAY_SECONDS
    if until is not None and until % DAY_SECONDS:
        yield until // DAY_SECONDS * DAY_SECONDS, until


def _checked(name: str) -> str:
    name = name.strip().lower()
    try:
        read_labels({name.removeprefix(_LABEL): "value"})
    except BadLabels as error:
        raise KeepwarmError(f"--by takes day, model, arm, cause or one label's name, and {error}.") from error
    return _LABEL + name if name in _figures(Sums()) else name


def _value(kind: Kind, name: str) -> str | None:
    if name == "day":
        return day_name(kind.day)
    return getattr(kind, name) or None if name in _FIELDS else stored_labels(kind.labels).get(name.removeprefix(_LABEL))


def day_name(day: int) -> str:
    return (EPOCH + timedelta(day)).isoformat()


def read_moment(text: str, now: float) -> float:
    """Unix time, from a date, a time in ISO 8601, an age such as 7d, or Unix time."""
    text = text.strip()
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?)([mhdw])", text):
            seconds = now - float(age[1]) * _UNITS[age[2]]
        elif re.fullmatch(r"(0|\d{9,11})(\.\d+)?", text):
            seconds = float(text)
        else:
            moment = datetime.fromisoformat(f"{text}-01" if re.fullmatch(r"\d{4}-\d\d", text) else text)
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except ValueError as error:
        raise KeepwarmError(
            f"Cannot read the time {text!r}. Write 2027-01-31, 2027-01-31T09:00+01:00 or 7d."
        ) from error
    return min(max(seconds, 0), _LAST_MOMENT)
