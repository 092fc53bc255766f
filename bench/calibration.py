"""Hold the emulator against recordings of the real API: `python -m bench.calibration [FOLDER]`.

A recording is a JSONL file with one {"request": {path, headers, body}, "response": {status, body}} per line.

The figures in docs/cost.md are from the test suites of 11 open-source projects, chiefly rig, pydantic-ai, Mirascope and
lingua. Those recordings are not in this repository.

- When a request really read more than its file had cached, an earlier run left the entry. It is seeded at the position
  nearest to the share that was read, so those reads are given, not predicted.
- A request with no beta header gets the inline-tools and thinking-binding betas, since several recorders drop the
  header. Real signatures pass unchecked.
- Tokens per space, letter and symbol were fitted to the recorded replies. The overheads per block were chosen on these
  same prompts, most of which are one project's repeated paragraph, so expect larger errors on other prompts.
"""

import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from keepwarm.api.profiles import INLINE_TOOLS_BETA
from keepwarm.api.prompt import BINDING_BETA, render
from keepwarm.api.usage import Usage, read_usage
from keepwarm.emulator import Emulator

RECORDINGS = Path(__file__).parents[2] / "shared" / "data" / "recorded"
DROPPED_BETAS = f"{INLINE_TOOLS_BETA},{BINDING_BETA}"  # for recorders that keep no beta header


@dataclass
class Outcome:
    name: str
    real_status: int
    error: str | None  # the emulator's
    real: Usage | None = None  # None unless the figures describe one pass over the prompt
    emulated: Usage | None = None
    marked: bool = False
    seeded: bool = False

    @property
    def agrees(self) -> bool:
        return (self.real.read > 0, self.real.written > 0) == (self.emulated.read > 0, self.emulated.written > 0)

    @property
    def token_error(self) -> float:
        return abs(self.emulated.prompt - self.real.prompt) / self.real.prompt


def one_pass(reply: dict) -> bool:
    server_side = ("server_tool_use", "mcp_tool_use", "compaction")
    return not any(block["type"] in server_side for block in reply.get("content", ()))


def seed(emulator: Emulator, body: dict, betas: list[str], real: Usage) -> None:
    """Leave the entry that an earlier run must have left: the prefix nearest to the share that was really read."""
    prompt = render(body, betas, emulator.profiles.get(body["model"]))
    if real.written:
        share = real.read / real.prompt
        end = min(prompt.positions[:-1], key=lambda position: abs(position.tokens / prompt.tokens - share))
        del prompt.positions[prompt.positions.index(end) + 1 :]
        prompt.positions[-1] = structs.replace(end, ttl="1h")
    emulator.workspace("dummy").cache.bill(prompt, emulator.now)


def replay(path: Path) -> list[Outcome]:
    emulator = Emulator(accepts_foreign_signatures=True)
    outcomes = []
    most_cached = 0
    for number, line in enumerate(path.read_text().splitlines()):
        exchange = json.loads(line)
        request, status, reply = exchange["request"], exchange["response"]["status"], exchange["response"]["body"]
        headers = {"anthropic-beta": DROPPED_BETAS, **request["headers"], "x-api-key": "dummy"}
        real = read_usage(reply["usage"]) if status == 200 and "usage" in reply and one_pass(reply) else None
        seeded = real is not None and real.read > most_cached
        if seeded:
            seed(emulator, request["body"], headers["anthropic-beta"].split(","), real)
        if status == 200 and "usage" in reply:
            most_cached = max(most_cached, read_usage(reply["usage"]).cached)
        raw = json.dumps(request["body"]).encode()
        emulator.handle("POST", request["path"], headers, raw)
        entry = emulator.requests[-1]
        name = f"{path.stem}:{number}"
        outcomes.append(Outcome(name, status, entry.error, real, entry.usage, b'"cache_control"' in raw, seeded))
    return outcomes


def calibrate(folder: Path) -> dict[str, list[Outcome]]:
    outcomes = [outcome for path in sorted(folder.glob("*.jsonl")) for outcome in replay(path)]
    billed = [outcome for outcome in outcomes if outcome.real and outcome.emulated]
    cached = [outcome for outcome in billed if outcome.real.cached]
    return {
        "taken": [outcome for outcome in outcomes if outcome.real_status == 200],
        "refused": [outcome for outcome in outcomes if outcome.real_status == 400],
        "all with usage": billed,
        "with a marker": [outcome for outcome in billed if outcome.marked],
        "with cache usage": cached,
        "the same, not seeded": [outcome for outcome in cached if not outcome.seeded],
    }


def main() -> None:
    folder = Path(sys.argv[1]) if sys.argv[1:] and __name__ == "__main__" else RECORDINGS
    if not folder.is_dir():
        print(f"calibration: skipped, since there are no recordings in {folder}")
        return
    groups = calibrate(folder)
    taken, refused = groups.pop("taken"), groups.pop("refused")
    print(f"Taken by the API, refused by the emulator: {sum(bool(o.error) for o in taken)} of {len(taken)}")
    print(f"400 from the API, refused by the emulator: {sum(bool(o.error) for o in refused)} of {len(refused)}")
    print(f"{'requests':<22}{'count':>6}{'read and write agree':>22}{'token error: median':>21}{'90th pct':>10}")
    for name, group in groups.items():
        errors = [outcome.token_error for outcome in group]
        agreed = sum(outcome.agrees for outcome in group)
        median, worst = statistics.median(errors), statistics.quantiles(errors, n=10)[-1]
        print(f"{name:<22}{len(group):>6}{agreed:>14} {agreed / len(group):>7.1%}{median:>21.1%}{worst:>10.1%}")
    for outcome in taken:
        if outcome.error:
            print(f"refused   {outcome.name}: {outcome.error}")
        elif outcome.real and not outcome.agrees:
            print(f"disagrees {outcome.name}: real {outcome.real}, emulated {outcome.emulated}")


if __name__ == "__main__":
    main()
