import subprocess
import sys

AGENT_TESTS = """
import asyncio

import anthropic
import pytest

TOOL = {"name": "read", "description": "Reads.", "input_schema": {"type": "object"}}


def talk(client, *changes):
    messages = []
    for change in changes:
        messages.append({"role": "user", "content": "Go on."})
        request = {"model": "claude-opus-5-5", "max_tokens": 9, "system": "Mode: A", "tools": [TOOL]} | change
        messages.append({"role": "assistant", "content": client.messages.create(messages=messages, **request).content})


def test_steady(keepwarm_client, keepwarm_emulator):
    talk(keepwarm_client, {}, {}, {})
    talk(keepwarm_client, {"system": "Another agent."}, {"system": "Another agent."})
    assert len(keepwarm_emulator.requests) == 5


def test_moves(keepwarm_client):
    talk(keepwarm_client, {}, {"system": "Mode: B"})


def test_own_client(keepwarm_url):
    talk(anthropic.Anthropic(), {}, {"tools": [TOOL | {"description": "Skims."}]})


@pytest.mark.keepwarm_allow("system_changed")
def test_allowed(keepwarm_client):
    talk(keepwarm_client, {}, {"system": "Mode: B"})


def test_async(keepwarm_async_client):
    turn = {"role": "user", "content": "Hi."}
    assert asyncio.run(keepwarm_async_client.messages.create(model="claude-opus-5-5", max_tokens=9, messages=[turn]))
"""


def test_the_fixture_fails_a_test_that_moves_the_prefix(tmp_path):
    (tmp_path / "test_agent.py").write_text(AGENT_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "--strict-markers"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "2 failed, 3 passed" in output, output
    assert "system line 1 changed: Mode: B\n    - Mode: A\n    + Mode: B" in output
    assert 'tool read changed at description\n    - "Reads."\n    + "Skims."' in output


def test_the_plugin_is_light_to_import():
    code = "import sys, keepwarm.pytest_plugin; print(sorted({'anthropic', 'msgspec'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
