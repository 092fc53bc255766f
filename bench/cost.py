"""What a run with changes costs, emulated: beside the same run with none, and beside the same run sent directly."""

import argparse
import random
import statistics
import tempfile
from pathlib import Path

from keepwarm.api.system import BOUNDARY
from tests.support.fleets import generate, played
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


def nine_with_boundary(number):
    """The same, with the boundary line before the date and the memory."""
    tools, system = nine_changes(number)
    return tools, system.replace("Today is", f"{BOUNDARY}\nToday is")


def added_only(number):
    """The changes among those nine that `workarounds` can carry on any model."""
    stage = number // 6
    return CATALOGUE[: 46 if stage >= 8 else 41 if stage >= 1 else 40], prompt(day=1 + (stage >= 3), memory=stage >= 7)


def ten_of_sixty(number):
    return random.Random(number).sample(CATALOGUE, 10), prompt()


def clock_every_turn(number):
    return CATALOGUE[:40], prompt(clock=f" 10:{number:02}")


def run(wants, model, via, thinking=True, **settings):
    """The cost in dollars, and the first and last prompt sizes. An agent that gets the thinking 400 drops its own."""
    with tempfile.TemporaryDirectory() as folder, World(Path(folder), via, **settings) as world:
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
        for wants in (no_change, nine_changes, nine_with_boundary, ten_of_sixty, clock_every_turn):
            direct, kept = (run(wants, model, via)[0] for via in ("direct", "engine"))
            print(
                f"  {wants.__name__:18} direct ${direct:6.2f} ({direct / baseline:5.2f}x no change)   "
                f"keepwarm ${kept:6.2f} ({kept / baseline:5.3f}x no change, {direct / kept:4.1f}x cheaper)"
            )


def with_workarounds():
    for model, wants in (("claude-sonnet-5", added_only), ("claude-sonnet-5", nine_changes), (MODELS[1], nine_changes)):
        baseline = run(no_change, model, "direct")[0]
        off, on = (run(wants, model, "engine", workarounds=allowed)[0] / baseline for allowed in (False, True))
        print(f"{model} {wants.__name__}: {off:.3f}x no change, and {on:.3f}x with workarounds")


def generated(count):
    ratios = {}
    for seed in range(count):
        fleet = generate(seed)
        with played(fleet) as kept, played(fleet, "direct") as direct:
            # A request that the API refuses ends its conversation, and the two bills are then for different work.
            if kept.answered == direct.answered:
                ratios[seed] = kept.world.cost() / direct.world.cost()
    worst = sorted(ratios, key=ratios.get, reverse=True)
    median, above = statistics.median(ratios.values()), sum(ratio > 1.02 for ratio in ratios.values())
    print(f"{len(ratios)} of {count} generated fleets were answered alike both ways")
    print(f"  against direct: median {median:.3f}x, worst {ratios[worst[0]]:.3f}x; above 1.02x: {above}")
    for seed in worst[: min(above, 10)]:
        fleet = generate(seed)
        steps = ", ".join(step for _, step, *_ in fleet.events)
        print(f"  {ratios[seed]:.3f}x seed {seed} {fleet.platform} {fleet.model} markers {fleet.markers!r}: {steps}")


def main(fleets=1000):
    print("All figures are emulated.")
    long_runs()
    with_workarounds()
    generated(fleets)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fleets", type=int, default=1000)
    main(parser.parse_args().fleets)
