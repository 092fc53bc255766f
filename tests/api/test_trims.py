"""What counts as a removal or a shortening."""

import json

import pytest

from keepwarm.api.trims import is_trim
from tests.support.editors import IMAGE
from tests.support.world import MARK, prose, text

LONG = f"{prose(1, 60)} card 4111 1111 1111 1111 {prose(2, 60)}"


def result(content, **extra):
    return [{"type": "tool_result", "tool_use_id": "a", "content": content, **extra}]


def call(**arguments):
    return [{"type": "tool_use", "id": "a", "name": "write", "input": arguments}]


def cut(old, new):
    return is_trim(*(json.dumps({"role": "user", "content": content}).encode() for content in (old, new)))


NOTES = ["", "...", "[…]", "[cleared]", "(pruned)", "[Old tool result content cleared]", "<312 lines truncated>"]
NOTES += ["Output removed to save context.", "[result of search_orders omitted]", "... 20 more rows"]


@pytest.mark.parametrize("note", NOTES)
def test_a_note_in_place_of_all_or_part_is_a_cut(note):
    for new in (note, f"{LONG[:100]}{note}", f"{LONG[:103]}\n{note}\n{LONG[-90:]}", f"{note} {LONG[-100:]}"):
        assert cut(result(LONG), result(new)), new
        assert cut(LONG, [text(new, cache_control=MARK)]), new


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (result([text("page"), IMAGE]), result([text("page"), text("[image]")])),
        (result([text(LONG), IMAGE]), result("[screenshot removed]")),
        ([IMAGE, text("What is it?")], "What is it?"),
        (call(path="a", body=LONG), call(body=LONG[:50] + "...", path="a")),
        (call(path="a", body=LONG), call()),
    ],
)
def test_so_is_dropping_a_block_or_blanking_an_input(old, new):
    assert cut(old, new)
    assert not cut(new, old)


@pytest.mark.parametrize(
    "new",
    [
        "[REDACTED]",
        "***",
        "[]",
        "(no results)",
        "3 rows deleted",
        "[card number removed]",
        "[Summary: the refund was approved]",
        "Error: not found",
        LONG.replace("4111 1111 1111 1111", "[removed]"),
        LONG.replace("4111 1111 1111 1111 ", ""),
        LONG[:100] + " and it was refunded",
        LONG + ".",
    ],
)
def test_a_redaction_a_correction_or_a_summary_is_not(new):
    assert not cut(result(LONG), result(new))
    assert not cut(LONG, new)


def test_nor_is_another_call_or_outcome():
    assert not cut(call(path="a", force=True), call(path="a"))
    assert not cut(call(path="a/b"), call(path=""))
    assert not cut(result(LONG), result("[cleared]", is_error=True))
    assert not cut([text("a"), text("b")], [text("b"), text("a")])
