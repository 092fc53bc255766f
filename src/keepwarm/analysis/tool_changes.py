"""The difference between two versions of a tool, with nothing cut or hidden."""

import difflib
import json
import unicodedata

from keepwarm.api.tools import Tool
from keepwarm.store import versions
from keepwarm.store.base import Database
from keepwarm.store.versions import Version

# Letters, marks and a symbol that count as printable, but that are drawn as nothing or as a space.
_BLANK = set("\u034f\u115f\u1160\u17b4\u17b5\u2800\u3164\uffa0")


def compared_with(database: Database, version: Version, app: str = "") -> Version | None:
    """What `version` would replace: itself, if it is in force and only its server's read-only hint has changed."""
    why = versions.why_held(database, version.digest) if version.status == "held" else None
    only_the_hint = why and set(why.change.split(",")) - {"declare"} == {"write"}
    return version if only_the_hint else versions.predecessor(database, version, app)


def whole_change(database: Database, before: Version | None, after: Version) -> list[str]:
    """All that an operator approves: a unified diff with nothing cut or hidden, and whether the tool now writes."""
    labels = (f"{before.name} v{before.version}" if before else "nothing", f"{after.name} v{after.version}")
    texts = _lines(database, before), _lines(database, after)
    lines = _unified(texts, labels) or ["The definitions are the same."]
    if versions.starts_to_write(database, after.digest):
        lines.append("It was read-only, and its server now says that it writes.")
    return _with_nothing_hidden(lines)


def whole_difference(old: Tool | None, new: Tool, labels: tuple[str, str]) -> str:
    """The same for two definitions that need not be in a store."""
    return "\n".join(_with_nothing_hidden(_unified((_lines_of(old) if old else [], _lines_of(new)), labels)))


def _unified(texts: tuple[list[str], list[str]], labels: tuple[str, str]) -> list[str]:
    return [*difflib.unified_diff(*texts, *labels, lineterm="")]


def definition_lines(database: Database, version: Version) -> list[str]:
    return _with_nothing_hidden(_lines(database, version))


def _with_nothing_hidden(lines: list[str]) -> list[str]:
    return [line if line.isascii() and line.isprintable() else "".join(map(_visible, line)) for line in lines]


def _lines(database: Database, version: Version | None) -> list[str]:
    if version is None:
        return []
    if (tool := versions.definition(database, version.digest)) is None:
        return [f"The text of version {version.version} was erased with its conversations."]
    return _lines_of(tool)


def _lines_of(tool: Tool) -> list[str]:
    return json.dumps(json.loads(tool.definition), indent=2, sort_keys=True, ensure_ascii=False).split("\n")


def _visible(character: str) -> str:
    """A server can hide instructions from the reviewer in characters that are not drawn."""
    is_blank = character in _BLANK or "VARIATION SELECTOR" in unicodedata.name(character, "")
    return character if character.isprintable() and not is_blank else ascii(character)[1:-1]
