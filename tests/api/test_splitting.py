"""The rule that splits a long text, over generated texts."""

import json
import random
from itertools import pairwise

import pytest

from keepwarm.api.splitting import split_block, split_offsets, split_points
from tests.support.world import MARK, MARK_1H, prose, text

BREAKS = ["\n", "\n", "\n\n", "\r\n", " \n", "\n" * 900, " " * 900 + "\n", "\t\n\u00a0\u3000\n" * 200, "\u2028", ""]
ODD_WORDS = ['"quoted"', "back\\slash", "é", "日本語", "🙂", "\x00", "\\n", ""]
SEEDS = range(40)


def generated(seed):
    choose = random.Random(seed)
    lines = [
        prose(choose.randrange(20), choose.choice([0, 2, 15, 200])) + choose.choice(ODD_WORDS) + choose.choice(BREAKS)
        for _ in range(choose.randint(25, 60))
    ]
    return choose.choice(BREAKS) + "Rules" + "".join(lines)


def blocks_of(block, markers=None):
    return [json.loads(bytes(part)) for part in split_block(json.dumps(block).encode(), markers or {})]


def parts_of(words):
    return [block["text"] for block in blocks_of(text(words))]


@pytest.mark.parametrize("seed", SEEDS)
def test_no_character_is_added_or_lost_and_no_part_is_blank(seed):
    words = generated(seed)
    parts = parts_of(words)
    assert len(parts) > 1 and "".join(parts) == words
    assert all(part.strip() for part in parts)
    assert all(part.endswith("\n") for part in parts[:-1])


@pytest.mark.parametrize("seed", SEEDS)
def test_two_texts_with_a_common_opening_have_the_same_parts_up_to_there(seed):
    words = generated(seed)
    near_a_split = [offset + step for offset in split_offsets(words)[:2] for step in (-1, 0, 1)]
    for length in [*near_a_split, random.Random(seed).randrange(len(words.rstrip()))]:
        other = words[:length] + "¶" + generated(seed + 1)
        shared = sum(offset <= length for offset in split_offsets(words))
        assert sum(offset <= length for offset in split_offsets(other)) == shared
        assert parts_of(other)[:shared] == parts_of(words)[:shared]
        ours, theirs = split_points(text(words)), split_points(text(other))
        assert ours[:shared] == theirs[:shared]
        assert not {point.key for point in ours[shared:]} & {point.key for point in theirs}


def test_the_rule_never_changes_since_thinking_is_signed_over_it():
    offsets = split_offsets(("x" * 99 + "\n") * 2000)
    assert offsets[:3] == [900, 1800, 2700]
    steps = [(start, end - start) for start, end in pairwise(offsets)]
    assert all(step == max(800, start // 40) // 100 * 100 + 100 for start, step in steps)


def test_a_text_of_megabytes_has_few_parts():
    assert 100 < len(split_offsets("a line\n" * 1_000_000)) < 300


def test_the_blocks_own_marker_stays_at_its_end():
    parts = blocks_of(text("a line\n" * 400, cache_control=MARK), {1: json.dumps(MARK_1H).encode()})
    assert [part.get("cache_control") for part in parts] == [None, MARK_1H, None, MARK]


@pytest.mark.parametrize(
    "block",
    [
        text("a line\n" * 100),
        text("one line " * 1000),
        text("a word" + " \n" * 1000),
        text("a line\n" * 400, citations=[{"type": "char_location"}]),
        {"type": "document", "text": "a line\n" * 400},
    ],
    ids=["short", "no line break", "only white space follows", "citations", "another type"],
)
def test_some_blocks_stay_whole(block):
    assert blocks_of(block) == [block] and split_points(block) == ()
