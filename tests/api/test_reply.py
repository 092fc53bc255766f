"""What the tap learns from a reply, whole or streamed."""

import json

import pytest

from keepwarm.api.reply import ReplyTap

TEXT = {"type": "text", "text": "Hello."}


def read_whole(**message):
    tap = ReplyTap()
    tap.read_whole(json.dumps(message).encode())
    return tap


def read_stream(*events):
    tap = ReplyTap()
    for event in events:
        tap.feed(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())
    return tap


@pytest.mark.parametrize(
    ("block", "is_signed"),
    [
        ({"type": "thinking", "thinking": "", "signature": "c2ln"}, True),
        ({"type": "redacted_thinking", "data": "c2ln"}, True),
        ({"type": "thinking", "thinking": "Hm.", "signature": ""}, False),
        ({"type": "tool_use", "id": "toolu_1", "name": "look", "input": {}}, False),
    ],
)
def test_only_signed_thinking_counts(block, is_signed):
    assert read_whole(content=[block, TEXT]).has_thinking == is_signed


def test_streamed_thinking_counts_once_its_signature_has_come():
    start = {"type": "content_block_start", "content_block": {"type": "thinking", "thinking": "", "signature": ""}}
    signature = {"type": "content_block_delta", "delta": {"type": "signature_delta", "signature": "c2ln"}}
    assert not read_stream(start).has_thinking
    assert read_stream(start, signature).has_thinking
