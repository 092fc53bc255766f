"""What differs between models and platforms, and the switches for what differs between accounts."""

import json

import pytest

from keepwarm.emulator import Reply
from tests.emulator.talk import (
    BINDING,
    BY_REFERENCE,
    EFFORT,
    HI,
    LONG,
    MARK,
    TOOLS,
    Talk,
    add,
    assistant,
    define,
    echo,
    result,
    system,
    text,
    tool,
    use,
    user,
)

WAIT = {"type": "wait_20261101", "name": "wait"}


def test_invoke_model_takes_no_tool_changes():
    entry = Talk("bedrock-invoke").send(HI, system(add("later")), betas=[BY_REFERENCE])
    assert "tool_addition/tool_removal is not supported" in entry.error


@pytest.mark.parametrize(
    ("model", "status"),
    [("global.anthropic.claude-opus-5-6", 200), ("claude-opus-4-5", 400), ("claude-sonnet-4-5", 400), ("arn:x", 400)],
)
def test_automatic_caching_on_invoke_model_depends_on_the_model(model, status):
    assert Talk("bedrock-invoke").send(model=model).status == status


@pytest.mark.parametrize(
    ("platform", "model", "status"),
    [
        ("bedrock-invoke", "sonnet-5-6", 200),
        ("bedrock-invoke", "mythos-5-2", 200),
        ("bedrock-invoke", "mythos-5-1", 400),
        ("bedrock", "mythos-5-1", 200),
        ("bedrock", "opus-5", 400),
    ],
)
def test_effort_in_a_message_on_bedrock(platform, model, status):
    directive = system(output_config={"effort": "low"})
    assert Talk(platform).send(HI, directive, betas=[EFFORT], model=f"claude-{model}").status == status


@pytest.mark.parametrize("model", ["claude-opus-5-6", "claude-sonnet-5-6"])
def test_the_newest_models_default_to_medium_effort_and_take_only_standard_keywords(model):
    talk = Talk()
    first = talk.send(model=model)
    assert first.effort == "medium"
    assert talk.send(model=model, output_config={"effort": "medium"}).usage.read == first.usage.cached
    schema = {"type": "object", "additionalProperties": False, "x-own": 1}
    assert "x-own" in talk.send(model=model, tools=[tool("a", strict=True, input_schema=schema)]).error


def test_azure_takes_deferred_tools_and_google_takes_fallbacks():
    assert Talk("foundry-azure").send().error is None
    assert Talk("google").send(fallbacks="default", betas=["server-side-fallback-2026-07-01"]).error is None


def test_a_project_with_caching_disabled_refuses_every_marker():
    talk = Talk("vertex", caching_disabled=True)
    assert talk.send().error.startswith("cache_control: prompt caching is disabled")
    assert talk.send(system=[text(LONG, MARK)], cache_control=None).error.startswith("system.0.cache_control: ")
    assert talk.send(cache_control=None).error is None


@pytest.mark.parametrize(
    "request_",
    [
        {"system": [text(LONG), text("", MARK)]},
        {"messages": [HI, assistant(use(1)), user(result(1, [text("", MARK)]))]},
        {"messages": [HI, assistant(text("So.") | {"citations": [{"cache_control": MARK}]}), HI]},
    ],
)
def test_a_marker_on_what_cannot_take_one(request_):
    fields = dict(request_)
    assert "cache_control cannot be set for" in Talk().send(*fields.pop("messages", [HI]), **fields).error


def test_the_wait_tool_cannot_be_deferred_and_a_running_result_needs_it():
    talk, running = Talk(), [assistant(use(1)), user(result(1) | {"status": "running"})]
    deferred = WAIT | {"defer_loading": True}
    assert "wait_20261101.defer_loading" in talk.send(tools=[*TOOLS, deferred]).error
    assert "wait_20261101.defer_loading" in talk.send(HI, system(define(deferred))).error
    assert "requires the wait_20261101 tool" in talk.send(HI, *running).error
    assert talk.send(HI, *running, tools=[*TOOLS, WAIT]).error is None
    assert talk.send(HI, system(define(WAIT)), *running, assistant("Later."), user(result(1))).error is None


def test_thinking_from_another_organization_is_dropped_and_a_stream_says_so_at_its_start():
    talk = Talk(keys_are_organizations=True)
    talk.script(Reply.text("Yes.", thinking="Hm."))
    messages = [HI, echo(talk.send()), HI]
    assert talk.send(*messages, betas=[BINDING]).reply["input_transformations"] == []
    assert "input_transformations" not in talk.send(*messages, key="other").reply

    talk.send(*messages, betas=[BINDING], key="other", stream=True)
    start, *rest = [chunk.partition(b"data: ")[2] for chunk in talk.response.chunks]
    dropped = {"type": "thinking_dropped", "path": "messages.1.content.0", "reason": "organization_binding_mismatch"}
    assert json.loads(start)["message"]["input_transformations"] == [dropped]
    assert b"input_transformations" not in b"".join(rest)
