"""Labels say whose traffic a request is, as in `team=pay,app=support`. The label `app` names an application."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache

MAX_LABELS = 16
MAX_VALUE_LENGTH = 128
_NAME = re.compile(r"[a-z][a-z0-9_.-]{0,63}")


class BadLabels(ValueError):
    """The message names the fault."""


def read_labels(source: str | Mapping[str, str]) -> dict[str, str]:
    """Labels from a header's text or from a table, checked. Names are not case-sensitive."""
    pairs = _split(source) if isinstance(source, str) else source.items()
    labels = {name.strip().lower(): value.strip() for name, value in pairs}
    if len(labels) > MAX_LABELS:
        raise BadLabels(f"there are {len(labels)} labels, and the limit is {MAX_LABELS}")
    for name, value in labels.items():
        if not _NAME.fullmatch(name):
            raise BadLabels(f"the label name {name[:70]!r} must be a letter and then up to 63 of a-z, 0-9, _ . and -")
        if not (0 < len(value) <= MAX_VALUE_LENGTH and value.isprintable()):
            raise BadLabels(f"the label {name} needs a value of 1 to {MAX_VALUE_LENGTH} printable characters")
    return labels


def write_labels(labels: Mapping[str, str]) -> str:
    """As the ledger keeps them: a JSON object with sorted keys, or nothing."""
    return json.dumps(labels, sort_keys=True, ensure_ascii=False, separators=(",", ":")) if labels else ""


@lru_cache(4096)
def stored_labels(stored: str) -> Mapping[str, str]:
    """The reverse of `write_labels`."""
    return json.loads(stored) if stored else {}


def show_labels(labels: Mapping[str, str]) -> str:
    """As the header has them."""
    return ",".join(f"{name}={value}" for name, value in labels.items())


def _split(text: str) -> list[tuple[str, str]]:
    return [part.partition("=")[::2] for part in text.split(",") if part.strip()]
