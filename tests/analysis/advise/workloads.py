"""Small applications, each with one way of losing money, and the means to bill them under any settings."""

import json
import tomllib
from contextlib import contextmanager

from click.testing import CliRunner
from msgspec import to_builtins

from keepwarm.analysis.advise import THOROUGH, advise
from keepwarm.analysis.advise.printing import as_toml
from keepwarm.analysis.explain.sources import opened
from keepwarm.cli import main
from keepwarm.settings import Settings
from tests.support.world import OPUS, Agent, World, prose, text, tool

RULES = "\n\n".join(f"Rule {n}: {prose(n, 150)}." for n in range(8))


def chat(world, name, model=OPUS, named=True, **options):
    agent = Agent(world, **{"system": RULES, "model": model, "markers": "system top", "thinking": False} | options)
    agent.messages[0]["content"] = f"Hello from {name}."
    agent.headers = {"keepwarm-user": name} if named else {}
    return agent


def talk(agent, words=150):
    agent.world.advance(10)
    agent.turn(text(prose(("reply", agent.turns), words)), say=prose(("question", agent.turns), words))


def healthy(world, model=OPUS):
    for name in ("ann", "bo", "cy"):
        agent = chat(world, name, model)
        for _ in range(5):
            talk(agent)


def gains_tools(world, model=OPUS):
    agent = chat(world, "ann", model)
    for turn in range(12):
        agent.tools += [tool(f"new{turn}")] * (turn % 3 == 2)
        world.advance(10)
        agent.turn(content=prose(turn, 300))


def retrieves(world, model=OPUS, **options):
    for name in ("ann", "bo"):
        agent = chat(world, name, model, **options)
        for turn in range(7):
            memories = "\n".join(f"- {prose((name, turn, n), 12)}" for n in range(4))
            agent.system = f"{RULES}\n\n# Memories\n{memories}"
            talk(agent)


def slides(world, model=OPUS):
    agent = chat(world, "ann", model)
    for turn in range(24):
        world.advance(10)
        agent.turn(content=prose(turn, 400))
        if len(agent.messages) > 13:
            del agent.messages[1:3]


def _replaces_old_results(world, model, turns, replacement):
    agent = chat(world, "ann", model)
    for turn in range(turns):
        world.advance(10)
        agent.turn(content=prose(turn, 500))
        if len(agent.messages) > 14:
            agent.messages[-13]["content"][0]["content"] = replacement(turn)


def blanks(world, model=OPUS):
    _replaces_old_results(world, model, 24, lambda turn: "[cut]")


def summarises(world, model=OPUS):
    _replaces_old_results(world, model, 20, lambda turn: f"In short, {prose(-turn, 10)}.")


def renames_its_calls(world, model=OPUS):
    agent = chat(world, "ann", model)
    for turn in range(10):
        world.advance(10)
        agent.turn(content=prose(turn, 500))
        for index, (call, result) in enumerate(zip(agent.messages[1::2], agent.messages[2::2], strict=True)):
            call["content"][0]["id"] = result["content"][0]["tool_use_id"] = f"toolu_{turn}_{index}"


def switches_tool_choice(world, model=OPUS):
    agent = chat(world, "ann", model)
    for turn in range(10):
        agent.fields["tool_choice"] = {"type": "none" if turn % 2 else "auto"}
        talk(agent, 600)


def pauses(world, model=OPUS):
    agent = chat(world, "ann", model)
    agent.messages[0]["content"] += prose("document", 6000)
    for turn in range(12):
        wait(world, 420 if turn % 2 else 10)
        agent.turn(content=prose(turn, 300))


def many_tools(world, model=OPUS):
    for name in ("ann", "bo"):
        agent = chat(world, name, model, tools=[tool(f"t{n}", words=120) for n in range(50)])
        for _ in range(4):
            world.advance(10)
            agent.turn()


def rewords(world, model=OPUS):
    agent = chat(world, "ann", model)
    agent.messages[0]["content"] += prose("document", 8000)
    for turn in range(8):
        agent.system = agent.system.replace("Rule 3", "Third rule") if turn == 5 else agent.system
        talk(agent)


def name_on_top(world, model=OPUS):
    for number in range(8):
        talk(chat(world, f"user {number}", model, system=f"Customer: user {number}\n{RULES}"))


def name_at_the_end(world, layout="{rules}\n{name}"):
    """The agent thinks, so by default keepwarm may not split its prompt."""
    for number in range(10):
        system = layout.format(rules=RULES * 2, name=f"Customer: user {number}").split("<block>")
        agent = chat(world, f"user {number}", system=[*map(text, system)], thinking=True, tools=0)
        talk(agent, 20)
        talk(agent, 20)


def rubric(world):
    for number in range(10):
        agent = chat(world, f"user {number}", system="You grade answers.", thinking=True, tools=0, markers="")
        agent.messages[0]["content"] = f"{RULES * 2}\nThe answer: {prose(number, 50)}"
        talk(agent, 20)


def hands_off(world, line="", named=False):
    """Each step of a support flow has its own instructions and tools, as in LangChain's handoffs."""
    for name in ("ann", "bo", "cy"):
        agent = chat(world, name, named=named)
        agent.messages[0]["content"] += prose(name, 2500)
        for turn in range(6):
            step = turn // 2
            agent.system = f"{line}{prose(('step', step), 60)}.\n{prose(('how', step), 100)}."
            agent.tools = [tool("t0"), tool(f"step{step}")]
            talk(agent)


def writes_summaries(world, keeps_the_head=False):
    for name in ("ann", "bo"):
        agent = chat(world, name)
        for _ in range(4):
            talk(agent, 1200)
        if keeps_the_head:
            agent.messages[-1]["content"] += " Sum up the conversation."
        else:
            agent.system, agent.tools = "Sum up the conversation.", []
        talk(agent)


def session_line_first(world):
    rules = "\n".join(f"Rule {n}: {prose(n, 40)}." for n in range(60))
    for number in range(12):
        agent = chat(world, f"user {number}")
        agent.messages[0]["content"] = [text(f"Session {number}"), text(rules), text(prose(("task", number), 30))]
        for _ in range(3):
            talk(agent, 30)


def wait(world, seconds):
    for _ in range(seconds // 10):
        world.advance(10)
        if world.via != "direct" and world.engine.keep_alive:
            world.engine.keep_alive.refresh_due()


@contextmanager
def played(workload, folder, via="engine", **settings):
    """Also writes what was sent and answered to log.jsonl."""
    folder.mkdir()
    with World(folder, via, **settings) as world, (folder / "log.jsonl").open("w") as log:
        post = world.post

        def logged(body, *arguments, headers=None):
            result = post(body, *arguments, headers=headers)
            request, response = {"headers": headers, "body": body}, {"status": result.status, "body": result.reply}
            print(json.dumps({"ts": world.now, "request": request, "response": response}), file=log)
            return result

        world.post = logged
        workload(world)
        log.flush()
        yield world


def run(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


SOURCES = {
    "ledger": ("engine", {}, "state.db"),
    "observed": ("engine", {"observe": True}, "state.db"),
    "recorded": ("engine", {"record": True}, "state.db"),
    "log": ("direct", {}, "log.jsonl"),
}


def take_the_advice(workload, folder, source):
    """The advice, the settings that `--toml` prints, and the emulator's bills before and after."""
    via, settings, name = SOURCES[source]
    with played(workload, folder / "before", via, **settings) as world:
        before = world.cost()
    with opened([folder / "before" / name], Settings(), {}) as (report, sources):
        advice = advise(sources, report, Settings(), THOROUGH)
    advised = tomllib.loads(as_toml(advice, ""))
    advised = {key: tuple(value) if isinstance(value, list) else value for key, value in advised.items()}
    with played(workload, folder / "after", **advised) as world:
        return to_builtins(advice), advised, before, world.cost()
