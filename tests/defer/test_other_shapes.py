"""A reply has been billed by the time it is read, so no shape of a search result may keep it from the client."""

import json
import re

import pytest

from keepwarm.api.messages import read_message
from tests.defer.support import PATTERNS, Shopper, kinds, search
from tests.support.world import text

REFERENCE = {"type": "tool_reference", "tool_name": "mcp__shop__item1"}
SHAPES = [
    [REFERENCE],
    "nothing",
    3,
    None,
    {"tool_references": 3},
    {"tool_references": ["a", {"type": "tool_reference"}]},
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=repr)
def test_the_reply_is_passed_on(worlds, monkeypatch, shape, stream):
    world = worlds(defer=PATTERNS)
    direct = world._direct

    def reshaped(*call):
        status, headers, body = direct(*call)
        pattern = rb'\{"type": ?"tool_search_tool_search_result".*?\]\}'
        body, count = re.subn(pattern, json.dumps(shape).encode(), body)
        assert count == 1
        return status, headers, body

    monkeypatch.setattr(world, "_direct", reshaped)
    shopper = Shopper(world, stream=stream, thinking=False)
    assert kinds(shopper.turn(search("item1"), text("Found.")).reply["content"]) == ["text"]


@pytest.mark.parametrize("shape", SHAPES, ids=repr)
def test_it_can_be_read_when_it_goes_back_in(shape):
    result = {"type": "tool_search_tool_result", "tool_use_id": "a", "content": shape}
    assert read_message(json.dumps({"role": "assistant", "content": [result]}).encode()).events == ()
