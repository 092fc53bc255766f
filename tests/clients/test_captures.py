"""What real clients sent, replayed through the gateway."""

import json
from itertools import pairwise
from typing import NamedTuple

import httpx2
import pytest

from conftest import SHARED_DATA
from keepwarm.api.profiles import TOOL_CHANGES_BETA
from keepwarm.emulator import Emulator, Reply
from keepwarm.emulator.call import Exchange
from tests.clients.support import (
    THINKING,
    assert_faithful,
    assert_keeps_the_prefix,
    continues,
    gateway,
    loaded_tools,
    system_text,
)
from tests.emulator.test_real_traffic import echoed_reply

CAPTURES = sorted(path.stem for path in (SHARED_DATA / "captures").glob("*.jsonl")) or ["absent"]
HOP_BY_HOP = ("host", "content-length", "connection", "content-encoding", "transfer-encoding")
PARAMETERS = ("model", "thinking", "tool_choice", "output_config", "thread")
# How many requests of a capture differ from their parent in `tools` alone, so that none escapes the check.
TOOL_CHANGES = {
    "cc2.1.358-mcp-nosearch": 1,
    "langchain-dynamic": 3,
    "langchain-selector": 2,
    "langchain-toolsearch": 1,
    "litellm-midsystem": 3,
    "opencode-mcp": 3,
    "pydantic-append": 2,
    "pydantic-dynamic": 2,
    "sdk-plain": 3,
}
# Where the client rewrote its own history in front of its thinking.
OWN_STALE_THINKING = {
    "cc2.1.358-agent-hints": [33],
    "cc2.1.358-errors-gzip": [6],
    "cc2.1.85-resume-nosearch": [2, 4, 10, 12],
}


class Step(NamedTuple):
    direct: Exchange  # the client's request, as an API that lets all thinking pass takes it
    wire: Exchange
    response: httpx2.Response


def without_thinking(body, dropped):
    for message in body["messages"]:
        if isinstance(message["content"], list):
            message["content"] = [b for b in message["content"] if b.get("signature") not in dropped]
    return body


def replay(path, folder):
    """After a 400 for its thinking, the client drops that thinking for good and asks again, as Claude Code does."""
    lines = [line for line in map(json.loads, path.read_text().splitlines()) if line["method"] == "POST"]
    upstream, lenient = Emulator(), Emulator(conditional_prefix_check=False, accepts_foreign_signatures=True)
    steps, signatures, dropped, last_ids = [], {}, set(), [None, None]

    def send(http, line, body):
        headers = {name: value for name, value in line["headers"].items() if name.lower() not in HOP_BY_HOP}
        raws = []
        for last_id in last_ids:
            if body.get("thread", {}).get("type") == "continue":
                body["thread"]["previous_message_id"] = last_id
            raws.append(json.dumps(without_thinking(body, dropped)))
        for captured, signed in signatures.items():
            raws[1] = raws[1].replace(json.dumps(captured), json.dumps(signed))
        lenient.handle("POST", line["path"], headers, raws[0].encode())
        seen = len(upstream.requests)
        response = http.post(line["path"], headers=headers, content=raws[1])
        assert len(upstream.requests) > seen, response.text
        steps.append(Step(lenient.requests[-1], upstream.requests[-1], response))
        return response

    with gateway(upstream, folder) as url, httpx2.Client(base_url=url, trust_env=False, timeout=60) as http:
        for number, line in enumerate(lines):
            body = line["body"]
            later = [other["body"] for other in lines[number + 1 :] if "count_tokens" not in other["path"]]
            content = echoed_reply(body, later)
            upstream.responder = lenient.responder = lambda _, content=content: Reply(content) if content else None
            if send(http, line, body).status_code == 400 and "Invalid `signature`" in steps[-1].wire.error:
                blocks = [b for m in body["messages"] if isinstance(m["content"], list) for b in m["content"]]
                dropped |= {block["signature"] for block in blocks if block["type"] in THINKING}
                send(http, line, body)
            if reply := steps[-1].wire.reply:
                last_ids = [steps[-1].direct.reply["id"], reply["id"]]
                for captured, signed in zip(content, reply["content"], strict=False):
                    if captured["type"] == "thinking":
                        signatures[captured["signature"]] = signed["signature"]
    return steps


def parent_of(step, earlier):
    """The longest request that this one only adds to, whatever their tools and system prompts."""
    body = step.direct.body
    newest_first = earlier[::-1]
    for other in sorted(newest_first, key=lambda other: -len(other.direct.body["messages"])):
        before = other.direct.body
        if other.wire.usage and len(before["messages"]) < len(body["messages"]) and continues(body, before):
            same = all(body.get(name) == before.get(name) for name in PARAMETERS)
            if same and (step.direct.betas ^ other.direct.betas) <= {TOOL_CHANGES_BETA}:
                return other
    return None


@pytest.mark.parametrize("name", CAPTURES)
def test_a_capture_is_sent_faithfully_and_keeps_its_prefix_through_tool_changes(name, shared_data, tmp_path):
    steps = replay(shared_data / "captures" / f"{name}.jsonl", tmp_path)
    tool_changes = 0
    for number, step in enumerate(steps):
        direct, wire, response = step
        assert "fault" not in response.headers["keepwarm-reason"]
        if direct.error:
            assert wire.error == direct.error
            continue
        if wire.status == 200:
            if "previous_message_id" in wire.body.get("thread", {}):
                direct.body["thread"] = wire.body["thread"]
            assert_faithful(wire, direct)
        else:
            assert "Invalid `signature`" in wire.error
            assert number in OWN_STALE_THINKING.get(name, ())
        parent = direct.usage and parent_of(step, steps[:number])
        if parent and system_text(direct.body) == system_text(parent.direct.body):
            changed = loaded_tools(direct.body) != loaded_tools(parent.direct.body)
            if Emulator().profiles.get(direct.body["model"]).can.system_messages:
                assert_keeps_the_prefix(wire, parent.wire)
                tool_changes += changed
            else:
                assert wire.status == 200
                assert wire.usage.read >= direct.usage.read
    assert tool_changes == TOOL_CHANGES.get(name, 0)


def test_a_new_git_status_from_claude_code_keeps_the_cache(shared_data, tmp_path):
    """Each resume in the capture also rewrites the history, so its system prompts go on a history that only grows."""
    path = shared_data / "captures" / "cc2.1.85-resume-nosearch.jsonl"
    lines = [line for line in map(json.loads, path.read_text().splitlines()) if line["method"] == "POST"]
    clean, committed, edited = (line["body"] for line in lines[2:5])
    assert len({system_text(body) for body in (clean, committed, edited)}) == 3
    headers = {name: value for name, value in lines[0]["headers"].items() if name.lower() not in HOP_BY_HOP}
    upstream, messages, actions = Emulator(), [], []
    upstream.responder = lambda _: Reply.text("Done.", thinking="Hm.")
    with gateway(upstream, tmp_path) as url:
        for body in (clean, committed, edited):
            messages.append({"role": "user", "content": [{"type": "text", "text": "Go on."}]})
            request = body | {"messages": messages, "cache_control": {"type": "ephemeral"}}
            actions.append(httpx2.post(f"{url}/v1/messages", headers=headers, json=request).headers["keepwarm-action"])
            messages.append({"role": "assistant", "content": upstream.requests[-1].reply["content"]})
    assert actions == ["new", "carried", "carried"]
    first, second, third = upstream.requests
    assert_keeps_the_prefix(second, first)
    assert_keeps_the_prefix(third, second)
    said = system_text(third.body) + "".join(b.get("text", "") for m in third.body["messages"] for b in m["content"])
    assert all(line in said for line in system_text(edited).splitlines())


def test_as_captured_a_new_git_status_keeps_the_tools_and_the_system_prompt_cached(shared_data, tmp_path):
    steps = replay(shared_data / "captures" / "cc2.1.85-resume-nosearch.jsonl", tmp_path)
    steps = [step for step in steps if step.wire.status == 200]
    for before, after in pairwise(steps[2:5]):
        assert system_text(after.direct.body) != system_text(before.direct.body)
        assert system_text(after.wire.body) == system_text(before.wire.body)
        assert after.wire.usage.read > 0.9 * before.wire.usage.cached
