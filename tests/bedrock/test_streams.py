"""Skipping the deltas of a stream hides nothing that the engine needs."""

import json

import pytest

from keepwarm.api.bill import BillTap
from keepwarm.bedrock.replies import ConverseStream, InvokeStream
from keepwarm.bedrock.routes import ModelRoute
from keepwarm.emulator import Emulator, Reply
from tests.bedrock.support import MODEL

LONG = "Some words. " * 500
BLOCKS = [
    {"type": "thinking", "thinking": LONG},
    {"type": "redacted_thinking", "data": "aGk="},
    {"type": "text", "text": LONG},
    *({"type": "tool_use", "name": "find", "input": {"query": LONG}} for _ in range(11)),
]


@pytest.mark.parametrize("kind", [InvokeStream, ConverseStream])
def test_a_stream_tells_the_engine_what_the_whole_reply_would(kind):
    emulator, body = Emulator("bedrock-invoke"), {"messages": [{"role": "user", "content": [{"text": "Hi."}]}]}
    route = ModelRoute(MODEL, "converse-stream" if kind is ConverseStream else "invoke-with-response-stream")
    if kind is InvokeStream:
        body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 99999}
        body["messages"] = [{"role": "user", "content": "Hi."}]
    emulator.script(Reply(BLOCKS))
    sent = emulator.handle("POST", f"/model/{MODEL}/{route.operation}", {"x-api-key": "k"}, json.dumps(body).encode())
    whole, streamed = BillTap(), BillTap()
    whole.read_whole(json.dumps(emulator.requests[0].reply).encode())
    streamed.feed(events := kind(route, needs_all=False).read(sent.body))
    assert (streamed.clues, streamed.reply, streamed.stop_reason) == (whole.clues, whole.reply, "tool_use")
    assert streamed.usage["output_tokens"] == whole.usage["output_tokens"]
    assert events.count(b"event:") < len(sent.chunks) / 10


@pytest.mark.parametrize("damage", [b"\0\0\0\1 not a frame", b"\0\0\0\x14" + b"\xff" * 16])
def test_a_damaged_frame_tells_it_nothing(damage):
    assert ConverseStream(ModelRoute(MODEL, "converse-stream"), needs_all=True).read(damage) == b""
