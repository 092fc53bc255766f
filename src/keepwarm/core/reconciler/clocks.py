"""Recognising dates and clock times in a system prompt."""

import re

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|(?-i:May|MAY)|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_WEEKDAY = r"(?:(?:mon|tues|wednes|thurs|fri|satur|sun)day|mon|tues?|wed|thu(?:rs?)?|fri|sat|sun)\b\.?"
_DAY = r"(?:[0-2]?\d|3[01])(?:st|nd|rd|th)?"
_YEAR = r"(?:19|20)\d\d"
_DATE = "|".join(
    [
        rf"{_YEAR}(?P<separator>[-/.])[01]?\d(?P=separator)[0-3]?\d",
        rf"[0-3]?\d[-/.][0-3]?\d[-/.]{_YEAR}",
        r"[0-3]?\d/[0-3]?\d/\d\d",
        rf"{_YEAR}[01]\d[0-3]\dT\d{{4,6}}Z?",
        rf"{_YEAR}\s?[年년]\s?\d\d?\s?[月월]\s?\d\d?\s?[日일]",
        rf"{_MONTH}\s+{_DAY}(?![\d:])(?:,?\s+{_YEAR})?",
        rf"{_DAY}(?:\s+of)?[\s-]+{_MONTH}(?![a-z])(?:,?[\s-]+{_YEAR})?",
        rf"{_MONTH},?\s+{_YEAR}",
    ]
)
_HALF_DAY = r"\s?[ap]\.?m\b\.?"
_ZONE = r"(?:\s?(?:Z\b|(?:UTC|GMT)(?:[+-]\d\d?:?\d{0,2})?|[+-]\d\d:?\d\d|(?-i:[A-Z]{1,3}[SD]?T)\b))?"
_TIME = rf"(?:(?:[01]?\d|2[0-4]):[0-5]\d(?::[0-6]\d(?:[.,]\d+)?)?(?:{_HALF_DAY})?|1?\d{_HALF_DAY}){_ZONE}"
_MOMENT = re.compile(
    rf"(?<![0-9a-z.:/])(?<![a-z][-_])(?:{_WEEKDAY},?\s+(?:the\s+)?)?(?:(?:{_DATE})(?:T{_TIME})?|{_TIME})"
    rf"(?:,?\s+(?:on\s+|\()?{_WEEKDAY}\)?)?(?![0-9a-z]|\.\d)|(?<=[a-z]:)(?:{_YEAR}-\d\d-\d\d(?:[T ]{_TIME})?|{_TIME})",
    re.IGNORECASE,
)
_CLOCK = "\0"
# On their own, a weekday, a year and ten digits are a clock only where the words around them say so.
_LABELLED = re.compile(
    rf"((?:today is|it is|it's|day(?: of (?:the )?week)?(?: is|:))\s+){_WEEKDAY}"
    r"|((?:time|timestamp|epoch|now|unix)\b[^\d\n]{0,20})1\d{9}(?:\d{3}|\.\d+)?\b"
    rf"|({_CLOCK}\s+){_YEAR}\b",
    re.IGNORECASE,
)
_LIMIT = re.compile(
    r"\b(?:until|till|before|after|by|between|due|deadline|expires?|expiry|cutoff)(?:\s+(?:is|on|at|date))*:?\s*$",
    re.IGNORECASE,
)


def without_clocks(text: str) -> str:
    """Two texts that differ only in what time it is come out equal. A deadline is a rule, so it stays."""

    def mask(moment: re.Match[str]) -> str:
        return moment[0] if _LIMIT.search(text, max(0, moment.start() - 30), moment.start()) else _CLOCK

    return _LABELLED.sub(lambda found: (found[1] or found[2] or found[3]) + _CLOCK, _MOMENT.sub(mask, text))
