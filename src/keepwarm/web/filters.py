"""The dashboard's filters, as its addresses spell them."""

import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime

from keepwarm.analysis.spend.usage import read_moment
from keepwarm.api.limits import DAY_SECONDS
from keepwarm.errors import KeepwarmError
from keepwarm.labels import BadLabels, read_labels
from keepwarm.store.spending import Selection
from keepwarm.text import printable, shorten

NAMES = ("label", "model", "arm", "cause", "from", "to")
RANGES = {"1h": "1 hour", "24h": "24 hours", "7d": "7 days", "30d": "30 days", "": "All time"}
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_AGE = re.compile(r"([\d.]+)([mhdw])")
_MOMENT = re.compile(rf"{_DATE.pattern}(?P<minute>[T ]\d\d:\d\d(?P<second>:\d\d(\.\d+)?)?(Z| UTC|[+-]\d\d:\d\d)?)?")
_UNITS = {"m": "minute", "h": "hour", "d": "day", "w": "week"}
_MOST_WORDS = 8


class BadFilter(KeepwarmError):
    """The message names the field."""


def given(query: Mapping[str, str]) -> dict[str, str]:
    """The filters that are set, to be passed on in links."""
    return {name: value for name in NAMES if (value := printable(query.get(name, "").strip()))}


def selection_of(filters: Mapping[str, str], now: float) -> Selection:
    """`from` is read like `keepwarm usage --since`. So is `to`, except that a date includes the whole of its day."""
    try:
        labels = read_labels(filters.get("label", ""))
    except BadLabels as error:
        raise BadFilter(f"In the filter, {error}. Write it as team=pay.") from error
    since, until = (_moment(filters[name], now) if name in filters else None for name in ("from", "to"))
    if until is not None and _DATE.fullmatch(filters["to"]):
        until += DAY_SECONDS
    if since is not None and until is not None and since >= until:
        raise BadFilter("The period ends before it begins. Put the earlier time under “from”.")
    selection = Selection(labels, filters.get("model", ""), filters.get("arm", ""), filters.get("cause", ""))
    return _between(selection, since, until)


def period_of(filters: Mapping[str, str]) -> str:
    """In words, for a heading."""
    since, until = filters.get("from", ""), filters.get("to", "")
    if not until and (age := _AGE.fullmatch(since)):
        return f"in the last {_UNITS[age[2]]}" if age[1] == "1" else f"in the last {age[1]} {_UNITS[age[2]]}s"
    if since and since == until:
        return f"on {since} (UTC)"
    ends = [
        f"{word} {_in_words(text)}" for word, text in (("from", since), ("to" if since else "up to", until)) if text
    ]
    has_a_date = any(text and not _AGE.fullmatch(text) for text in (since, until))
    return " ".join(ends) + " (UTC)" * has_a_date if ends else "over all time"


def ends_of(selection: Selection, now: float) -> list[float]:
    """The first and last moments of the period, for an axis. It has none in the future, or before 1970."""
    if selection.since is None:
        return []
    last = now if selection.until is None else selection.until - 0.001
    return [min(max(moment, 0), now) for moment in (selection.since, last)]


def moves_with_the_clock(filters: Mapping[str, str]) -> bool:
    return any(_AGE.fullmatch(filters.get(name, "")) for name in ("from", "to"))


def searched(selection: Selection, search: str) -> tuple[Selection, list[str]]:
    """A date or a time among the words of a search selects that day, minute or second."""
    search = printable(search)
    if found := _MOMENT.search(search):
        since = math.floor(_moment(found[0], 0))
        length = 1 if found["second"] else 60 if found["minute"] else DAY_SECONDS
        selection = _between(selection, since, since + length)
    return selection, _MOMENT.sub(" ", search).split()[:_MOST_WORDS]


def _between(selection: Selection, since: float | None, until: float | None) -> Selection:
    """Its days are those that the period touches."""
    first_day = None if since is None else int(since // DAY_SECONDS)
    last_day = None if until is None else math.ceil(until / DAY_SECONDS) - 1
    return selection._replace(first_day=first_day, last_day=last_day, since=since, until=until)


def _moment(text: str, now: float) -> float:
    """It also reads a time as the pages print it."""
    try:
        return read_moment(text.removesuffix("UTC"), now)
    except KeepwarmError as error:
        hint = "Write it as 2027-01-31, as 2027-01-31 09:00, or as an age such as 7d."
        raise BadFilter(f"{shorten(text, 40)} is not a time. {hint}") from error


def _in_words(text: str) -> str:
    if _AGE.fullmatch(text):
        return f"{text} ago"
    moment = datetime.fromtimestamp(min(_moment(text, 0), 253_402_300_799), UTC)  # Python's years end at 9999.
    return moment.strftime("%Y-%m-%d %H:%M:%S").removesuffix(" 00:00:00").removesuffix(":00")
