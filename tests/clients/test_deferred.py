"""Real agent loops that send 527 tools, and call some that the model did not have loaded."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import anthropic
import pytest

import keepwarm
from keepwarm.emulator import Emulator, Reply
from tests.clients.support import gateway
from tests.defer.support import THOUGHT, search
from tests.emulator.talk import MARK

MODEL = "claude-opus-5-6"
WANTED = {
    "bing_search": ("mcp__bing-cn-mcp__bing_search", {"query": "parcels"}),
    "fetch_webpage": ("mcp__bing-cn-mcp__fetch_webpage", {"result_id": "1"}),
}
NAMES = [name for name, _ in WANTED.values()]


@pytest.fixture(scope="module")
def catalogue(shared_data):
    rows = map(json.loads, (shared_data / "toolsearch/livemcp/tools.jsonl").read_text(encoding="utf-8").splitlines())
    return [{key: row[key] for key in ("name", "description", "input_schema")} for row in rows]


def script():
    """The second search pauses the turn."""
    (first, one), (second, other) = WANTED.items()
    uses = [{"type": "tool_use", "name": name, "input": arguments} for name, arguments in (one, other)]
    return [
        Reply([THOUGHT, {"type": "text", "text": "Looking."}, search(first), THOUGHT, uses[0]]),
        Reply([THOUGHT, search(second)], "pause_turn"),
        Reply([THOUGHT, {"type": "text", "text": "Found."}, uses[1]]),
        Reply.text("Done.", thinking="Hm."),
    ]


@pytest.fixture
def emulator():
    emulator = Emulator()
    emulator.script(*script())
    return emulator


@pytest.fixture
def url(emulator, tmp_path, monkeypatch):
    with gateway(emulator, tmp_path, defer="auto") as url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        yield url


def prompt_tokens(**fields):
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Go."}], **fields}
    counted = Emulator().handle("POST", "/v1/messages/count_tokens", {"x-api-key": "k"}, json.dumps(body).encode())
    return counted.json()["input_tokens"]


def assert_loaded_on_demand(emulator, catalogue, called):
    log = emulator.requests
    assert called == NAMES
    assert [entry.status for entry in log] == [200] * 4
    assert not log[0].offered.keys() & NAMES
    assert log[-1].offered.keys() >= set(NAMES)
    assert log[0].passes[0].prompt < 0.1 * prompt_tokens(tools=catalogue)
    for earlier, later in pairwise(log):
        assert later.passes[0].read >= earlier.passes[-1].cached > 0


def answering(name, called):
    def answer(**_) -> str:
        called.append(name)
        return "ok"

    return answer


@pytest.mark.parametrize("through", ["gateway", "async middleware"])
def test_the_plain_loop(through, emulator, catalogue, tmp_path, request):
    async def run(client):
        messages, called = [{"role": "user", "content": "Go."}], []
        while True:
            fields = {"model": MODEL, "max_tokens": 1000, "tools": catalogue, "cache_control": MARK}
            async with client.messages.stream(**fields, messages=messages) as stream:
                content = (await stream.get_final_message()).content
            if content[-1].type != "tool_use":
                return called
            called.append(content[-1].name)
            result = {"type": "tool_result", "tool_use_id": content[-1].id, "content": "ok"}
            messages += [{"role": "assistant", "content": content}, {"role": "user", "content": [result]}]

    if through == "gateway":
        called = asyncio.run(run(anthropic.AsyncAnthropic(base_url=request.getfixturevalue("url"))))
    else:
        ours = keepwarm.Middleware(defer=["mcp__*"], platform="anthropic", state=tmp_path / "state.db")
        with emulator.serve() as upstream:
            called = asyncio.run(run(anthropic.AsyncAnthropic(base_url=upstream, middleware=[ours])))
    assert_loaded_on_demand(emulator, catalogue, called)


def test_the_tool_runner_gives_up_its_thread(emulator, catalogue, url):
    called = []
    tools = [anthropic.beta_tool(answering(t["name"], called), **t) if t["name"] in NAMES else t for t in catalogue]
    request = {"model": MODEL, "max_tokens": 1000, "cache_control": MARK, "tools": tools}
    runner = anthropic.Anthropic().beta.messages.tool_runner(**request, messages=[{"role": "user", "content": "Go."}])
    runner.until_done()
    assert_loaded_on_demand(emulator, catalogue, called)


@pytest.mark.clients
def test_langchain(emulator, catalogue, url):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
    from langchain_core.tools import StructuredTool

    called = []
    tools = [
        StructuredTool(
            name=t["name"],
            description=t["description"],
            args_schema=t["input_schema"],
            func=answering(t["name"], called),
        )
        for t in catalogue
    ]
    model = ChatAnthropic(model=MODEL, max_tokens=1000, streaming=True)
    agent = create_agent(model, tools, middleware=[AnthropicPromptCachingMiddleware()])
    assert agent.invoke({"messages": [("user", "Go.")]})["messages"][-1].text == "Done."
    assert_loaded_on_demand(emulator, catalogue, called)


@pytest.mark.clients
def test_pydantic_ai(emulator, catalogue, url):
    from pydantic_ai import Agent, Tool

    called = []
    tools = [
        Tool.from_schema(answering(t["name"], called), t["name"], t["description"], t["input_schema"])
        for t in catalogue
    ]
    settings = {"anthropic_cache": True, "anthropic_cache_tool_definitions": True}
    assert asyncio.run(Agent(f"anthropic:{MODEL}", tools=tools, model_settings=settings).run("Go.")).output == "Done."
    assert_loaded_on_demand(emulator, catalogue, called)


@pytest.mark.clients
def test_the_ai_sdk(catalogue, tmp_path):
    """Nothing guards the sockets of another program, so it runs where there is only loopback."""
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not all(map(shutil.which, ("npm", "unshare", "ip"))) or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs npm and a network namespace")
    packages = ["ai@7.1.5", "@ai-sdk/anthropic@4.0.119"]
    subprocess.run(["npm", "install", "--no-audit", "--ignore-scripts", "--prefix", tmp_path, *packages], check=True)
    (tmp_path / "tools.json").write_text(json.dumps(catalogue))
    root = Path(__file__).parents[2]
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PYTHONPATH": f"{root}:{root / 'src'}"}
    done = subprocess.run([*isolated, sys.executable, __file__, tmp_path], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def run_the_ai_sdk(folder):
    emulator, tools = Emulator(), folder / "tools.json"
    emulator.script(*script())
    with gateway(emulator, folder, defer="auto") as url:
        command = ["node", Path(__file__).with_name("ai_sdk_agent.mjs"), folder, f"{url}/v1", tools]
        said = json.loads(subprocess.check_output(command, timeout=60).splitlines()[-1])
    assert said["text"] == "Done."
    assert_loaded_on_demand(emulator, json.loads(tools.read_text()), said["called"])


if __name__ == "__main__":
    run_the_ai_sdk(Path(sys.argv[1]))
