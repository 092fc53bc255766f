"""The whole bill of recorded Claude Code timings, through the real middleware: `python -m bench.idle`.

The middleware starts with an empty store and learns as it goes, on a moved clock. A conversation starts every 15
minutes, has a head of its own and no label, and marks its system prompt and its last block without a `ttl`.
`refresh_due` is called every 10 seconds. The upstream is a light one that bills with keepwarm's model of the cache, so
every figure is emulated. Prompts are filler, at two tokens to the byte. The rule was tuned on the odd traces.
"""

import argparse
import csv
import gzip
import itertools
import math
import random
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import anthropic
import httpx2
import msgspec
from xxhash import xxh3_128

import keepwarm
from keepwarm.api.cache import PromptCache
from keepwarm.api.profiles import Prices
from keepwarm.api.prompt import Position, Prompt
from tests.support.workloads import Bill
from tests.support.world import World

DATA = Path(__file__).parents[2] / "shared" / "data" / "traces" / "claude-code.csv.gz"
MODEL, TOKENS_PER_BYTE = "claude-opus-5-6", 2
START, BETWEEN_STARTS, TICK = 1_800_000_000, 900, 10
BLOCK = 64  # tokens. The traces compare prompts in blocks of this size.
STUB = 40  # characters
# Worked out on all the traces, each request against the one before it.
REFERENCE_RULES = ("refresh until break-even", "1 hour throughout", "learned rule", "knowing the future")
REFERENCE = {0.1: (0.97, 0.90, 0.91, 0.83), 0.05: (0.90, 0.86, 0.82, 0.73), 0.025: (0.85, 0.83, 0.71, 0.65)}
QUICK, LONG, HOURS = (5, 120), (400, 2400), (4000, 10_000)
HABITS = {
    "no pauses": [QUICK] * 200,
    "pauses of 7 to 40 minutes": [LONG] * 200,
    "pauses of 1 to 3 hours": [HOURS] * 200,
    "none, then long": [QUICK] * 100 + [LONG] * 100,
    "long, then none": [LONG] * 100 + [QUICK] * 100,
}


class Step(NamedTuple):
    at: float
    prompt: int
    output: int
    shared: int  # leading tokens that equal the previous request's
    head: int


def read_traces(path: Path, parity: int) -> list[list[Step]]:
    traces = defaultdict(list)
    with gzip.open(path, "rt") as file:
        for row in csv.DictReader(file):
            counts = [int(row[name] or 0) for name in ("input_tokens", "output_tokens", "shared_with_previous")]
            head = int(row["tool_tokens"]) + int(row["system_tokens"])
            traces[int(row["trace"])].append(Step(float(row["t"]), *counts, head))
    distinct = {tuple(steps): number for number, steps in reversed(traces.items())}
    chosen = [traces[number] for number in sorted(distinct.values()) if number % 2 == parity]
    return [[step._replace(at=step.at + n * BETWEEN_STARTS) for step in steps] for n, steps in enumerate(chosen)]


def one_after_another(traces: list[list[Step]], requests: int) -> list[list[Step]]:
    """The first requests of each trace. Each begins a minute after the one before it has ended."""
    queued, start = [], 0.0
    for steps in traces:
        queued.append([step._replace(at=start + step.at - steps[0].at) for step in steps[:requests]])
        start = queued[-1][-1].at + 60
    return queued


def made_up(habits: list[tuple[float, float]], seed: int = 0) -> list[list[Step]]:
    """One conversation for each habit, which is the range of its pauses in seconds."""
    rng, traces = random.Random(seed), []
    for number, pauses in enumerate(habits):
        at, prompt, steps = number * BETWEEN_STARTS / 3, 0, []
        for _ in range(rng.randint(3, 12)):
            shared, prompt = prompt, (prompt or 12_000) + rng.randint(500, 4000)
            steps.append(Step(at, prompt, 300, shared, 10_000))
            at += rng.uniform(*pauses)
        traces.append(steps)
    return traces


class Upstream:
    """Bills each block by the length of its text, and answers with a tool call."""

    def __init__(self, prices: Prices) -> None:
        self.prices, self.cache = prices, PromptCache()
        self.now, self.usd, self.output, self.ids = float(START), 0.0, 0, itertools.count()
        self.stands_for: dict[str, int] = {}  # the length of the text that each stub replaced

    def stub(self, text: str) -> str:
        """A few words that are billed like the whole text, so that only `usage` shows a prompt's size."""
        self.stands_for[text[:STUB]] = len(text)
        return text[:STUB]

    def answer(self, body: dict) -> dict:
        blocks = [*body["system"], *(block for message in body["messages"] for block in _blocks(message))]
        digest, tokens, positions = xxh3_128(), 0, []
        for step, block in enumerate(blocks):
            text = block.get("text") or block.get("content") or ""
            digest.update((text or block["id"]).encode())
            tokens += self.stands_for.get(text, len(text)) * TOKENS_PER_BYTE
            marker = block.get("cache_control") or (block is blocks[-1] and body.get("cache_control"))
            ttl = marker.get("ttl", "5m") if marker else None
            positions.append(Position(digest.digest(), tokens, "", "messages", ttl, step))
        usage = self.cache.bill(Prompt(positions, tokens, 512), self.now)
        usage = msgspec.structs.replace(usage, output=self.output if body["max_tokens"] else 0)
        self.usd += usage.usd(self.prices)
        call = {"type": "tool_use", "id": f"toolu_{next(self.ids):012}", "name": "t", "input": {}}
        content = [call] if body["max_tokens"] else []
        return {
            "type": "message",
            "role": "assistant",
            "model": MODEL,
            "content": content,
            "usage": usage.as_reported(),
        }

    def handle(self, request: httpx2.Request) -> httpx2.Response:
        reply = msgspec.json.encode(self.answer(msgspec.json.decode(request.content)))
        return httpx2.Response(200, content=reply, headers={"content-type": "application/json"})


def _blocks(message: dict) -> list[dict]:
    return [{"text": message["content"]}] if isinstance(message["content"], str) else message["content"]


class Conversation:
    """Grows, and is cut back, as its trace says."""

    names = map("".join, itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=5))

    def __init__(self, marker: dict, spell=str) -> None:
        self.marker, self.system, self.call = marker, "", None
        self.spell = spell  # gives what is sent for a text
        self.turns: list[tuple[list[dict], int]] = []  # the messages of each, and the prompt's size after it

    def filler(self, tokens: int) -> str:
        size = max(tokens // TOKENS_PER_BYTE, 6)
        return (next(self.names) + " abc" * (size // 4))[:size]

    def request(self, step: Step) -> dict:
        head, kept = len(self.system) * TOKENS_PER_BYTE, step.shared + 2 * BLOCK
        if not head or kept < head:  # The head is new. The messages stay as far as they fit.
            self.system, kept = self.filler(head or min(step.head, step.prompt)), step.prompt
        while len(self.turns) > 1 and self.turns[-1][1] > kept:
            self.turns.pop()
        if self.turns and self.turns[0][1] > kept:  # Even the first message has changed.
            opening = [{"role": "user", "content": [{"type": "text", "text": self.spell(self.filler(0))}]}]
            self.turns = [(opening, head)]
        before = self.turns[-1][1] if self.turns else len(self.system) * TOKENS_PER_BYTE
        text = self.filler(step.prompt - before)
        if self.call and self.turns:
            result = {"type": "tool_result", "tool_use_id": self.call["id"], "content": self.spell(text)}
            turn = [{"role": "assistant", "content": [self.call]}, {"role": "user", "content": [result]}]
        else:
            turn = [{"role": "user", "content": [{"type": "text", "text": self.spell(text)}]}]
        self.turns.append((turn, before + len(text) * TOKENS_PER_BYTE))
        *messages, last = (message for turn, _ in self.turns for message in turn)
        messages.append({"role": "user", "content": [last["content"][0] | {"cache_control": self.marker}]})
        system = [{"type": "text", "text": self.spell(self.system), "cache_control": self.marker}]
        return {"model": MODEL, "max_tokens": 1000, "system": system, "messages": messages}


def play(
    traces: list[list[Step]], upstream: Upstream, send, tick=None, refreshes: int = 0, stubs=False, **marker
) -> float:
    """The bill, with whatever is spent in the day after the last request. `refreshes` are the client's own."""
    conversations = [Conversation({"type": "ephemeral", **marker}, upstream.stub if stubs else str) for _ in traces]
    events, interval = [], 3570 if marker.get("ttl") == "1h" else 270
    for number, steps in enumerate(traces):
        for step, until in zip(steps, [*(later.at for later in steps[1:]), math.inf], strict=True):
            events.append((step.at, number, step))
            times = (step.at + count * interval for count in range(1, refreshes + 1))
            events += [(at, number, None) for at in times if at < until]
    events.sort(key=lambda event: event[0])
    next_tick, last = START, {}

    def wait_until(moment: float) -> None:
        nonlocal next_tick
        while tick and next_tick <= moment:
            upstream.now, next_tick = next_tick, next_tick + TICK
            tick()
        upstream.now = moment

    for at, number, step in events:
        wait_until(START + at)
        if step is None:
            send(last[number] | {"max_tokens": 0})
            continue
        upstream.output, last[number] = step.output, conversations[number].request(step)
        (conversations[number].call,) = send(last[number])["content"]
    wait_until(upstream.now + 86400)
    return upstream.usd


def direct(traces: list[list[Step]], prices: Prices, **rule) -> float:
    upstream = Upstream(prices)
    return play(traces, upstream, upstream.answer, stubs=True, **rule)


def through_keepwarm(traces: list[list[Step]], prices: Prices, stubs=False, **settings) -> Bill:
    upstream = Upstream(prices)
    model = {"prices": msgspec.to_builtins(prices), "bytes_per_token": 1 / TOKENS_PER_BYTE}
    with tempfile.TemporaryDirectory() as folder:
        state = Path(folder) / "state.db"
        middleware = keepwarm.Middleware(state=state, models={MODEL: model}, clock=lambda: upstream.now, **settings)
        http = httpx2.Client(transport=httpx2.MockTransport(upstream.handle))
        client = anthropic.Anthropic(
            api_key="dummy", base_url="https://api.anthropic.com", http_client=http, middleware=[middleware]
        )
        tick = middleware.refresh_due if settings.get("keep_alive") else None
        usd = play(
            traces, upstream, lambda body: client.post("/v1/messages", cast_to=object, body=body), tick, stubs=stubs
        )
        middleware.close()
        with World(Path(folder)) as world:
            return Bill(usd, sum(row.saved_usd or 0 for row in world.ledger.rows()))


def prices_at(read: float) -> Prices:
    return Prices(input=4, output=20, cache_write_5m=5, cache_write_1h=8, cache_read=4 * read)


def best_lifetime(traces: list[list[Step]], prices: Prices) -> float:
    """The bill with the better lifetime, in hindsight."""
    return min(direct(traces, prices), direct(traces, prices, ttl="1h"))


def best_with_refreshes(traces: list[list[Step]], prices: Prices) -> float:
    """The bill with the best lifetime and number of refreshes, in hindsight."""
    short = [direct(traces, prices, refreshes=count) for count in (0, 1, 2, 4, 6, 8, 12, 24, 36)]
    long = [direct(traces, prices, refreshes=count, ttl="1h") for count in (0, 1, 2, 3)]
    return min(*short, *long)


def print_habits(prices: Prices) -> None:
    print("Made-up habits, at 0.05x. Each figure is keepwarm's, and then the best fixed rule's in hindsight.")
    for name, habits in HABITS.items():
        traces = made_up(habits)
        plain = direct(traces, prices)
        best = best_lifetime(traces, prices), best_with_refreshes(traces, prices)
        ours = through_keepwarm(traces, prices).cost, through_keepwarm(traces, prices, keep_alive=True).cost
        default, kept_alive = (
            f"{usd / plain:.3f} / {fixed / plain:.3f}" for usd, fixed in zip(ours, best, strict=True)
        )
        print(f"  default {default}   keep-alive {kept_alive}   {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--odd", action="store_true", help="the traces that the rule was tuned on")
    parser.add_argument("--first", type=int, help="only so many traces")
    parser.add_argument("--read", type=float, action="append", choices=[*REFERENCE], help="the price of a read")
    parser.add_argument("--only", choices=["traces", "habits"])
    options = parser.parse_args()
    if options.only != "traces":
        print_habits(prices_at(0.05))
    if options.only == "habits":
        return
    if not options.data.is_file():
        print("Skipped: the recorded timings are absent. Name their file with --data.")
        return
    traces = read_traces(options.data, int(options.odd))[: options.first]
    print(f"{len(traces)} traces, {sum(map(len, traces)):,} requests. Emulated bills, against plain 5-minute entries.")
    for read in options.read or REFERENCE:
        prices = prices_at(read)
        plain = direct(traces, prices)
        print(f"\nreads at {read}x")
        print(f"  {direct(traces, prices, ttl='1h') / plain:.3f}  1 hour throughout, direct")
        print(f"  {through_keepwarm(traces, prices).cost / plain:.3f}  keepwarm")
        print(f"  {through_keepwarm(traces, prices, keep_alive=True).cost / plain:.3f}  keepwarm with keep-alive")
        for rule, ratio in zip(REFERENCE_RULES, REFERENCE[read], strict=True):
            print(f"  {ratio:.2f}   {rule} (reference, on all traces)")


if __name__ == "__main__":
    main()
