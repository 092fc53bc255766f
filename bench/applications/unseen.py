"""Applications that are kept out of all tuning. If you are tuning the planner, do not read on.

Each lays out its requests as its source does. Sizes, times and the lengths of tasks are typical, not measured.
"""

import random

from bench.applications.parts import arrivals, assistant, call, filler, pause, play, results, size, tool_of, user
from tests.support.workloads import marked, with_marker
from tests.support.world import text


def openhands(site, seed):
    """All-Hands-AI/OpenHands: openhands/memory/condenser/impl/llm_summarizing_condenser.py, and the method
    `_apply_prompt_caching` of its SDK.

    The system prompt and the last message are marked. When the history is too long, a one-shot call summarises its
    middle; the task, the summary and the newest events are kept, to half the limit. The limit here is 40 events, to
    keep the run short. Now and then the agent stops and a person answers.
    """
    rng = random.Random(seed)
    system, tools = marked(filler("openhands", 6000)), [tool_of(f"hands_{n}", 1400) for n in range(7)]

    def session(number):
        task, summary, events = text(filler((seed, number), size(rng, 1500))), [], []
        for step in range(rng.randint(15, 55)):
            if len(events) > 40:
                forgotten = "\n\n".join(str(event["content"]) for event in events[:-18])
                earlier = summary[0]["text"] if summary else "No events summarized"
                prompt = f"{filler('condense', 700)}\n\n{earlier}\n\n{forgotten}"
                summary = site.hear(filler((seed, number, step, "summary"), 2500), None, [user(prompt)])["content"]
                events = events[-18:]
                yield 15
            is_stopping = rng.random() < 0.08
            said = text(filler((seed, number, step, "said"), size(rng, 200)))
            action = [] if is_stopping else [call("hands_0", filler((seed, number, step, "call"), size(rng, 300)))]
            reply = site.hear([said, *action], system, with_marker([user([task, *summary]), *events], -1), tools)
            outcome = filler((seed, number, step), size(rng, 200 if is_stopping else 1500))
            events += [reply, user(outcome if is_stopping else results(reply, outcome))]
            yield pause(rng) if is_stopping else rng.uniform(4, 40)

    play(site, [(start, session(number)) for number, start in enumerate(arrivals(rng, 7, 700))])


def autogpt(site, seed):
    """Significant-Gravitas/AutoGPT, under classic/: original_autogpt/autogpt/agents/prompt_strategies/one_shot.py and
    forge/forge/components/action_history/action_history.py.

    No markers. The system prompt opens with the agent's name and role. The task follows, then summaries of older steps
    as far as 1,024 tokens allow, the last four steps in full, and a fixed closing instruction. A person approves some
    of the steps.
    """
    rng = random.Random(seed)
    tools = [tool_of(f"command_{n}", 250) for n in range(18)]

    def session(number):
        system = f"You are Agent {number}, {filler((seed, number, 'role'), 120)}\n\n{filler('autogpt', 7000)}"
        task, steps = text(filler((seed, number), size(rng, 400))), []
        for step in range(rng.randint(8, 30)):
            recent = [message for pair in steps[-4:] for message in pair]
            fitting = max(0, 4096 - len(str(recent))) // 200
            older = range(max(0, step - 4 - fitting), step - 4)
            summaries = "\n\n".join(f"* Step {n + 1}: {filler((seed, number, n, 'summary'), 190)}" for n in older)
            progress = [text(f"## Progress so far\n{summaries}")] if summaries else []
            *earlier, last = [user([task, *progress]), *recent]
            messages = [*earlier, user([*last["content"], text(filler("choose", 450))])]
            thoughts = text(filler((seed, number, step, "thoughts"), size(rng, 500)))
            reply = site.hear([thoughts, call("command_0", filler(step, 60))], system, messages, tools)
            steps.append((reply, user(results(reply, filler((seed, number, step), size(rng, 600))))))
            yield pause(rng) if rng.random() < 0.25 else rng.uniform(5, 25)

    play(site, [(start, session(number)) for number, start in enumerate(arrivals(rng, 10, 500))])


def smolagents(site, seed):
    """huggingface/smolagents: src/smolagents/memory.py and agents.py. A `CodeAgent` that plans every fourth step.

    No tools and no markers. Code and observations are plain text. The first plan is one user message, with the task
    near its end. A later plan has its own system prompt, which holds the task, and sees the history without the
    model's words or earlier plans.
    """
    rng = random.Random(seed)

    def session(number):
        task = filler((seed, number), size(rng, 400))
        history = [user([text(f"New task:\n{task}")])]
        summarised = [*history]
        for step in range(rng.randint(3, 14)):
            if step % 4 == 0:
                plan = filler((seed, number, step, "plan"), 1500)
                if step:
                    closing = user([*summarised[-1]["content"], text(filler("update the plan", 1800))])
                    site.hear(
                        plan, f"{filler('replan', 200)}\n{task}\n{filler('facts', 300)}", [*summarised[:-1], closing]
                    )
                else:
                    site.hear(plan, None, [user(f"{filler('first plan', 2600)}\n{task}\nFirst write the facts.")])
                history += [assistant([text(plan)]), user([text("Now proceed and carry out this plan.")])]
                yield rng.uniform(10, 25)
            code = filler((seed, number, step, "code"), size(rng, 300))
            reply = site.hear(f"{filler((seed, number, step, 'thought'), 250)}\n{code}", filler("smol", 9000), history)
            calling = text(f"Calling tools:\n{code}")
            observation = user([text(f"Observation:\n{filler((seed, number, step), size(rng, 2500))}")])
            history += [assistant([*reply["content"], calling]), observation]
            summarised += [assistant([calling]), observation]
            yield rng.uniform(4, 30)

    play(site, [(start, session(number)) for number, start in enumerate(arrivals(rng, 20, 200))])


def deep_research(site, seed):
    """langchain-ai/open_deep_research: src/open_deep_research/deep_researcher.py.

    No markers. Two one-shot calls clarify the question and write a brief. A supervisor starts researchers side by
    side, and waits for them. Each searches in a loop, and then sends its whole history under another system prompt and
    without tools, to be compressed. One last call writes the report.
    """
    rng = random.Random(seed)
    lead_tools = [tool_of("ConductResearch", 300), tool_of("ResearchComplete", 80)]
    search_tools = [tool_of("search", 600), tool_of("ResearchComplete", 80)]

    def researcher(topic):
        history = [user(filler(topic, 700))]
        for step in range(rng.randint(2, 6)):
            reply = site.hear(
                [call("search", filler((topic, step), 100))], filler("researcher", 3200), history, search_tools
            )
            history += [reply, user(results(reply, filler((topic, step, "found"), size(rng, 6000))))]
            yield
        closing = user([*history[-1]["content"], text(filler("clean up", 300))])
        site.hear(filler((topic, "notes"), 5000), filler("compress", 3000), [*history[:-1], closing])
        yield

    def session(number):
        question, brief = filler((seed, number), size(rng, 300)), filler((seed, number, "brief"), 900)
        for purpose, answer in (("clarify", "No questions."), ("brief", brief)):
            site.hear(answer, None, [user(f"{filler(purpose, 120)}\n{question}\n{filler((purpose, 'rules'), 2000)}")])
            yield 6
        history, notes = [user(brief)], []
        for turn in range(rng.randint(1, 3)):
            topics = [(seed, number, turn, n) for n in range(rng.randint(1, 4))]
            calls = [call("ConductResearch", filler(topic, 700)) for topic in topics]
            reply = site.hear(calls, filler("supervisor", 4500), history, lead_tools)
            yield 10
            working = [researcher(topic) for topic in topics]
            while working := [each for each in working if next(each, "done") != "done"]:
                yield rng.uniform(20, 70)
            found = [filler((topic, "notes"), 5000) for topic in topics]
            history += [reply, user([r | {"content": f} for r, f in zip(results(reply, ""), found, strict=True)])]
            notes += found
        site.hear([call("ResearchComplete", "")], filler("supervisor", 4500), history, lead_tools)
        yield 5
        prompt = "\n".join([filler("report", 100), brief, question, *notes, filler("report rules", 4000)])
        site.hear(filler((seed, number, "report"), 8000), None, [user(prompt)])

    play(site, [(start, session(number)) for number, start in enumerate(arrivals(rng, 8, 500))])
