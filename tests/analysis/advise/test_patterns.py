"""The pattern must take in all that changes, for users that it has not seen too, and little else."""

import re

import pytest

from keepwarm.analysis.advise.patterns import Edit, find_patterns
from keepwarm.rewrite.clocks import Times
from keepwarm.rewrite.declared_parts import compile_patterns, outline
from tests.support.world import prose

RULES = "\n".join(f"Rule {n} (see *note*): {prose(n, 30)}." for n in range(5))
MORE = "\n".join(f"Policy {n}. {prose(-n, 30)}." for n in range(5))
LAYOUTS = {
    "a heading at the end": "{rules}\n\n## Memories [top 3]\n{items}",
    "a heading in the middle": "{rules}\n\n## Memories\n{items}\n\n## Policies\n{more}",
    "a label": "{rules}\nRelevant memories:\n{items}\n{more}",
    "tags": '{rules}\n<context user="{user}">\n{items}\n</context>\n{more}',
    "tags in a line": "{rules} <memo>{words}</memo> {more}",
    "one line": "{rules}\nCart total: {words}\n{more}",
    "the end of a long line": "{rules} You remember this: {words}",
    "no heading": "{rules}\n{items}",
    "on top": "{items}\n\n{rules}",
    "behind a name": "{rules}\nCustomer: {user}\n{items}",
    "two parts and a clock": "Today is 2027-01-{day:02}.\nMood: {words}\n{rules}\n# Notes\n{items}",
    "items that begin as a rule does": "Note: tell nobody.\n{rules}\nNote: {words}\nNote: {words}",
    "six lines": "".join(f"Gauge {name}: {{words}}\nAbout {name}: {prose(name, 150)}\n" for name in "abcdef")
    + "{rules}",
    "Windows": "{rules}\r\n# Memories\r\n{items}\r\n",
    "Chinese": "{rules}\n相关记忆\n{items}",
    "a control code": "{rules}\n\x1b[31mNotes\n{items}",
}


def prompt(layout, user, turn):
    items = ["- Always first.", *(f"- {prose((user, turn, n), 8)}" for n in range(1 + turn % 3))]
    words = prose((user, turn), 6)
    return LAYOUTS[layout].format(rules=RULES, more=MORE, user=user, items="\n".join(items), words=words, day=turn + 1)


def edits(layout, *users):
    texts = [(prompt(layout, user, turn), prompt(layout, user, turn + 1)) for user in users for turn in range(4)]
    return [Edit(old, new, Times(0, 1)) for old, new in texts]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_pattern_fits_another_user(layout):
    found = find_patterns(edits(layout, "Ann", "Bo"))
    assert found.covered == found.checked == 8
    assert find_patterns(edits(layout, "Cy"), found.patterns).checked == 0
    lasting = "".join(outline(prompt(layout, "Cy", 1), compile_patterns(found.patterns)).lasting)
    assert RULES in lasting and lasting.count("About ") == LAYOUTS[layout].count("About ")
    assert (MORE in lasting) == ("{more}" in LAYOUTS[layout])
    assert all(re.compile(pattern) and pattern.isprintable() for pattern in found.patterns)


def test_one_release_of_a_prompt_is_no_pattern():
    release = [Edit(f"{user}\n{RULES}\nBe kind.", f"{user}\n{RULES}\nBe brief.", Times(0, 1)) for user in "ABC"]
    assert find_patterns(release).patterns == ()
