"""Applications whose requests are laid out as their source does it. Sizes are typical, not measured."""

import random

from bench.applications.parts import arrivals, call, filler, pause, play, results, size, tool_of, user
from tests.support.workloads import IMAGE, marked, with_marker
from tests.support.world import MARK, text


def browser_use(site, seed):
    """browser-use 0.13. A marked tool and system prompt, and one user message that is rebuilt on each step.

    Its one text block has the task, a history that grows, and the page. A screenshot follows.
    """
    rng = random.Random(seed)
    tools = [tool_of("AgentOutput", 14_000) | {"cache_control": MARK}]
    system = marked(filler("browser-use", 24_000))

    def session(number):
        past = f"<user_request>\n{filler((seed, number), 300)}\n</user_request>\n<agent_history>\n"
        for step in range(rng.randint(8, 22)):
            page = filler((seed, number, step, "page"), 7000)
            state = f"{past}</agent_history>\n<browser_state>\n{page}\n</browser_state>"
            done = filler((seed, number, step), 600)
            site.hear([call("AgentOutput", done)], system, [user([text(state), IMAGE])], tools)
            past += f"<step>\n{done}\n</step>\n"
            yield rng.uniform(5, 20)

    play(site, [(start, session(number)) for number, start in enumerate(arrivals(rng, 14, 120))])


def roo_code(site, seed, tasks=10):
    """Roo Code. Thinking, 16 tools, a marked prompt with the user's folder in the middle, and two marked user turns.

    A mode switch changes the prompt's first line and one tool. The client then leaves out its earlier thinking, which
    the API would refuse. A third of the steps wait for a person.
    """
    rng = random.Random(seed)
    common_tools = [tool_of(f"roo_{n}", 900) for n in range(15)]

    def session(number):
        folder = f"The workspace is /home/{rng.choice(['ann', 'bo', 'cy', 'di'])}/project."
        mode = rng.choice(["architect", "code"])
        history = [user([text(filler((seed, number), 400)), text(filler((seed, number, "files"), 3000))])]
        for step in range(rng.randint(10, 30)):
            if step and rng.random() < 0.06:
                mode = rng.choice([other for other in ("architect", "code", "debug") if other != mode])
                history = [without_thinking(message) for message in history]
            system = f"You are Roo, in {mode} mode.\n{filler('roo', 8000)}\n{folder}\n{filler('rules', 8000)}"
            tools = [*common_tools, tool_of(f"{mode}_tool", 900)]
            thought = {"type": "thinking", "thinking": filler((seed, number, step, "thought"), size(rng, 400))}
            action = call("roo_0", filler((seed, number, step, "call"), size(rng, 300)))
            sent = with_marker(history, -1, -3)
            reply = site.hear([thought, action], marked(system), sent, tools, thinking={"type": "adaptive"})
            outcome = results(reply, filler((seed, number, step), size(rng, 2000)))
            history += [reply, user([*outcome, text(filler((seed, number, step, "environment"), 500))])]
            yield pause(rng) if rng.random() < 1 / 3 else rng.uniform(4, 20)

    play(site, [(start, session(number)) for number, start in enumerate(arrivals(rng, tasks, 600))])


def without_thinking(message):
    return message | {"content": [block for block in message["content"] if block["type"] != "thinking"]}


def swarm(site, seed):
    """LangGraph swarm. Three agents share one history, and each has its own first line and tools. No markers."""
    rng = random.Random(seed)
    agents = ("flights", "hotels", "cars")

    def head(agent):
        own = [tool_of(f"{agent}_{n}", 600) for n in range(4)]
        handoffs = [tool_of(f"transfer_to_{other}", 80) for other in agents if other != agent]
        return f"You are the assistant for {agent}.\n{filler('swarm', 4000)}", own + handoffs

    def session(number):
        agent, history = agents[0], []

        def step(reply):
            system, tools = head(agent)
            history.append(site.hear(reply, system, history, tools))

        for turn in range(rng.randint(2, 7)):
            history.append(user(filler((seed, number, turn), size(rng, 150))))
            if rng.random() < 0.35:
                successor = rng.choice([other for other in agents if other != agent])
                step([call(f"transfer_to_{successor}", "")])
                history.append(user(results(history[-1], f"Transferred to {successor}.")))
                agent = successor
                yield 2
            if rng.random() < 0.7:
                step([call(f"{agent}_0", filler((seed, number, turn, "call"), 60))])
                history.append(user(results(history[-1], filler((seed, number, turn, "found"), size(rng, 1200)))))
                yield 3
            step(filler((seed, number, turn, "answer"), size(rng, 400)))
            yield pause(rng)

    play(site, [(start, session(number)) for number, start in enumerate(arrivals(rng, 30, 90))])


def judge(site, seed):
    """A judge in Inspect. One-shot calls, five at a time, with automatic caching.

    One user block opens with a shared rubric. A random tag, the question and the answer follow.
    """
    rng = random.Random(seed)

    def worker(number):
        for sample in range(40):
            tag = f"[BEGIN DATA {rng.getrandbits(64):016x}]"
            question = filler((seed, number, sample), size(rng, 1500))
            answer = filler((seed, number, sample, "answer"), size(rng, 4500))
            prompt = f"{filler('rubric', 6000)}\n{tag}\n{question}\n{answer}"
            site.hear(filler((seed, number, sample, "grade"), 500), None, [user(prompt)], cache_control=MARK)
            yield rng.uniform(4, 12)

    play(site, [(0, worker(number)) for number in range(5)])
