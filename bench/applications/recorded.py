"""Applications whose traffic was recorded. Sizes and times are real where the record has them."""

import json
import random

from bench.applications.parts import assistant, filler, pause, play, recorded, results, user
from tests.support.workloads import marked
from tests.support.world import text

CHARACTERS_PER_TOKEN = 4
_MOONCAKE_BLOCK = 512 * CHARACTERS_PER_TOKEN


def mooncake(site, seed):
    """A real chat service, unmarked: kvcache-ai/Mooncake, FAST25-release/traces/conversation_trace.jsonl (Apache-2.0).

    The trace has a hash for each 512 tokens. The first is the system prompt. A request continues an earlier one if it
    begins with all of that one's whole blocks. The seed chooses one of two samples.
    """
    chats, now = {}, 0
    for number, request in enumerate(recorded("mooncake")[seed % 2]):
        site.wait(request["timestamp"] / 1000 - now)
        now = request["timestamp"] / 1000
        hashes = tuple(request["hash_ids"])
        shared = next((n for n in range(len(hashes) - 1, 1, -1) if hashes[:n] in chats), 1)
        history, tokens_before = chats.get(hashes[:shared], ([], 512))

        new_characters = max(40, (request["input_length"] - tokens_before) * CHARACTERS_PER_TOKEN)
        new_text = "\n".join(filler(block, _MOONCAKE_BLOCK) for block in hashes[shared:] or [f"short {number}"])
        messages = [*history, user(new_text[:new_characters].rstrip())]
        answer = filler(("answer", number), request["output_length"] * CHARACTERS_PER_TOKEN)
        reply = site.hear(answer, filler(hashes[0], _MOONCAKE_BLOCK), messages)
        if len(hashes) > 2:
            chats[hashes[:-1]] = ([*messages, reply], request["input_length"] + request["output_length"])


def tau_bench(site, seed):
    """A support agent, unmarked: sierra-research/tau-bench, historical_trajectories/gpt-4o-airline.json (MIT).

    The record has no times, so runs start half a minute apart and steps take seconds. The seed chooses the even or
    the odd runs.
    """
    rng, data = random.Random(seed), recorded("tau-bench")

    def session(steps):
        history = []
        for step in steps:
            if step["role"] == "user":
                history.append(user(step["content"]))
            elif step["role"] == "tool":
                history.append(user(results(history[-1], step["content"] or "Done.")))
            else:
                history.append(site.hear(_as_blocks(step), data["system"], history, data["tools"]))
                yield rng.uniform(2, 12)

    play(site, [(30 * number, session(run["traj"])) for number, run in enumerate(data["runs"][seed % 2 :: 2])])


def _as_blocks(step):
    said = [text(step["content"])] if step["content"] else []
    functions = [call["function"] for call in step.get("tool_calls") or ()]
    return said + [{"type": "tool_use", "name": f["name"], "input": json.loads(f["arguments"])} for f in functions]


def aider(site, seed, cache_prompts=False):
    """82 real sessions: Aider-AI/aider, tests/fixtures/chat-history.md (Apache-2.0).

    A request is the system prompt, example turns, a repository map, finished turns, the files in the chat, the current
    turns, and a question that ends in a reminder. Unmarked, the map changes every time. With `--cache-prompts` it
    changes with the set of files, and the examples, map and files are marked. The record gives only the size of a
    whole request, so what the other parts leave of it goes to the map and the files. Every seed plays the same
    sessions, with other pauses and edits.
    """
    rng = random.Random(seed)
    mark = marked if cache_prompts else str
    system, reminder = filler("aider", 4600), filler("reminder", 2000)
    examples = [user(filler("example", 100)), assistant(filler("shown", 900))]
    examples += [user(filler("another", 150)), assistant(mark("Ok."))]
    repository = {}

    def session(number, events):
        names, finished, current, map_size = [], [], [], None
        for turn, (kind, *details) in enumerate(events):
            if kind == "clear":
                finished, current = [], []
            elif kind == "add":
                names = sorted({*names, *details})
            elif kind == "edit":
                (name,) = details
                if name in repository:
                    repository[name] = _edited(repository[name], rng)
                if current:
                    finished, current = [*finished, *current, user("I committed the changes."), assistant("Ok.")], []
            else:
                asked, answered, tokens = details
                known = sum(len(repository.get(name, "")) for name in names)
                room = tokens * CHARACTERS_PER_TOKEN - 7800 - known - len(json.dumps(finished + current))
                map_size = map_size or max(200, min(room, 4000) if names else room)
                unread = [name for name in names if name not in repository]
                for name in unread:
                    repository[name] = filler(name, max(1000, (room - map_size) / len(unread)))

                map_seed = (seed, number, *names) if cache_prompts else (seed, number, turn)
                repository_map = [user(filler(map_seed, map_size)), assistant(mark("Ok, I will ask before I edit."))]
                files = "\n".join(f"{name}\n{repository[name]}" for name in names) or "No files are shared yet."
                question = filler((seed, number, turn, "asked"), asked)
                messages = [*examples, *repository_map, *finished, user(files), assistant(mark("Ok.")), *current]
                answer = filler((seed, number, turn, "answered"), answered)
                reply = site.hear(answer, system, [*messages, user(f"{question}\n\n{reminder}")])
                current += [user(question), reply]
                yield pause(rng)

    play(site, [(each["t"], session(number, each["ev"])) for number, each in enumerate(recorded("aider"))])


def aider_caching(site, seed):
    aider(site, seed, cache_prompts=True)


def _edited(source, rng):
    lines = source.split("\n")
    lines[rng.randrange(len(lines))] = filler(rng.random(), 150)
    return "\n".join(lines)
