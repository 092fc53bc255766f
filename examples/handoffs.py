"""Three LangGraph agents hand a customer to each other. Each has its own prompt and its own tools.

It runs offline against the emulator, and prints the bill with and without keepwarm and its recipe.
It needs `pip install langchain langchain-anthropic`.
"""

import random
import tempfile
import time
from itertools import cycle
from typing import Any, NamedTuple

import anthropic
import httpx2
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import wrap_model_call
from langchain.messages import SystemMessage, ToolMessage
from langchain.tools import ToolRuntime, tool
from langchain_anthropic import ChatAnthropic
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

import keepwarm
from keepwarm.emulator import Emulator, Reply

MODEL = "claude-opus-5-6"
AGENTS = ("triage", "billing", "shipping")
CUSTOMERS = 4


def filler(about: str, words: int) -> str:
    """Stands in for real text."""
    vocabulary = ["order", "invoice", "customer", "refund", "parcel", "status", "amount", "region", "account"]
    return " ".join(random.Random(about).choices(vocabulary, k=words))


class State(AgentState):
    active: str  # the agent that has the customer now


def look_up(name: str) -> Any:
    @tool(name, description=filler(name, 40))
    def run(query: str) -> str:
        return filler(query, 400)

    return run


def transfer_to(agent: str) -> Any:
    @tool(f"transfer_to_{agent}", description=f"Hand the customer to {agent}.")
    def run(runtime: ToolRuntime[dict[str, str]]) -> Command:
        done = ToolMessage(f"Transferred to {agent}.", tool_call_id=runtime.tool_call_id)
        return Command(update={"active": agent, "messages": [done]})

    return run


RULES = "You work for a web shop.\n" + "\n".join(filler(f"rule {number}", 100) for number in range(10))
ROLES = {agent: f"You are the {agent} agent. {filler(agent, 100)}" for agent in AGENTS}
TRANSFERS = {agent: transfer_to(agent) for agent in AGENTS}
TOOLS = {
    agent: [look_up(f"{agent}_{number}") for number in range(4)] + [TRANSFERS[to] for to in AGENTS if to != agent]
    for agent in AGENTS
}


@wrap_model_call(state_schema=State)
def as_usual(request: Any, handler: Any) -> Any:
    agent = request.state.get("active", "triage")
    return handler(request.override(system_message=SystemMessage(f"{RULES}\n{ROLES[agent]}"), tools=TOOLS[agent]))


@wrap_model_call(state_schema=State)
def by_the_recipe(request: Any, handler: Any) -> Any:
    agent = request.state.get("active", "triage")
    prompt = SystemMessage(f"{RULES}\n__SYSTEM_PROMPT_DYNAMIC_BOUNDARY__\n{ROLES[agent]}")
    settings = request.model_settings | {"extra_headers": {"keepwarm-user": request.runtime.context["user"]}}
    return handler(request.override(system_message=prompt, tools=TOOLS[agent], model_settings=settings))


@wrap_model_call(state_schema=State)
def as_one_agent(request: Any, handler: Any) -> Any:
    """The way to keep the cache without keepwarm: every role and every tool, all the time."""
    return handler(request.override(system_message=SystemMessage("\n".join([RULES, *ROLES.values()]))))


class Traffic(NamedTuple):
    questions: int  # from each customer
    hand_off_every: int  # questions
    thinking: str | None = None


def serve_customers(traffic: Traffic, switching: Any, *, kept_warm: bool) -> Emulator:
    """The emulator plays the model. For each question it may hand off, then looks something up, and answers."""
    emulator = Emulator()
    with tempfile.TemporaryDirectory() as folder:
        # For the real API, `anthropic.Anthropic(middleware=[keepwarm.Middleware()])` is enough.
        offline = {"state": f"{folder}/state.db", "platform": "anthropic", "clock": time.time}
        middleware = [keepwarm.Middleware(**offline)] if kept_warm else []
        http = httpx2.Client(transport=emulator.transport())
        client = anthropic.Anthropic(
            base_url="http://127.0.0.1:9", api_key="x", http_client=http, middleware=middleware
        )
        graph = create_agent(
            ChatAnthropic(model=MODEL, max_tokens=1024, api_key="x", client=client),
            tools=[*{each.name: each for tools in TOOLS.values() for each in tools}.values()],
            middleware=[switching, AnthropicPromptCachingMiddleware()],
            checkpointer=InMemorySaver(),
        )
        for customer in map(str, range(CUSTOMERS)):
            agents = cycle(AGENTS)
            agent = next(agents)
            for number in range(traffic.questions):
                topic, thinking = f"{customer} {number}", traffic.thinking
                if number and number % traffic.hand_off_every == 0:
                    agent = next(agents)
                    emulator.script(Reply.tool_use(f"transfer_to_{agent}", thinking=thinking))
                emulator.script(Reply.tool_use(f"{agent}_0", {"query": topic}, thinking=thinking))
                emulator.script(Reply.text(filler(f"answer {topic}", 80), thinking=thinking))
                question = {"messages": [("user", filler(f"question {topic}", 30))]}
                graph.invoke(question, {"configurable": {"thread_id": customer}}, context={"user": customer})
    return emulator


def dollars(emulator: Emulator) -> float:
    # These are the prices of the model, in dollars for a million tokens.
    usages = [entry.usage for entry in emulator.requests if entry.usage]
    return sum(4 * u.input + 5 * u.write_5m + 8 * u.write_1h + 0.2 * u.read + 20 * u.output for u in usages) / 1e6


def bills(traffic: Traffic) -> list[float]:
    """Direct, behind keepwarm with no other change, behind keepwarm by the recipe, and direct as one agent."""
    ways = [(as_usual, False), (as_usual, True), (by_the_recipe, True), (as_one_agent, False)]
    return [dollars(serve_customers(traffic, switching, kept_warm=kept_warm)) for switching, kept_warm in ways]


if __name__ == "__main__":
    print("questions  handoffs  direct  keepwarm  recipe  one agent  (emulated)")
    for each in (Traffic(2, 1), Traffic(6, 2), Traffic(12, 4), Traffic(12, 1), Traffic(24, 4)):
        direct, *others = bills(each)
        handoffs = (each.questions - 1) // each.hand_off_every
        print(f"{each.questions:9}  {handoffs:8}   ${direct:.2f}", *(f"{bill / direct:7.2f}x" for bill in others))
