"""Each feature through the gateway, the middleware and the commands, on a small input and on ten times as much.

    python -m bench.features [NAME]

A request's figure is the CPU of this whole process while it is sent, less that of the emulator's own work. So it
includes the client, which the first row shows alone. The commands then run on the store that the gateway wrote.
"""

import base64
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from keepwarm.api.system import BOUNDARY
from tests.support.fleets import use_store
from tests.support.site import keepwarm
from tests.support.world import Agent, World, prose, text, tool

TURNS = 24
COMMANDS = ["explain", "advise", "usage"]
FEATURES = {}


def feature(**settings):
    def register(workload):
        FEATURES[workload.__name__.replace("_", " ")] = workload, settings
        return workload

    return register


def rules(count, seed="rules"):
    return "\n".join(f"- {prose((seed, n), 14)}." for n in range(count))


def chat(world, user="ada", **options):
    agent = Agent(world, **{"tools": 0, "thinking": False, "system": rules(100)} | options)
    agent.headers, agent.messages = {"keepwarm-user": user}, [{"role": "user", "content": prose(user, 30)}]
    return agent


def speak(agent, words=60):
    agent.turn(
        text(prose(("reply", agent.headers["keepwarm-user"], agent.turns), words)), say=prose(agent.turns, words)
    )


def turns(world, count=TURNS, pause=10):
    for turn in range(count):
        yield turn
        world.advance(pause)


@feature()
def nothing_changes(world, scale):
    agent = Agent(world, system=rules(200 * scale))
    for _ in turns(world):
        agent.turn()


@feature()
def a_line_is_added(world, scale):
    agent = Agent(world)
    for turn in turns(world):
        agent.system = rules(200 * scale + turn // 8)
        agent.turn()


@feature(instructions="supersede")
def the_prompt_is_shuffled(world, scale):
    agent, lines = chat(world), rules(200 * scale).split("\n")
    for turn in turns(world):
        agent.system = "\n".join(random.Random(turn // 2).sample(lines, len(lines)))
        speak(agent)


@feature()
def a_clock_among_dates(world, scale):
    agent, log = (
        Agent(world),
        "\n".join(f"2026-03-{1 + n % 28:02} 09:{n % 60:02} order {n}" for n in range(300 * scale)),
    )
    for turn in turns(world, pause=60):
        agent.system = f"{log}\nCurrent time: 10:{turn:02}\n{log}"
        agent.turn()


@feature()
def a_long_text_chat(world, scale):
    agent = chat(world)
    for _ in turns(world, TURNS * scale):
        speak(agent)


@feature()
def many_users_say_the_same(world, scale):
    agents = [Agent(world, tools=2, thinking=False, system=f"{rules(100)}\nUser {n}") for n in range(12 * scale)]
    for _ in turns(world, 3):
        for agent in agents:
            agent.turn(text("Hello."))


@feature(policy={"rules": [{"name": ["t1*"], "action": "deny"}]})
def a_policy_denies_tools(world, scale):
    agent = Agent(world, tools=40 * scale)
    for turn in turns(world):
        agent.tools[-1] = tool("last", turn // 4)
        agent.turn()


@feature()
def a_router_picks_tools(world, scale):
    agent, catalogue = Agent(world), [tool(f"t{n}") for n in range(60 * scale)]
    for turn in turns(world):
        agent.tools = [catalogue[0], *random.Random(turn).sample(catalogue[1:], 10 * scale)]
        agent.turn()


@feature()
def names_end_a_shared_prompt(world, scale):
    for n in turns(world):
        speak(chat(world, f"user{n}", system=f"{rules(200 * scale)}\nThe customer is {n}.", markers=""))


@feature()
def conversations_that_pause(world, scale):
    agents = [chat(world, f"user{n}") for n in range(12 * scale)]
    for _ in turns(world, 5, 400):
        for agent in agents:
            speak(agent)
            world.advance(7)


@feature(keep_alive=True)
def the_same_with_keep_alive(world, scale):
    conversations_that_pause(world, scale)


def window(world, scale):
    agent = chat(world)
    for turn in turns(world, TURNS + 8 * scale):
        speak(agent, 200)
        agent.messages = agent.messages[2 * (turn >= 8 * scale) :]


@feature()
def a_sliding_window(world, scale):
    window(world, scale)


@feature(history="patient")
def a_patient_window(world, scale):
    window(world, scale)


@feature()
def old_screenshots_are_removed(world, scale):
    agent = Agent(world, thinking=False)
    for turn in turns(world):
        data = base64.b64encode(random.Random(turn).randbytes(30_000 * scale)).decode()
        agent.turn(content=[{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}])
        if turn >= 3:
            agent.messages[-7]["content"][0]["content"] = "[removed]"


@feature()
def a_database_sorts_keys(world, scale):
    agent = Agent(world, thinking=False)
    for turn in turns(world):
        rows = [{"sku": n, "price": turn, "name": "bolt"} for n in range(10 * scale)]
        agent.turn({"type": "tool_use", "name": "t0", "input": {"z": rows, "a": turn}})
        agent.messages[:-2] = json.loads(json.dumps(agent.messages[:-2], sort_keys=True))


@feature()
def retrieval_after_the_boundary(world, scale):
    agent = chat(world, thinking=True)
    for turn in turns(world):
        agent.system = f"{rules(100)}\n{BOUNDARY}\n{rules(40 * scale, turn)}"
        speak(agent)


@feature(volatile=("(?s)<memory>.*?</memory>",))
def a_volatile_part(world, scale):
    agent = chat(world, thinking=True)
    for turn in turns(world):
        agent.system = f"{rules(100 * scale)}\n<memory>\n{rules(20 * scale, turn)}\n</memory>\n{rules(50)}"
        speak(agent)


@feature(stale_thinking="strip")
def stale_thinking_is_stripped(world, scale):
    agent = Agent(world)
    for turn in turns(world, TURNS * scale):
        agent.messages[0]["content"] = f"Task, edit {turn // 4}"
        agent.turn()


@feature(defer=("t*",))
def tools_are_deferred(world, scale):
    agent = Agent(world, tools=[tool("always"), *(tool(f"t{n}") for n in range(60 * scale))])
    for _ in turns(world):
        agent.turn({"type": "tool_use", "name": "always", "input": {}})


@feature()
def workers_start_on_a_cold_prompt(world, scale):
    """They go one after another, so this is the price of claiming a prefix, without any waiting."""
    for job in turns(world, 6):
        for n in range(4):
            speak(chat(world, f"worker{n}", system=rules(300 * scale, job), markers="system"))


@feature()
def the_store_is_lost(world, scale):
    agent = Agent(world, system=rules(200 * scale))
    for turn in turns(world):
        if turn % 4 == 3:
            use_store(world, f"{world.settings.state}{turn}")
        agent.turn()


def timed(world):
    """The milliseconds and the bytes of each request that this world will send."""
    send, handle, sent, emulating = world.send, world.emulator.handle, [], []

    def timed_handle(*request, **options):
        began = time.thread_time()
        response = handle(*request, **options)
        emulating.append(time.thread_time() - began)
        return response

    def timed_send(path, headers, raw):
        emulating.clear()
        began = time.process_time()
        response = send(path, headers, raw)
        sent.append((1000 * (time.process_time() - began - sum(emulating)), len(raw)))
        return response

    world.send, world.emulator.handle = timed_send, timed_handle
    return sent


def measure(workload, settings, scale):
    """KB and milliseconds for a mean request, then milliseconds for each command."""
    figures = []
    for via in ("middleware", "gateway"):
        with tempfile.TemporaryDirectory() as folder, World(Path(folder), via, **settings) as world:
            sent = timed(world)
            workload(world, scale)
            milliseconds, size = (sum(each[1:]) / len(each[1:]) for each in zip(*sent, strict=True))
            figures.append(milliseconds)
            for command in COMMANDS if via == "gateway" else ():
                began = time.process_time()
                result = keepwarm(command, "--state", world.settings.state)
                assert result.exit_code == 0, result.output
                figures.append(1000 * (time.process_time() - began))
    return [size / 1000, *figures]


def main(only=""):
    measure(a_sliding_window, {}, 1)  # Imports are not what is measured.
    titles = "".join(f"{title:>16}" for title in ("KB", "middleware", "gateway", *COMMANDS))
    print(f"{'ms of CPU at 1x and 10x':30}{titles}")
    for name, (workload, settings) in FEATURES.items():
        if only in name:
            pairs = zip(measure(workload, settings, 1), measure(workload, settings, 10), strict=True)
            print(f"{name:30}" + "".join(f"{small:9.1f}{large:7.1f}" for small, large in pairs), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
