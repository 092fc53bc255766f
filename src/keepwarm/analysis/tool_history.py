"""Tool history and held changes, as the command line and the pages show them."""

import difflib
import json
import unicodedata
from typing import NamedTuple

from keepwarm.policy.governor import approval_command
from keepwarm.store import versions
from keepwarm.store.database import Database
from keepwarm.store.versions import LogEntry, Version

_MAX_HELD, _MAX_LOG = 50, 200
# Letters, marks and a symbol that count as printable, but that are drawn as nothing or as a space.
_BLANK = set("\u034f\u115f\u1160\u17b4\u17b5\u2800\u3164\uffa0")


class Held(NamedTuple):
    version: Version
    diff: str
    command: str
    why: LogEntry | None


class ToolHistory(NamedTuple):
    held_count: int
    held: list[Held]
    log: list[tuple[LogEntry, str]]  # newest first, each with its diff from the version that it replaced


def read_history(database: Database) -> ToolHistory:
    held, log = versions.held(database), versions.history(database, limit=_MAX_LOG)[::-1]
    redefined = {e.digest: e for e in log if e.version > 1 and e.change != "remove"}
    diffs = {d: _diff(database, versions.find(database, e.name, e.version)) for d, e in redefined.items()}
    return ToolHistory(
        len(held),
        [
            Held(
                each,
                _diff(database, each),
                approval_command(database, each.name, each.version),
                versions.why_held(database, each.digest),
            )
            for each in held[:_MAX_HELD]
        ],
        [(entry, diffs.get(entry.digest, "") if entry.change != "remove" else "") for entry in log],
    )


def compared_with(database: Database, version: Version, app: str = "") -> Version | None:
    """What `version` would replace: itself, if it is in force and only its server's read-only hint has changed."""
    why = versions.why_held(database, version.digest) if version.status == "held" else None
    only_the_hint = why and set(why.change.split(",")) - {"declare"} == {"write"}
    return version if only_the_hint else versions.predecessor(database, version, app)


def whole_change(database: Database, before: Version | None, after: Version) -> list[str]:
    """All that an operator approves: a unified diff with nothing cut or hidden, and whether the tool now writes."""
    labels = (f"{before.name} v{before.version}" if before else "nothing", f"{after.name} v{after.version}")
    texts = _lines(database, before), _lines(database, after)
    lines = list(difflib.unified_diff(*texts, *labels, lineterm="")) or ["The definitions are the same."]
    if versions.starts_to_write(database, after.digest):
        lines.append("It was read-only, and its server now says that it writes.")
    return [line if line.isascii() and line.isprintable() else "".join(map(_visible, line)) for line in lines]


def _diff(database: Database, version: Version) -> str:
    return "\n".join(whole_change(database, compared_with(database, version), version))


def _lines(database: Database, version: Version | None) -> list[str]:
    if version is None:
        return []
    if (tool := versions.definition(database, version.digest)) is None:
        return [f"The text of version {version.version} was erased with its conversations."]
    return json.dumps(json.loads(tool.definition), indent=2, sort_keys=True, ensure_ascii=False).split("\n")


def _visible(character: str) -> str:
    """A server can hide instructions from the reviewer in characters that are not drawn."""
    is_blank = character in _BLANK or "VARIATION SELECTOR" in unicodedata.name(character, "")
    return character if character.isprintable() and not is_blank else ascii(character)[1:-1]
