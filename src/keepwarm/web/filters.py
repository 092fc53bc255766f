"""The dashboard's filters, as its addresses spell them."""

import re
from collections.abc import Mapping
from datetime import date

from keepwarm.analysis.spend.usage import EPOCH
from keepwarm.errors import KeepwarmError
from keepwarm.labels import BadLabels, read_labels
from keepwarm.store.spending import Selection
from keepwarm.text import printable, shorten

NAMES = ("label", "model", "arm", "cause", "from", "to")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_MOST_WORDS = 8


class BadFilter(KeepwarmError):
    """The message names the field."""


def given(query: Mapping[str, str]) -> dict[str, str]:
    """The filters that are set, to be passed on in links."""
    return {name: value for name in NAMES if (value := printable(query.get(name, "").strip()))}


def selection_of(filters: Mapping[str, str]) -> Selection:
    try:
        labels = read_labels(filters.get("label", ""))
    except BadLabels as error:
        raise BadFilter(f"In the filter, {error}. Write it as team=pay.") from error
    first, last = (_day(filters[name]) if name in filters else None for name in ("from", "to"))
    return Selection(labels, filters.get("model", ""), filters.get("arm", ""), filters.get("cause", ""), first, last)


def searched(selection: Selection, search: str) -> tuple[Selection, list[str]]:
    """A date among the words of a search selects that day."""
    words = printable(search).split()[:_MOST_WORDS]
    for day in map(_day, filter(_DATE.fullmatch, words)):
        selection = selection._replace(first_day=day, last_day=day)
    return selection, [word for word in words if not _DATE.fullmatch(word)]


def _day(text: str) -> int:
    try:
        return (date.fromisoformat(text) - EPOCH).days
    except ValueError as error:
        raise BadFilter(f"{shorten(text, 40)} is not a date. Write it as 2027-01-31.") from error
