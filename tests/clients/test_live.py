"""Real agent loops whose tools change, through the gateway and by the middleware recipes of docs/clients.md."""

import asyncio
import re
from pathlib import Path

import anthropic
import pytest

from keepwarm.emulator import Emulator, Reply
from tests.clients.support import assert_keeps_the_prefix, gateway
from tests.emulator.talk import INLINE, LONG, MARK

MODEL = "claude-opus-5-6"
GUIDE = Path(__file__).parents[2] / "docs" / "clients.md"
# The tools that each request wants, with their descriptions: one is added, one redefined, one removed.
PLAN = [
    {"step": "Steps.", "spare": "Spare."},
    {"step": "Steps.", "spare": "Spare.", "added": "Adds."},
    {"step": "Steps.", "spare": "Spare.", "added": "Adds more."},
    {"step": "Steps.", "added": "Adds more."},
    {"step": "Steps.", "added": "Adds more."},
]


@pytest.fixture
def emulator():
    emulator = Emulator()
    emulator.script(*[Reply.tool_use("step", thinking="Hm.")] * (len(PLAN) - 1), Reply.text("Done.", thinking="Hm."))
    return emulator


@pytest.fixture
def through_gateway(emulator, tmp_path, monkeypatch):
    with gateway(emulator, tmp_path) as url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        yield


@pytest.fixture
def recipe(emulator, tmp_path, monkeypatch):
    def run(heading):
        section = GUIDE.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1]
        exec(re.search(r"```py\n(.*?)```", section, re.DOTALL)[1], names := {})
        return names["model"]

    with emulator.serve() as url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("KEEPWARM_PLATFORM", "anthropic")
        monkeypatch.setenv("KEEPWARM_STATE", str(tmp_path / "state.db"))
        yield run


def wanted(emulator):
    return PLAN[min(len(emulator.requests), len(PLAN) - 1)].items()


def assert_followed_the_plan_and_kept_warm(emulator):
    log = emulator.requests
    assert [{name: tool["description"] for name, tool in entry.offered.items()} for entry in log] == PLAN
    assert log[0].usage.written > 0
    for number in range(1, len(log)):
        assert_keeps_the_prefix(log[number], log[number - 1])


def ok() -> str:
    return "ok"


def test_the_plain_loop(emulator, through_gateway):
    client, messages = anthropic.Anthropic(), [{"role": "user", "content": "Go."}]
    for plan in PLAN:
        tools = [{"name": name, "description": text, "input_schema": {"type": "object"}} for name, text in plan.items()]
        request = {"model": MODEL, "max_tokens": 100, "system": LONG, "cache_control": MARK}
        with client.messages.stream(**request, tools=tools, messages=messages) as stream:
            content = stream.get_final_message().content
        results = [
            {"type": "tool_result", "tool_use_id": b.id, "content": "ok"} for b in content if b.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": content}, {"role": "user", "content": results}]
    assert_followed_the_plan_and_kept_warm(emulator)


@pytest.mark.parametrize("threads", [False, True])
def test_the_tool_runner(threads, emulator, through_gateway):
    def tools(plan):
        return [anthropic.beta_tool(ok, name=name, description=text) for name, text in plan]

    request = {"model": MODEL, "max_tokens": 100, "system": LONG, "cache_control": MARK, "betas": [INLINE]}
    request |= {"messages": [{"role": "user", "content": "Go."}]} | ({} if threads else {"thread": False})
    runner = anthropic.Anthropic().beta.messages.tool_runner(**request, tools=tools(PLAN[0].items()))
    for _, before, after in zip(runner, PLAN, [*PLAN[1:], PLAN[-1]], strict=True):
        for tool in tools(after.items() - before.items()):
            runner.add_tools(tool)
        for name in before.keys() - after.keys():
            runner.remove_tools(name)
    if threads:
        log = emulator.requests
        assert [{name: tool["description"] for name, tool in entry.offered.items()} for entry in log] == PLAN
        assert [entry.body["thread"]["type"] for entry in log] == ["create"] + ["continue"] * 4
    else:
        assert_followed_the_plan_and_kept_warm(emulator)


def run_langchain(model, emulator, asynchronous=False):
    from langchain.agents import create_agent
    from langchain.agents.middleware import AgentMiddleware
    from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
    from langchain_core.tools import StructuredTool

    def tools(plan):
        return [StructuredTool.from_function(ok, name=name, description=text) for name, text in plan]

    class Changing(AgentMiddleware):
        def wrap_model_call(self, request, handler):
            return handler(request.override(tools=tools(wanted(emulator))))

        async def awrap_model_call(self, request, handler):
            return await self.wrap_model_call(request, handler)

    middleware = [Changing(), AnthropicPromptCachingMiddleware()]
    agent = create_agent(model, tools(PLAN[1].items()), system_prompt=LONG, middleware=middleware)
    task = {"messages": [("user", "Go.")]}
    assert (asyncio.run(agent.ainvoke(task)) if asynchronous else agent.invoke(task))["messages"][-1].text == "Done."
    assert_followed_the_plan_and_kept_warm(emulator)


def run_pydantic_ai(model, emulator):
    from pydantic_ai import Agent, FunctionToolset, Tool

    settings = {"anthropic_cache": True, "anthropic_cache_instructions": True, "anthropic_cache_tool_definitions": True}
    agent = Agent(model, instructions=LONG, model_settings=settings)

    @agent.toolset
    def changing(_):
        return FunctionToolset([Tool(ok, name=name, description=text) for name, text in wanted(emulator)])

    assert asyncio.run(agent.run("Go.")).output == "Done."
    assert_followed_the_plan_and_kept_warm(emulator)


@pytest.mark.clients
def test_langchain_through_the_gateway(emulator, through_gateway):
    from langchain_anthropic import ChatAnthropic

    run_langchain(ChatAnthropic(model=MODEL, max_tokens=100), emulator)


@pytest.mark.clients
@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_langchain_recipe(asynchronous, emulator, recipe):
    run_langchain(recipe("LangChain"), emulator, asynchronous)


@pytest.mark.clients
def test_pydantic_ai_through_the_gateway(emulator, through_gateway):
    run_pydantic_ai(f"anthropic:{MODEL}", emulator)


@pytest.mark.clients
def test_the_pydantic_ai_recipe(emulator, recipe):
    run_pydantic_ai(recipe("pydantic-ai"), emulator)
