"""Text for a terminal, a log line or a header, where what is untrusted has to be made safe."""

import re

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line, with control characters, direction overrides and lone surrogates spelled out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def counted(number: int, noun: str, plural: str = "") -> str:
    """Such as "1 miss" and "2,000 misses"."""
    plural = plural or noun + ("es" if noun.endswith("s") else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def header_safe(text: str) -> str:
    return shorten(printable(text).encode("ascii", "backslashreplace").decode(), 500).strip()
