"""What reaches the API under a policy, whichever way the client declares a tool."""

import anthropic
import httpx2
import pytest

import keepwarm
from keepwarm.emulator import Emulator
from tests.toolbox.support import OPUS, definition

SAFE, SHELL = definition("lookup"), definition("shell", "Runs anything.")
HELLO = {"role": "user", "content": "Hello."}
REQUEST = {"model": OPUS, "max_tokens": 100, "messages": [HELLO], "tools": [SAFE, SHELL]}


@pytest.fixture
def emulator():
    return Emulator()


@pytest.fixture
def messages(emulator):
    middleware = keepwarm.Middleware(platform="anthropic", policy={"rules": [{"name": "shell", "action": "deny"}]})
    http = httpx2.Client(transport=emulator.transport())
    return anthropic.Anthropic(http_client=http, middleware=[middleware], max_retries=0).beta.messages


def test_a_denied_tool_is_in_no_request(emulator, messages):
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": SHELL}}
    inline = {"tools": [SAFE], "messages": [HELLO, {"role": "system", "content": [addition]}]}
    messages.create(**REQUEST)
    messages.create(**REQUEST | inline, betas=["inline-tools-2026-09-15"])
    messages.batches.create(requests=[{"custom_id": "a", "params": REQUEST}])
    assert len(emulator.requests) == 4
    assert all(b"lookup" in request.raw and b"Runs anything" not in request.raw for request in emulator.requests)


def test_threads_are_refused(emulator, messages):
    with pytest.raises(anthropic.BadRequestError, match="thread_unsupported_request"):
        messages.create(**REQUEST, thread={"type": "create"}, betas=["message-threads-2026-08-12"])
    assert not emulator.requests
