"""Inputs that `python -m bench.fuzz` found, and others of their kind."""

import json
import logging

import pytest

from keepwarm.engine import Call
from tests.gateway.support import HEADERS, HELLO
from tests.support.paused import Paused


def tool_turn(call_id, result_id):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": call_id, "name": "t", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": result_id}]}
    return {"messages": [*HELLO["messages"], call, result]}


@pytest.mark.parametrize(
    "fields", [{"fallbacks": {"a": 1}}, {"fallbacks": [None]}, {"fallbacks": 7}, tool_turn({}, "a"), tool_turn("a", {})]
)
def test_a_malformed_request_is_the_upstreams_to_judge(make_world, caplog, fields):
    body = json.dumps(HELLO | fields).encode()
    assert Paused(make_world().engine, Call(body, HEADERS, "upstream", "anthropic")).body == body
    assert [record.message for record in caplog.records if record.levelno >= logging.ERROR] == []


@pytest.mark.parametrize("field", [b'"thinking":{"type":"\xff"}', b'"tool_choice":{"type":"\xff"}', rb'"x":"\ud9dH"'])
def test_a_body_that_is_not_json_is_passed(make_world, field):
    body = b"{%b,%b" % (field, json.dumps(HELLO).encode()[1:])
    exchange = Paused(make_world().engine, Call(body, HEADERS, "upstream", "anthropic"))
    assert (exchange.body, exchange.reason.partition(":")[0]) == (body, "unreadable body")


def test_a_marker_with_no_block_to_sit_on_is_no_cache_entry(make_world):
    engine, fields = make_world().engine, HELLO | {"cache_control": {"type": "ephemeral"}}
    messages = [{"role": "user", "content": []}, {"role": "assistant", "content": "Yes?"}, *HELLO["messages"]]
    for count, action in ((1, "new"), (3, "unchanged")):
        body = json.dumps(fields | {"messages": messages[:count]}).encode()
        assert Paused(engine, Call(body, HEADERS, "upstream", "anthropic")).action == action


def test_odd_words_from_the_upstream_are_stored_as_text(make_world, state):
    world = make_world(state=state)
    exchange = Paused(world.engine, Call(json.dumps(HELLO).encode(), HEADERS, "upstream", "anthropic"))
    exchange.answer(200, json.dumps({"stop_reason": "a\x00\x1b", "usage": {"input_tokens": 10**30}}).encode())
    assert [(row.status, row.stop_reason) for row in world.ledger.rows()] == [(200, "a\\x00\\x1b")]
