import subprocess
import sys

AGENT_TESTS = """
import asyncio
import uuid

import anthropic
import keepwarm
import pytest

TOOL = {"name": "read", "description": "Reads.", "input_schema": {"type": "object"}}


def talk(client, *changes):
    messages = []
    for change in changes:
        messages.append({"role": "user", "content": "Go on."})
        request = {"model": "claude-opus-5-5", "max_tokens": 9, "system": "Mode: A", "tools": [TOOL]} | change
        request["metadata"] = {"user_id": "ann"}
        messages.append({"role": "assistant", "content": client.messages.create(messages=messages, **request).content})


def test_steady(keepwarm_client, keepwarm_emulator):
    talk(keepwarm_client, {}, {}, {})
    talk(keepwarm_client, {"system": "Another agent."}, {"system": "Another agent."})
    assert len(keepwarm_emulator.requests) == 5


def test_fails_when_it_moves(keepwarm_client):
    talk(keepwarm_client, {}, {"system": "Mode: B"})


def test_fails_with_its_own_client(keepwarm_url):
    talk(anthropic.Anthropic(), {}, {"tools": [TOOL | {"description": "Skims."}]})


@pytest.mark.keepwarm_allow("system_changed")
def test_allowed(keepwarm_client):
    talk(keepwarm_client, {}, {"system": "Mode: B"})


LONG = "Follow the handbook with care. " * 600
MARK = {"type": "ephemeral"}


def marked(text):
    return {"system": [{"type": "text", "text": text, "cache_control": MARK}], "cache_control": MARK}


def test_shares(keepwarm_client):
    for _ in range(2):
        talk(keepwarm_client, marked(LONG), marked(LONG))


def test_fails_without_markers(keepwarm_client):
    talk(keepwarm_client, {"system": LONG}, {"system": LONG})


def test_fails_with_an_id_on_top(keepwarm_client):
    talk(keepwarm_client, *[marked(f"Session {uuid.uuid4()}\\n{LONG}")] * 2)


@pytest.mark.keepwarm_deployed
def test_fails_with_a_name_on_top(keepwarm_client):
    for name in ("Ann", "Bo"):
        talk(keepwarm_client, marked(f"Customer: {name}\\n{LONG}"))


def test_fails_on_a_refusal_that_the_agent_hides(keepwarm_client):
    with pytest.raises(anthropic.BadRequestError):
        talk(keepwarm_client, {"system": marked("Hi.")["system"] * 5})


GAINS_A_TOOL = [{"system": LONG}, *[{"system": LONG, "tools": [TOOL, TOOL | {"name": "write"}]}] * 2]


def test_middleware_of_its_own(keepwarm_url):
    client = anthropic.Anthropic(middleware=[keepwarm.Middleware()])
    talk(client, *[each | {"cache_control": MARK} for each in GAINS_A_TOOL])


@pytest.mark.keepwarm_deployed
def test_behind_the_gateway(keepwarm_url):
    talk(anthropic.Anthropic(), *[each | {"cache_control": MARK} for each in GAINS_A_TOOL])


@pytest.mark.keepwarm_deployed(volatile=["Mode: .*"])
def test_deployed_with_settings(keepwarm_client):
    talk(keepwarm_client, *[{"system": f"{LONG}\\nMode: {mode}", "cache_control": MARK} for mode in "AB"])


@pytest.mark.keepwarm_deployed
def test_fails_on_what_keepwarm_cannot_carry(keepwarm_url):
    talk(anthropic.Anthropic(), *[{"system": f"{LONG}\\nMode: {mode}", "cache_control": MARK} for mode in "AB"])


@pytest.mark.keepwarm_deployed(history="patient")
def test_cuts_that_keepwarm_makes_at_once(keepwarm_client):
    messages, request = [], {"model": "claude-opus-5-6", "max_tokens": 9, "metadata": {"user_id": "ann"}}
    for turn in range(14):
        messages.append({"role": "user", "content": f"Question {turn}. " * 200})
        reply = keepwarm_client.messages.create(messages=messages[-5:], **request, **marked(LONG))
        messages.append({"role": "assistant", "content": reply.content})


def test_async(keepwarm_async_client):
    turn = {"role": "user", "content": "Hi."}
    assert asyncio.run(keepwarm_async_client.messages.create(model="claude-opus-5-5", max_tokens=9, messages=[turn]))
"""


def test_the_fixture_fails_a_test_that_loses_the_cache(tmp_path):
    (tmp_path / "test_agent.py").write_text(AGENT_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "--strict-markers"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "7 failed, 8 passed" in output, output
    # Where CI is set, pytest repeats each message whole in its summary, so only whole lines are counted.
    lines = output.split("\n")
    assert output.count("FAILED test_agent.py::test_fails_") == lines.count("The agent lost the cache.") == 7, output
    assert {"no_marker", "prefix_not_shared", "refused"} <= {line.partition(" at ")[0] for line in lines}
    assert "system line 1 changed: Mode: B\n    - Mode: A\n    + Mode: B" in output
    assert 'tool read changed at description\n    - "Reads."\n    + "Skims."' in output


def test_the_plugin_is_light_to_import():
    code = "import sys, keepwarm.pytest_plugin; print(sorted({'anthropic', 'msgspec'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
