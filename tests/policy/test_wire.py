"""What reaches the API under a policy, whichever way the client declares a tool."""

import json

import anthropic
import httpx2
import pytest

import keepwarm
from keepwarm.api.tools import tombstone
from keepwarm.emulator import Emulator
from keepwarm.settings import Settings
from keepwarm.store import versions
from keepwarm.store.database import open_database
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


def test_a_refusal_in_a_batch_is_logged_and_one_in_a_count_is_not(messages):
    def logged():
        return [(entry.name, entry.outcome) for entry in versions.history(open_database(Settings().state))]

    messages.count_tokens(model=OPUS, messages=[HELLO], tools=[SAFE, SHELL])
    assert logged() == []
    messages.batches.create(requests=[{"custom_id": name, "params": REQUEST} for name in "ab"])
    assert logged() == [("shell", "denied")]


def test_threads_are_refused(emulator, messages):
    with pytest.raises(anthropic.BadRequestError, match="thread_unsupported_request"):
        messages.create(**REQUEST, thread={"type": "create"}, betas=["message-threads-2026-08-12"])
    assert not emulator.requests


@pytest.fixture
def allowing(emulator):
    rules = [{"name": ["lookup", "tool_search", "mcp:docs"], "action": "allow"}, {"action": "deny"}]
    middleware = keepwarm.Middleware(platform="anthropic", policy={"rules": rules})
    http = httpx2.Client(transport=emulator.transport())
    return anthropic.Anthropic(http_client=http, middleware=[middleware], max_retries=0).beta.messages


def denied():
    return {entry.name for entry in versions.history(open_database(Settings().state)) if entry.outcome == "denied"}


def added(tool):
    return [HELLO, {"role": "system", "content": [{"type": "tool_addition", "tool": tool}]}]


@pytest.mark.parametrize("how", ["by reference", "inline", "declared only", "after a search"])
def test_a_stand_ins_text_gets_no_denied_name_through(emulator, allowing, how):
    stone = json.loads(tombstone("shell").definition)
    reference = {"type": "tool_reference", "name": "shell"}
    found = [{"type": "tool_reference", "tool_name": "shell"}]
    search = [
        HELLO,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "toolu_1", "name": "lookup", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": found}]},
    ]
    request = {
        "by reference": {"tools": [SAFE, stone], "messages": added(reference)},
        "inline": {"tools": [SAFE], "messages": added({"type": "tool_definition", "definition": stone})},
        "declared only": {"tools": [SAFE, stone]},
        "after a search": {"tools": [SAFE, stone], "messages": search + added(reference)[1:]},
    }[how]
    allowing.create(**REQUEST | request, betas=["inline-tools-2026-09-15"])
    sent = emulator.requests[-1].raw
    assert b"tool_addition" not in sent and (b"shell" in sent) == (how == "after a search")
    assert denied() == {"shell"}


@pytest.mark.parametrize("toolset", ["none", "declared", "inline"])
def test_a_denied_mcp_server_is_in_no_request(emulator, allowing, toolset):
    servers = [{"type": "url", "name": name, "url": f"https://{name}.example"} for name in ("docs", "evil")]
    docs, evil = ({"type": "mcp_toolset", "mcp_server_name": name} for name in ("docs", "evil"))
    request = REQUEST | {"tools": [SAFE, docs, *[evil] * (toolset == "declared")], "mcp_servers": servers}
    if toolset == "inline":
        request["messages"] = added({"type": "tool_definition", "definition": evil})
    allowing.create(**request, betas=["inline-tools-2026-09-15", "mcp-client-2026-09-15"])
    assert b"evil" not in emulator.requests[-1].raw and b"docs.example" in emulator.requests[-1].raw
    assert denied() == {"mcp:evil"}
