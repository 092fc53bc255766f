"""The recipe of docs/handoffs.md, in real LangGraph."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import anthropic
import pytest

from tests.clients.support import assert_keeps_the_prefix

pytestmark = pytest.mark.clients
ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "handoffs.py"


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(EXAMPLE)))


def test_the_page_shows_the_examples_code_and_figures(example):
    page = (ROOT / "docs" / "handoffs.md").read_text(encoding="utf-8")
    assert re.search(r"```py\n(.*?)```", page, re.DOTALL)[1] in EXAMPLE.read_text(encoding="utf-8")
    shown = [float(figure) for figure in re.findall(r"\d\.\d\d", re.search(r"(?m)^\| 12 \| 2 \|.*", page)[0])]
    direct, *others = example.bills(example.Traffic(12, 4))
    assert [direct, *(bill / direct for bill in others)] == pytest.approx(shown, abs=0.03)


def test_each_agent_has_its_own_role_and_tools_and_keeps_the_thinking_and_the_cache(example):
    traffic = example.Traffic(4, 1, thinking="Let me see.")
    log = [*example.serve_customers(traffic, example.by_the_recipe, kept_warm=True).requests]
    # A question takes two requests, and a handoff one more. The last one goes back to the first agent.
    agents = ["triage"] * 3 + ["billing"] * 3 + ["shipping"] * 3 + ["triage"] * 2
    assert len(log) == len(agents) * example.CUSTOMERS
    for number, (entry, agent) in enumerate(zip(log, agents * example.CUSTOMERS, strict=True)):
        assert {*entry.offered} == {tool.name for tool in example.TOOLS[agent]}
        assert re.findall(r"You are the (\w+) agent", str([entry.body["system"], entry.body["messages"]]))[-1] == agent
        replies = [message["content"] for message in entry.body["messages"] if message["role"] == "assistant"]
        assert [content[0]["type"] for content in replies] == ["thinking"] * (number % len(agents))
        if replies:
            assert_keeps_the_prefix(entry, log[number - 1])


@pytest.mark.parametrize("kept_warm", [False, True])
def test_without_the_recipe_an_agent_that_thinks_is_refused(example, kept_warm):
    with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
        example.serve_customers(example.Traffic(2, 1, thinking="Hm."), example.as_usual, kept_warm=kept_warm)
