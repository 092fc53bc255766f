"""Text, times, token counts and the names of models, in the many ways that logs spell them."""

import re
from datetime import datetime
from functools import lru_cache
from typing import Any

from keepwarm.api.codec import hide_surrogates
from keepwarm.api.profiles import Profiles

BAD_JSON = (ValueError, RecursionError)  # what msgspec raises, bad UTF-8 included
MALFORMED_RECORD = (*BAD_JSON, LookupError, TypeError, AttributeError)
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_LOOSE_COUNT = re.compile(rb'((?:okens|_requests)"\s*:\s*)(?:"(\d+)(?:\.0+)?"|(\d+)\.0+(?![\deE]))')
_ROUTED_MODEL = re.compile(r"claude-(?:(?P<early>[\d.]+)-)?(?P<family>[a-z]+)(?:-(?P<late>[\d.]+))?(?P<rest>[^:/]*)")
_MILLISECONDS_FROM = 1e11
_LAST_SECOND = 253_402_300_799  # of the year 9999


def repaired(record: bytes) -> bytes:
    """Without what a strict parser refuses: a byte-order mark left by `cat`, bad UTF-8, half a surrogate pair."""
    record = record if record.isascii() else record.decode("utf-8-sig", "replace").encode()
    return hide_surrogates(record) if _SURROGATE.search(record) else record


def with_whole_counts(reply: bytes) -> bytes:
    """Data frames and warehouses write 12 tokens as 12.0 or "12"."""
    return _LOOSE_COUNT.sub(rb"\1\2\3", reply)


def seconds(moment: Any) -> float | None:
    """From ISO 8601, or Unix time in seconds or milliseconds. A time that cannot be read counts as none."""
    try:
        if isinstance(moment, str) and "-" in moment:
            return datetime.fromisoformat(moment).timestamp()
        value = float(moment)
    except (ValueError, TypeError, OverflowError, OSError):
        return None
    value = value / 1000 if value > _MILLISECONDS_FROM else value
    return value if 0 <= value <= _LAST_SECOND else None


@lru_cache(maxsize=256)
def known_model(name: str, profiles: Profiles) -> str:
    """The API's id for what a router calls `anthropic/claude-sonnet-4.6` or `claude-4.5-sonnet:beta`, if it has one."""
    parts = _ROUTED_MODEL.search(name)
    if not parts or profiles.get(name).known:
        return name
    version = (parts["early"] or parts["late"] or "").replace(".", "-")
    spellings = (f"claude-{parts['family']}-{version}", f"claude-{version}-{parts['family']}")
    return next((each + parts["rest"] for each in spellings if profiles.get(each + parts["rest"]).known), name)
