"""Small workloads on which commit e8b75a5 cost too much, or misreported its saving."""

import random

from bench.applications.parts import call, filler, results, tool_of, user
from bench.metering import with_two_markers
from tests.support.workloads import CATALOGUE, conversations, manual, marked, with_marker
from tests.support.world import MARK, text

TOOLS = [tool_of(f"tool_{n}", 700) for n in range(10)]


def unmarked_agent(site, requests):
    history = [user(filler("task", 400))]
    for step in range(requests):
        reply = site.hear([call("tool_0", filler((step, "call"), 100))], filler("agent", 8000), history, TOOLS)
        history += [reply, user(results(reply, filler(step, 1500)))]
        site.wait(10)


def _as_content(parts, in_blocks):
    return [text(part) for part in parts] if in_blocks else "".join(parts)


def rubric(site, in_blocks):
    for number in range(60):
        parts = [filler("rubric", 20_000) + "\n", filler(number, 600)]
        site.hear(filler((number, "grade"), 200), "You grade answers.", [user(_as_content(parts, in_blocks))])
        site.wait(5)


def name_ends_a_short_prompt(site):
    """One request for each of twenty users. The prompt is too short for one reader alone to pay for a split."""
    for number in range(20):
        system = f"{filler('rules', 9000)}\nThe customer is number {number}."
        site.hear(filler((number, "answer"), 200), system, [user(filler(number, 200))])
        site.wait(5)


def chat_log(site, in_blocks):
    """A whole group chat is sent as one user message, which grows."""
    log = [filler("earlier", 12_000) + "\n"]
    for turn in range(60):
        log.append(f"Ann: {filler(turn, 300)}\n")
        answer = filler((turn, "answer"), 500)
        site.hear(answer, "You are in a group chat.", [user(_as_content(log, in_blocks))], cache_control=MARK)
        log.append(f"Claude: {answer}\n")
        site.wait(30)


def page_history(site, in_blocks):
    """One user message holds a history that grows, and then a page that is new each time."""
    for task in range(4):
        past = [filler((task, "task"), 4000) + "\n"]
        for step in range(20):
            parts = [*past, filler((task, step, "page"), 1500)]
            site.hear("Next.", marked(filler("browser", 3000)), [user(_as_content(parts, in_blocks))])
            past.append(filler((task, step), 1200) + "\n")
            site.wait(10)


def behind_two_markers(site, workload):
    """The traffic comes through a proxy that has put two plain markers on it."""
    site.rewrite = with_two_markers
    workload(site)


def one_tool_on_the_second_request(site):
    site.size = 40
    conversations(site, 3, lambda n, turn: (manual("app", 10), CATALOGUE[: 3 + (turn > 0)]))


def early_mode_switch(site):
    """Each task goes from planning to coding on its second request, which rewrites the prompt's first line."""
    for task in range(12):
        history = [user(filler((task, "task"), 400))]
        for step in range(6):
            system = f"You are in {'code' if step else 'plan'} mode.\n{filler('modes', 16_000)}"
            action = [call("tool_0", filler((task, step, "call"), 100))]
            reply = site.hear(action, marked(system), with_marker(history, -1), TOOLS, user=task)
            history += [reply, user(results(reply, filler((task, step), 1500)))]
            site.wait(10)


def parallel_results(site, reordered):
    """After each turn the history comes back from storage, perhaps with its results in another order."""
    rng, history = random.Random(0), []
    for turn in range(8):
        turn_start = len(history)
        history.append(user(filler((turn, "task"), 200)))
        for step in range(3):
            calls = [call(f"tool_{n}", filler((turn, step, n), 60)) for n in range(3)]
            reply = site.hear(calls, filler("agent", 8000), history, TOOLS, cache_control=MARK)
            found = [r | {"content": filler((turn, step, n, "found"), 1000)} for n, r in enumerate(results(reply, ""))]
            history += [reply, user(found)]
            site.wait(5)
        history.append(site.hear(filler(turn, 400), filler("agent", 8000), history, TOOLS, cache_control=MARK))
        if reordered:
            for index in range(turn_start + 2, len(history), 2):
                history[index] = user(rng.sample(history[index]["content"], 3))
        site.wait(30)


def refreshed_token(site):
    """An unnamed conversation loses a tool, and later its bearer token is refreshed. The workspace stays the same."""
    handle = site.emulator.handle

    def in_one_workspace(method, path, headers, body):
        return handle(method, path, headers | {"authorization": "Bearer key"}, body)

    site.emulator.handle = in_one_workspace
    history = [user(filler("task", 400))]
    for step in range(12):
        site.token = "first" if step < 8 else "second"
        tools = TOOLS if step < 1 else TOOLS[:-1]
        action = [call("tool_0", filler((step, "call"), 100))]
        reply = site.hear(action, marked(filler("agent", 8000)), history, tools, cache_control=MARK)
        history += [reply, user(results(reply, filler(step, 4000)))]
        site.wait(10)
