"""Fleets and edited histories as clients send them, and as the best faithful requests that could be written by hand.

A workload is a function of a `Site`. With `site.by_hand` it sends the hand-written form, straight to the emulator.
"""

import json
import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from keepwarm.emulator import Emulator, Reply
from tests.support.scenarios import BOUNDARY
from tests.support.world import MARK, OPUS, World, blocks, prose, text, tool

TURN_SCOPED = "mid-conversation-system-clear-at-2026-08-21"
CATALOGUE = [tool(f"t{n}", words=130) for n in range(160)]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


class Bill(NamedTuple):
    cost: float
    reported_saving: float


class Site(ExitStack):
    """One emulator, with `replicas` engines on one store in front of it, or none."""

    def __init__(self, model=OPUS, replicas=1, *, by_hand=False, size=60, **settings):
        super().__init__()
        self.model, self.by_hand, self.size, self._turn = model, by_hand, size, count()
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.emulator = Emulator(clock=lambda: self.worlds[0].now)
        via = "engine" if replicas and not by_hand else "direct"
        self.worlds = [
            self.enter_context(World(folder, via, emulator=self.emulator, **settings)) for _ in range(replicas or 1)
        ]
        self.emulator.responder = self._answer
        self.calls_a_tool, self.last = False, None

    def _answer(self, request):
        said = prose(json.dumps(request["messages"][-1])[-200:], 40)
        return Reply.tool_use("t0", {"y": 1, "x": said}) if self.calls_a_tool else Reply.text(said)

    def wait(self, seconds):
        for world in self.worlds:
            world.now += seconds

    def ask(self, system, messages, tools=(), user=None, betas=(), **fields):
        """The reply, as a message."""
        body = {"model": self.model, "max_tokens": 200, "system": system, "messages": messages, **fields}
        world = self.worlds[next(self._turn) % len(self.worlds)]
        named = {"keepwarm-user": str(user)} if user is not None else {}
        reply = self.post(world, body | ({"tools": [*tools]} if tools else {}), betas, named)
        return {"role": "assistant", "content": reply["content"]}

    def post(self, world, body, betas, headers):
        self.last = result = world.post(body, betas=betas, headers=headers)
        assert result.status == 200, result.reply
        return result.reply

    def bill(self):
        world = self.worlds[0]
        saved = sum(row.saved_usd or 0 for row in world.ledger.rows()) if world.via != "direct" else 0
        return Bill(world.cost(), saved)


def run(workload, model=OPUS, replicas=1, **options):
    """With no replicas it goes direct."""
    with Site(model, replicas, **options) as site:
        workload(site)
        return site.bill()


def manual(seed, lines):
    return "\n".join(f"Rule {n}: {prose((seed, n), 50)}." for n in range(lines))


def marked(content):
    *front, last = blocks({"content": content})
    return [*front, last | {"cache_control": MARK}]


def with_marker(messages, *indexes):
    chosen = {index % len(messages) for index in indexes if -len(messages) <= index < len(messages)}
    return [m | {"content": marked(m["content"])} if i in chosen else m for i, m in enumerate(messages)]


def says(seed, words=40):
    return {"role": "user", "content": prose(seed, words)}


def answer_to(reply, seed, content=None):
    calls = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call, "content": content or prose(seed, 300)} for call in calls]
    return {"role": "user", "content": results} if results else says(seed)


def conversations(site, turns, head, together=False):
    """`head` gives a turn's system prompt and tools. The prompt and the last message are marked."""
    histories = [[says(("hi", n))] for n in range(site.size)]
    order = [(n, turn) for n in range(site.size) for turn in range(turns)]
    site.calls_a_tool = True
    for n, turn in sorted(order, key=lambda pair: pair[::-1]) if together else order:
        system, tools = head(n, turn)
        reply = site.ask(marked(system), with_marker(histories[n], -1), tools, user=n)
        histories[n] += [reply, answer_to(reply, (n, turn), "Done.")]
        site.wait(1)


def same_tools_gained(site):
    conversations(site, 4, lambda n, turn: (manual("app", 40), CATALOGUE[: 65 if turn else 5]))


def same_manual_gained(site):
    def head(n, turn):
        return manual("app", 40) + (turn > 0) * f"\n{manual('manual', 200)}", CATALOGUE[:5]

    conversations(site, 4, head, together=True)


def router_narrows_tools(site):
    def head(n, turn):
        return manual("app", 20), [CATALOGUE[0], *CATALOGUE[1 + 2 * (n % 5) :][:2]] if turn else CATALOGUE[:150]

    conversations(site, 6, head)


def one_tool_gained(site):
    conversations(site, 5, lambda n, turn: (manual("app", 80), CATALOGUE[: 20 + (turn > 1)]))


def two_unmarked_requests(site):
    """Each conversation has a prompt of its own. By hand, its first request writes and its second reads."""
    for n in range(site.size):
        system, history = manual(n, 60), [says(n)]
        for turn in range(2):
            history += [site.ask(system, with_marker(history, 0) if site.by_hand else history), says((n, turn))]
            site.wait(2)


def one_shot_calls(site):
    system = manual("app", 200)
    for n in range(site.size):
        site.ask(marked(system) if site.by_hand else system, [says(n)])
        site.wait(2)


def name_ends_the_prompt(site):
    rules = manual("app", 200)
    for n in range(site.size):
        name, history = f"The customer is {prose(n, 3)} {n}.", [says(n)]
        system = [*marked(f"{rules}\n"), text(name)] if site.by_hand else marked(f"{rules}\n{name}")
        for turn in range(3):
            history += [site.ask(system, with_marker(history, -1), user=n), says((n, turn))]
            site.wait(2)


def cold_fan_out(site):
    """Five jobs, each with a document of its own and twelve workers. By hand, one worker goes first."""
    handle = site.emulator.handle

    def slowly(*request):
        response = handle(*request)
        site.wait(0.01)
        return response

    site.emulator.rules, site.emulator.handle = structs.replace(site.emulator.rules, latency_seconds=0.4), slowly
    for job in range(max(1, site.size // 12)):
        system = marked(manual(job, 200))
        first = site.by_hand and site.ask(system, [says(0)])
        with ThreadPoolExecutor(12) as workers:
            [*workers.map(lambda n, system=system: site.ask(system, [says(n)]), range(bool(first), 12))]


def unmarked_clock(site):
    """A marked block of rules, then a clock. By hand, the clock goes after the history."""
    rules, history = marked(manual("app", 100)), [says(0)]
    for turn in range(40):
        clock = f"Current time: 10:{turn:02}"
        if site.by_hand:
            sent = with_marker(history, -1)
            reply = site.ask(rules, [*sent[:-1], sent[-1] | {"content": [*sent[-1]["content"], text(clock)]}])
        else:
            reply = site.ask([*rules, text(clock)], history, user=0)
        history += [reply, says(turn)]
        site.wait(60)


def edited(edit, lasting, *, calls_tools=False, result=None, turns=40):
    """`edit` makes what is sent from the whole history. `lasting` gives the indexes to mark by hand."""

    def workload(site):
        system, history = manual("app", 40), [says("task", 200)]
        site.calls_a_tool, tools = calls_tools, CATALOGUE[:5] if calls_tools else ()
        for turn in range(turns):
            sent = edit(history, turn)
            if site.by_hand:
                reply = site.ask(marked(system), with_marker(sent, *lasting(sent, turn)), tools)
            else:
                reply = site.ask(system, sent, tools, cache_control=MARK)
            history += [reply, answer_to(reply, turn, result and result(turn)) if calls_tools else says(turn, 200)]
            site.wait(20)

    return workload


def sliding_window(turns=8, every=1, pinned=0):
    def edit(history, turn):
        dropped = max(0, turn - turns + 1) // every * every
        return history[: 2 * pinned] + history[2 * (pinned + dropped) :] if turn >= pinned + dropped else history

    def lasting(sent, turn):
        is_cut_next = turn >= turns - 1 and (turn - turns + 2) % every == 0
        reads = [-3] if turn and not (turn >= turns and (turn - turns + 1) % every == 0) else []
        return ([2 * pinned - 1] if pinned else []) + reads + ([] if is_cut_next else [-1])

    return edited(edit, lasting)


def reminder(*, leads=True):
    def edit(history, turn):
        note, own = text(f"<reminder>Step {turn}. {prose('note', 30)}</reminder>"), blocks(history[-1])
        return [*history[:-1], history[-1] | {"content": [note, *own] if leads else [*own, note]}]

    return edited(edit, lambda sent, turn: [-2])


def screenshots(kept=3, every=1):
    def has_image(message):
        return "image/png" in json.dumps(message)

    def edit(history, turn):
        old = [index for index, message in enumerate(history) if has_image(message)][:-kept]
        blank = [text("[removed]")]
        return [
            m | {"content": [m["content"][0] | {"content": blank}]} if i in old else m for i, m in enumerate(history)
        ]

    def lasting(sent, turn):
        shown = [index for index, message in enumerate(sent) if has_image(message)]
        if len(shown) < kept:
            return [-1]
        return [shown[0] - 1] + ([] if turn % every == 0 else [-1])

    def result(turn):
        return [text(prose(turn, 100)), *[IMAGE] * (turn % every == 0)]

    return edited(edit, lasting, calls_tools=True, result=result)


def sorted_keys(site):
    """Every fifth turn the history comes back from a database that sorts keys."""

    def edit(history, turn):
        stored = 0 if site.by_hand else 2 * (turn // 5 * 5)
        return json.loads(json.dumps(history[:stored], sort_keys=True)) + history[stored:]

    edited(edit, lambda sent, turn: [-1], calls_tools=True)(site)


def stuck_markers(*, piles_up=False):
    """Four markers that never move, or a new one on each turn with none taken off."""

    def workload(site):
        system, history = marked(manual("app", 40)), [says("task", 200)]
        for turn in range(40):
            theirs = range(0, len(history), 2) if piles_up else (0, 2, 4)
            if site.by_hand or (piles_up and (site.worlds[0].via == "direct" or site.worlds[0].settings.observe)):
                theirs = [-1]  # Sent directly, the fifth is a 400.
            history += [site.ask(system, with_marker(history, *theirs)), says(turn, 200)]
            site.wait(20)

    return workload


def retrieval(declared=BOUNDARY, words=1500):
    """New passages on each turn, at the end of the system prompt. By hand, they go in turn-scoped messages."""

    def workload(site):
        rules, history, scoped = manual("app", 80), [says("task", 100)], []
        takes_them = site.model == OPUS
        for turn in range(40):
            passages = f"<memories>\npassage-{turn} {prose(('found', turn), words)}\n</memories>"
            if site.by_hand and takes_them:
                scoped += with_marker(history[len(history) - 1 - bool(turn) :], -1)
                scoped.append({"role": "system", "content": passages, "clear_at": "next_user_message"})
                reply = site.ask(marked(rules), scoped, betas=[TURN_SCOPED])
                scoped[-2] = history[-1]
            elif site.by_hand:
                reply = site.ask([*marked(rules), text(passages)], history)
            else:
                reply = site.ask(f"{rules}\n{declared}\n{passages}", history, user=0, cache_control=MARK)
            history += [reply, says(turn, 100)]
            site.wait(20)

    return workload


FLEETS = {
    "all gain the same 60 tools": same_tools_gained,
    "all gain the same manual": same_manual_gained,
    "a router narrows 150 tools to 3": router_narrows_tools,
    "all gain one tool": one_tool_gained,
    "two unmarked requests each": two_unmarked_requests,
    "unmarked one-shot calls": one_shot_calls,
    "a name ends the prompt": name_ends_the_prompt,
    "twelve workers start at once": cold_fan_out,
}
HISTORIES = {
    "a marked block, then a clock": unmarked_clock,
    "a window of 8 turns": sliding_window(),
    "a window cut every 4 turns": sliding_window(every=4),
    "a window behind a pinned turn": sliding_window(12, pinned=1),
    "a reminder leads the last message": reminder(),
    "a reminder ends the last message": reminder(leads=False),
    "three screenshots are kept": screenshots(),
    "two are kept, one in three turns": screenshots(2, every=3),
    "a database sorts keys": sorted_keys,
    "four markers that never move": stuck_markers(),
    "markers that are never taken off": stuck_markers(piles_up=True),
    "retrieval after the boundary line": retrieval(),
    "retrieval that is not declared": retrieval(""),
}


def generate(seed, most_lines=12_000):
    """A fleet of 1 to 200 conversations on prompts of 1,000 to 200,000 tokens."""
    choose = random.Random(seed)
    lines = min(round(15 * 190 ** choose.random() ** 2), most_lines // 4)
    size = min(round(200 ** choose.random()), max(1, most_lines // lines))
    style = choose.choice(["", "", "top", "top", "last", "system", "system last", "tools system last", "top 1h"])
    prompts = choose.choice(["shared", "shared", "named", "private"])
    change = choose.choice(
        ["none", "none", "shared tools", "private tool", "removal", "clock", "shared text", "window"]
    )
    pauses, most_turns = (
        choose.choice([(2,), (2,), (5, 30, 200), (5, 5, 5, 500), (400, 900)]),
        choose.choice([1, 2, 4, 10]),
    )
    calls_tools, spacing = choose.random() < 0.6, choose.choice([0.5, 10, 200])
    mark = MARK | {"ttl": "1h"} if "1h" in style else MARK
    events = []
    for n in range(size):
        at = n * spacing
        for turn in range(choose.randint(max(1, most_turns // 2), most_turns)):
            events.append((at, n, turn))
            at += choose.choice(pauses)

    def request(n, turn, history):
        system = manual(n if prompts == "private" else "app", lines) + (prompts == "named") * f"\nThe user is {n}."
        tools = CATALOGUE[:8] if calls_tools or "tool" in change or change == "removal" else []
        if turn:
            gained = {"shared tools": CATALOGUE[8:30], "private tool": [tool(f"own{n}")]}.get(change, [])
            tools = (tools[:4] if change == "removal" else tools) + gained
            system += (change == "shared text") * f"\n{manual('more', 20)}"
        system += (change == "clock") * f"\nCurrent time: 10:{turn:02}"
        messages = history[-5:] if change == "window" and not calls_tools else history
        if "tools" in style and tools:
            tools = [*tools[:-1], tools[-1] | {"cache_control": mark}]
        fields = {"cache_control": mark} if "top" in style else {}
        messages = with_marker(messages, -1) if "last" in style else messages
        return (marked(system) if "system" in style else system, messages, tools), fields

    def workload(site):
        histories, now = [[says((seed, n))] for n in range(size)], 0
        site.calls_a_tool = calls_tools
        for at, n, turn in sorted(events):
            site.wait(at - now)
            parts, fields = request(n, turn, histories[n])
            reply, now = site.ask(*parts, user=n, **fields), at
            histories[n] += [reply, answer_to(reply, (n, turn))]

    workload.about = (
        f"{size} x {most_turns} turns, {lines} {prompts} lines, {change}, {style!r}, {pauses} every {spacing}"
    )
    return workload


def price_of_learning(site):
    """One write of the longest prompt under each distinct head of a direct run."""
    heads = {}
    for entry in site.emulator.requests:
        head = json.dumps([entry.body.get("tools"), [b["text"] for b in blocks({"content": entry.body["system"]})]])
        heads[head] = max(heads.get(head, 0), entry.usage.prompt)
    return sum(heads.values()) * site.worlds[0].settings.profiles.get(site.model).model.prices.cache_write_5m / 1e6
