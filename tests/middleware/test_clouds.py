"""The cloud clients, each with dummy credentials and a mock transport, so that none looks for real ones."""

import asyncio
from functools import partial

import anthropic
import pytest

from keepwarm.emulator import Reply
from tests.emulator.talk import BY_REFERENCE, INLINE, tool
from tests.middleware.agent import ADDED, MODEL, Agent, connect, rows, upstream
from tests.middleware.test_calls import call, call_async

SIGNED = {"aws_access_key": "dummy", "aws_secret_key": "dummy", "aws_region": "us-east-1"}
BEARER = {"api_key": "dummy", "aws_region": "us-east-1"}
CLIENTS = [
    ("AnthropicBedrock", "bedrock-invoke", SIGNED, None),
    ("AnthropicBedrock", "bedrock-invoke", BEARER, None),
    ("AnthropicBedrockMantle", "bedrock", SIGNED, BY_REFERENCE),
    ("AnthropicBedrockMantle", "bedrock", BEARER, BY_REFERENCE),
    ("AnthropicVertex", "vertex", {"region": "global", "project_id": "p", "access_token": "dummy"}, BY_REFERENCE),
    ("AnthropicFoundry", "foundry", {"api_key": "dummy"}, INLINE),
    ("AnthropicAWS", "aws", BEARER | {"workspace_id": "w"}, INLINE),
    ("AnthropicGoogleCloud", "google", {"workspace_id": "w", "token_provider": lambda: "dummy"}, INLINE),
]
NOWHERE = "http://127.0.0.1:9"  # says nothing of the platform


@pytest.mark.parametrize("way", ["create", "stream"])
@pytest.mark.parametrize("prefix", ["", "Async"])
@pytest.mark.parametrize(("name", "platform", "credentials", "beta"), CLIENTS)
def test_the_platform_is_read_from_the_client(name, platform, credentials, beta, prefix, way, ours, state):
    if "bedrock" in platform:
        pytest.importorskip("botocore", reason="the SDK signs and streams for Bedrock with botocore")
    emulator, turns = upstream(platform), [[tool("a")], ADDED, [tool("b")]]
    messages = connect(emulator, ours, kind=getattr(anthropic, prefix + name), base_url=NOWHERE, **credentials).messages
    agent = Agent(model=f"anthropic.{MODEL}" if "bedrock" in platform else MODEL)
    if not beta:  # Thinking would not survive a change that cannot be carried.
        emulator.responder = lambda _: Reply.tool_use("a")
    if prefix:
        asyncio.run(agent.run_async(partial(call_async, messages, way), turns))
    else:
        agent.run(partial(call, messages, way), turns)
    log = emulator.requests
    betas, action = ({beta}, "carried") if beta else (set(), "rebased")  # InvokeModel takes no tool changes.
    assert [(e.status, e.betas, [*e.offered]) for e in log] == [(200, betas, [t["name"] for t in ts]) for ts in turns]
    assert log[1].usage.cached > 0
    assert log[2].usage.read == (log[1].usage.cached if beta else 0)
    assert [(row.action, row.usage) for row in rows(state)][1:] == [(action, entry.usage) for entry in log[1:]]


def test_two_bedrock_keys_are_two_owners(ours, state):
    emulator, agent = upstream("bedrock-invoke"), Agent(cache_control=anthropic.omit)
    for key in ("one", "two"):
        client = connect(emulator, ours, kind=anthropic.AnthropicBedrock, base_url=NOWHERE, **BEARER | {"api_key": key})
        agent.run(client.messages.create, [ADDED])
    assert len({row.conversation for row in rows(state)}) == 2
