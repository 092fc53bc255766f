"""Inputs that `python -m bench.fuzz` found, and others of their kind."""

import json
import logging

import pytest

from keepwarm.pipeline import Call
from tests.gateway.support import HEADERS, HELLO


def tool_turn(call_id, result_id):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": call_id, "name": "t", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": result_id}]}
    return {"messages": [*HELLO["messages"], call, result]}


@pytest.mark.parametrize(
    "fields", [{"fallbacks": {"a": 1}}, {"fallbacks": [None]}, {"fallbacks": 7}, tool_turn({}, "a"), tool_turn("a", {})]
)
def test_a_malformed_request_is_the_upstreams_to_judge(make_world, caplog, fields):
    body = json.dumps(HELLO | fields).encode()
    assert make_world().pipeline.open(Call(body, HEADERS, "upstream", "anthropic")).body == body
    assert [record.message for record in caplog.records if record.levelno >= logging.ERROR] == []


def test_odd_words_from_the_upstream_are_stored_as_text(make_world, state):
    world = make_world(state=state)
    exchange = world.pipeline.open(Call(json.dumps(HELLO).encode(), HEADERS, "upstream", "anthropic"))
    exchange.status = 200
    exchange.see_body(json.dumps({"stop_reason": "a\x00\x1b", "usage": {"input_tokens": 10**30}}).encode())
    exchange.finish()
    assert [(row.status, row.stop_reason) for row in world.ledger.rows()] == [(200, "a\\x00\\x1b")]
