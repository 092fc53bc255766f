"""What the model is told about the tools that it has to search for. Each text is stored, and never made again."""

import re
from collections import defaultdict
from collections.abc import Collection

LONGEST_LIST = 12_000  # characters
_LONGEST_NOTICE = 4_000
_FAMILY = re.compile(r".+__|[^_-]+[_-]")


def listing(names: Collection[str]) -> str:
    """The same for the same names in any order. It ends its line, since the API joins blocks with nothing."""
    return (
        "Some of your tools are not loaded yet. Find one with the tool search, by its name or by what it does, before "
        "you call it, and search before you say that you cannot do something. Do not mention the search. "
        f"A <tool-catalogue> note says when these tools change. Not loaded at the start: {_names(names, LONGEST_LIST)}."
        "\n\n"
    )


def notice(arrived: Collection[str], left: Collection[str]) -> str:
    said = [f"The tool search can now load: {_names(arrived, _LONGEST_NOTICE)}."] if arrived else []
    said += [f"No longer available: {_names(left, _LONGEST_NOTICE)}."] if left else []
    return f"<tool-catalogue>{' '.join(said)}</tool-catalogue>"


def _names(names: Collection[str], room: int) -> str:
    """Where they do not fit, the largest families go by their common beginning, and then the end is counted."""
    families = defaultdict[str, list[str]](list)
    for name in sorted(names):
        families[found[0] if (found := _FAMILY.match(name)) else name].append(name)
    entries = {family: ", ".join(members) for family, members in families.items()}
    size = sum(len(entry) + 2 for entry in entries.values())
    for family in sorted(families, key=lambda family: -len(entries[family])):
        short = f"{family}* ({len(families[family])} tools)"
        if size > room and len(short) < len(entries[family]):
            size, entries[family] = size - len(entries[family]) + len(short), short
    left_out = 0
    while size > room:
        family, entry = entries.popitem()
        size, left_out = size - len(entry) - 2, left_out + len(families[family])
    return ", ".join([*entries.values(), *([f"and {left_out} more"] if left_out else [])]) or "none"
