"""What a run with changes costs, emulated: beside the same run with none, and beside the same run sent directly."""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

from tests.support.scenarios import MARKERS, PROFILES, STEPS, Scenario, playing
from tests.support.world import Agent, World, prose, tool

MODELS = ["claude-opus-5-6", "claude-sonnet-5-5", "claude-sonnet-4-6"]
REQUESTS = 60
CATALOGUE = [tool(f"t{n}", words=130) for n in range(60)]
RULES = "\n\n".join(f"Rule {n}: {prose(n, 100)}." for n in range(60))


def prompt(day=1, clock="", memory=0):
    facts = "\n".join(f"- Fact {n}: {prose(n, 20)}." for n in range(5 + memory))
    return f"{RULES}\n\nToday is 2026-03-{day:02}{clock}.\n\n# Memory\n{facts}"


def no_change(number):
    return CATALOGUE[:40], prompt()


def nine_changes(number):
    """One every six requests: added, removed, midnight, returned, redefined, reordered, memory, five added, removed."""
    stage = number // 6
    tools = CATALOGUE[: 46 if stage >= 8 else 41 if stage >= 1 else 40]
    gone = {"t7"} if 2 <= stage < 4 else {"t9"} if stage >= 9 else set()
    tools = [
        tool("t3", 2, words=130) if t["name"] == "t3" and stage >= 5 else t for t in tools if t["name"] not in gone
    ]
    return tools[::-1] if stage >= 6 else tools, prompt(day=1 + (stage >= 3), memory=stage >= 7)


def ten_of_sixty(number):
    return random.Random(number).sample(CATALOGUE, 10), prompt()


def clock_every_turn(number):
    return CATALOGUE[:40], prompt(clock=f" 10:{number:02}")


def run(wants, model, via, thinking=True):
    """The cost in dollars, and the first and last prompt sizes. An agent that gets the thinking 400 drops its own."""
    with tempfile.TemporaryDirectory() as folder, World(Path(folder), via) as world:
        agent = Agent(world, model=model, markers="tools system last", thinking=thinking)
        agent.messages[0]["content"], agent.result_words = prose("task", 15_500), 800
        sizes = []
        for number in range(REQUESTS):
            agent.tools, agent.system = wants(number)
            if (result := agent.send()).status != 200:
                agent.drop_thinking()
                result = agent.send()
            agent.take(result)
            sizes.append(result.usage.prompt)
            world.advance(20)
        return world.cost(), sizes[0], sizes[-1]


def long_runs():
    for model in MODELS:
        baseline, first, last = run(no_change, model, "direct")
        print(f"{model}: {REQUESTS} requests from {first:,} to {last:,} tokens; ${baseline:.2f} with no change")
        for wants in (no_change, nine_changes, ten_of_sixty, clock_every_turn):
            direct, kept = (run(wants, model, via)[0] for via in ("direct", "engine"))
            print(
                f"  {wants.__name__:17} direct ${direct:6.2f} ({direct / baseline:5.2f}x no change)   "
                f"keepwarm ${kept:6.2f} ({kept / baseline:5.3f}x no change, {direct / kept:4.1f}x cheaper)"
            )


def generated(count):
    ratios = []
    for seed in range(count):
        choose = random.Random(seed)
        steps = [(choose.choice(STEPS), choose.randrange(20)) for _ in range(choose.randint(4, 14))]
        scenario = Scenario(
            choose.choice(PROFILES), choose.choice(MARKERS), choose.random() < 0.5, seed % 4 == 0, steps
        )
        costs = []
        for via in ("engine", "direct"):
            with tempfile.TemporaryDirectory() as folder, World(Path(folder), via, scenario.profile[0]) as world:
                costs.append([world.cost() for _ in playing(world, scenario, [])])
        # A run ends at a request that the API refuses, so the two are compared as far as both went.
        *_, (kept, direct) = zip(*costs, strict=False)
        ratios.append((kept / direct, seed, scenario))
    ratios.sort(reverse=True, key=lambda entry: entry[0])
    above = [entry for entry in ratios if entry[0] > 1.02]
    median = statistics.median(ratio for ratio, *_ in ratios)
    print(f"{count} generated conversations against direct: median {median:.3f}x, worst {ratios[0][0]:.3f}x")
    print(f"  above 1.02x: {len(above)}")
    for ratio, seed, scenario in above:
        steps = ", ".join(step for step, _ in scenario.steps)
        print(
            f"  {ratio:.3f}x seed {seed} {scenario.profile} markers {scenario.markers!r} {scenario.boundary=}: {steps}"
        )


def main(conversations=1000):
    print("All figures are emulated.")
    long_runs()
    generated(conversations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=1000)
    main(parser.parse_args().conversations)
