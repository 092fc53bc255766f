"""Telling a clock from content.

A clock is a value that moves forward, and that either directly follows a label that means the present, or has a date
and agrees with the real time of both requests in some time zone. It is midnight somewhere every hour, so a day without
a time must also stand in a sentence about the present. Every other date or number is content.
"""

import re
from datetime import UTC, datetime
from typing import NamedTuple

from dateutil import parser

from keepwarm.api.limits import DAY_SECONDS
from keepwarm.rewrite.text_diff import shared_length

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|(?-i:May|MAY)|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)(?![a-z])\.?"
)
_WEEKDAY = r"(?:(?:mon|tues|wednes|thurs|fri|satur|sun)day|mon|tue|wed|thu|fri|sat|sun)\b"
_DAY = r"(?:[0-2]?\d|3[01])(?:st|nd|rd|th)?"
_YEAR = r"(?:19|20)\d\d"
_HALF_DAY = r" ?[ap]\.?m\b\.?"
_ZONE = r"(?: ?(?:Z\b|(?:UTC|GMT)(?:[+-]\d\d?:?\d{0,2})?|[+-]\d\d:?\d\d|(?-i:[A-Z]{1,3}[SD]?T)\b))?"
_TIME = rf"(?:(?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:[.,]\d+)?)?(?:{_HALF_DAY})?|1?\d{_HALF_DAY}){_ZONE}"
_DATE = "|".join(
    [
        rf"{_YEAR}[-/.][01]?\d[-/.][0-3]?\d",
        rf"[0-3]?\d[-/.][0-3]?\d[-/.]{_YEAR}",
        r"[0-3]?\d/[0-3]?\d/\d\d",
        rf"{_YEAR}[01]\d[0-3]\dT\d{{4,6}}Z?",
        rf"{_YEAR} ?[年년] ?\d\d? ?[月월] ?\d\d? ?[日일]",
        rf"{_MONTH} +{_DAY}(?![\d:])(?:,? +{_YEAR})?",
        rf"{_DAY}(?: of)?[ -]{_MONTH}(?:,?[ -]{_YEAR})?",
        rf"{_MONTH},? {_YEAR}",
    ]
)
_JOIN = r"(?:,? +(?:at |on |the |- |\()?|T|(?<=[日일]))"
_EPOCH = r"1\d{9}(?:\d{3}|\.\d+)?"
# One moment has at most one date and one time, so that a second value on the line is judged by itself.
MOMENT = re.compile(
    rf"(?<![0-9a-z./])(?<!\d:)(?<![a-z][-_])(?:(?:{_WEEKDAY}{_JOIN})?"
    rf"(?:(?:{_DATE})(?:{_JOIN}{_WEEKDAY}\)?)?(?:{_JOIN}{_TIME}(?: {_YEAR})?)?"
    rf"|{_TIME}(?:{_JOIN}(?:{_WEEKDAY}{_JOIN})?(?:{_DATE}))?)"
    rf"(?:{_JOIN}{_WEEKDAY})?|{_WEEKDAY}|{_EPOCH})(?![0-9a-z]|\.\d)",
    re.IGNORECASE,
)
# The label must open its sentence: "the deadline for today is 17:00" says nothing of the present.
_PRESENT_LABEL = re.compile(
    r"(?:^|[\n.!?>{] ?|, ?(?=\"))[-*#\s\"'<\[(]*(?:the )?"
    r"(today(?:['\u2019]s date)?|(?:right )?now|it is (?:now|currently)"
    r"|current[ _-]?(?:utc |local )?(?:date(?:[ _/-]?(?:and |& )?time)?|time(?:stamp)?|day))"
    r"(?: \(\w+\))?(?:[*\"']*[:=>]| is:?|(?<=is now)|(?<=currently)|(?<=currentdate))[*\"'\s]*\Z",
    re.IGNORECASE,
)
# This is too loose to make a clock by itself. It matches a sentence up to its value.
_ABOUT_THE_PRESENT = re.compile(
    r"(?:^|[\n.!?;|,{])\W*(?:(?:the )?(?:date|day|weekday|month|datum|fecha|data|it is|it.s|as of)(?: is)?\W*)?\Z"
    r"|(?:(?<![a-z])(?:today|now|current|heute|hoy|hoje|oggi|aujourd|vandaag)|今天|今日|现在|現在|当前|日期|日付|오늘)"
    r"[^\n.!?;,]*\Z",
    re.IGNORECASE,
)
_LONG_WORD = re.compile(rf"\b(?!{_MONTH}|{_WEEKDAY})[a-z]{{6,}}", re.IGNORECASE)  # No moment has one.
_CJK_DATE = re.compile(r"(\d+) ?[年년] ?(\d+) ?[月월] ?(\d+) ?[日일]")

_MINUTE, _HOUR = 60, 3600
_FRACTIONAL_ZONES = (-9.5, -3.5, -2.5, 3.5, 4.5, 5.5, 5.75, 6.5, 8.75, 9.5, 10.5, 12.75, 13.75)
_ZONE_OFFSETS = [hours * _HOUR for hours in (*range(-12, 15), *_FRACTIONAL_ZONES)]
_SLACK_SECONDS = 60  # between an application's reading its clock and keepwarm's seeing the request
_REACH = 120  # characters around a difference that may belong to a moment or its label
_MAX_CLOCKS = 8


class Times(NamedTuple):
    """When the two requests were made, in Unix time."""

    before: float
    after: float


class _Reading(NamedTuple):
    """The stretch of local time that a value stands for."""

    start: float
    length: float
    period: float = 0  # A value without a date comes round again after this long.

    @property
    def is_a_bare_time(self) -> bool:
        """Every hour is now somewhere, so a whole hour or a time without a date agrees with the real time by chance."""
        has_no_date = 0 < self.period <= 7 * DAY_SECONDS
        return self.length == _HOUR or (has_no_date and self.length < DAY_SECONDS)

    def precedes(self, later: "_Reading") -> bool:
        step = later.start - self.start
        return 0 < step % self.period < self.period / 2 if self.period else step > 0

    def holds_at(self, local_time: float) -> bool:
        elapsed = local_time - self.start + _SLACK_SECONDS
        return 0 <= (elapsed % self.period if self.period else elapsed) < self.length + 2 * _SLACK_SECONDS


def ticks(old: str, new: str, times: Times) -> list[int] | None:
    """The offsets in `new` of the clocks that moved. None if the texts differ in anything else."""
    found: list[int] = []
    old_at = new_at = 0
    while old[old_at:] != new[new_at:]:
        shared = shared_length(old[old_at:], new[new_at:])
        was, now = _moment_at(old, old_at + shared), _moment_at(new, new_at + shared)
        if not (was and now) or len(found) == _MAX_CLOCKS:
            return None
        same_place = was.start() - old_at == now.start() - new_at >= 0
        if not (same_place and _is_clock(was[0], now, times)):
            return None
        found.append(now.start())
        old_at, new_at = was.end(), now.end()
    return found


def lasting_words(line: str) -> list[str]:
    """No tick changes these, so they tell most lines apart much more quickly than `ticks` does."""
    return _LONG_WORD.findall(line)


def _moment_at(text: str, offset: int) -> re.Match[str] | None:
    nearby = MOMENT.finditer(text, max(0, offset - _REACH), offset + _REACH)
    return next((moment for moment in nearby if moment.start() <= offset <= moment.end()), None)


def _is_clock(was: str, moment: re.Match[str], times: Times) -> bool:
    now, lead_up = moment[0], (moment.string, max(0, moment.start() - _REACH), moment.start())
    label = found[1] if (found := _PRESENT_LABEL.search(*lead_up)) else ""
    for day_first in (False, True):
        before, after = _read(was, times.before, day_first), _read(now, times.after, day_first)
        if not (before and after and before.period == after.period and before.precedes(after)):
            continue
        # "Today: 17:00" is an hour at which something happens today.
        if label and not (label.lower() == "today" and after.period == DAY_SECONDS):
            return True
        if after.is_a_bare_time or (after.length >= DAY_SECONDS and not _ABOUT_THE_PRESENT.search(*lead_up)):
            continue
        if any(before.holds_at(times.before + zone) and after.holds_at(times.after + zone) for zone in _ZONE_OFFSETS):
            return True
    return False


def _read(value: str, real_time: float, day_first: bool) -> _Reading | None:
    if re.fullmatch(_EPOCH, value):
        return _Reading(float(value) / (1000 if value.isdigit() and len(value) == 13 else 1), 1)
    value = _CJK_DATE.sub(r"\1-\2-\3 ", value)
    day_first = day_first and not re.search(rf"{_YEAR}[-/.\d]", value)  # A leading year is followed by the month.
    # A field that the value leaves out is taken from the default, so it comes out differently under two defaults.
    year = datetime.fromtimestamp(real_time, UTC).year
    defaults = datetime(year, 1, 1), datetime(year + 4, 3, 20, 1, 1, 1)
    try:
        one, other = (parser.parse(value, default=d, fuzzy=True, ignoretz=True, dayfirst=day_first) for d in defaults)
    except (ValueError, OverflowError):
        return None
    lengths = {"second": 1, "minute": _MINUTE, "hour": _HOUR, "day": DAY_SECONDS, "month": 31 * DAY_SECONDS}
    length = next((each for name, each in lengths.items() if getattr(one, name) == getattr(other, name)), DAY_SECONDS)
    if one.year == other.year:
        period = 0
    elif one.month == other.month:
        period = 365 * DAY_SECONDS
    else:
        period = (7 if re.search(_WEEKDAY, value, re.IGNORECASE) else 1) * DAY_SECONDS
    return _Reading(one.replace(tzinfo=UTC).timestamp(), length, period)
