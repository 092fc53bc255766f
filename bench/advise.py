"""What `advise --toml` promises on each fleet workload, against what the emulator then bills.

python -m bench.advise [--model ID] [--size 60] [--source ledger|observed|log]... [WORD]...
"""

import argparse
import json
import sys
import tempfile
import time
import tomllib
from pathlib import Path

from click.testing import CliRunner

from keepwarm.cli import main as keepwarm
from tests.support.workloads import FLEETS, HISTORIES, Site, generate
from tests.support.world import OPUS

SOURCES = {"ledger": {}, "observed": {"observe": True}, "log": {"replicas": 0}}


def log_to(file, world):
    post = world.post

    def logged(body, *arguments, **options):
        started, result = world.now, post(body, *arguments, **options)
        request = {"headers": result.seen.headers, "body": body}
        file.write(json.dumps({"ts": started, "request": request, "response": {"body": result.reply}}) + "\n")
        return result

    world.post = logged


def bill(workload, model, size, settings):
    """Keep-alive looks at the clock every ten seconds."""
    with Site(model, size=size, **settings) as site:
        wait, keep_alive = site.wait, site.worlds[0].engine.keep_alive

        def refreshing(seconds):
            for step in [10] * int(seconds // 10) + [seconds % 10]:
                wait(step)
                keep_alive.refresh_due()

        site.wait = refreshing if keep_alive else wait
        workload(site)
        return site.bill().cost


def advised(workload, model, size, source):
    """The bill, the advice, its settings, and the seconds that it took."""
    with Site(model, size=size, **SOURCES[source]) as site, tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        with log.open("w") as file:
            log_to(file, site.worlds[0])
            workload(site)
        path, began = log if source == "log" else site.worlds[0].settings.state, time.perf_counter()
        advice, toml = (
            CliRunner().invoke(keepwarm, ["advise", str(path), flag], catch_exceptions=False).stdout
            for flag in ("--json", "--toml")
        )
        settings = {key: tuple(value) if type(value) is list else value for key, value in tomllib.loads(toml).items()}
        return site.bill().cost, json.loads(advice), settings, (time.perf_counter() - began) / 2


def main(arguments=()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=OPUS)
    parser.add_argument("--size", type=int, default=60, help="conversations in a fleet")
    parser.add_argument("--source", action="append", choices=SOURCES)
    parser.add_argument("--generated", type=int, default=0, metavar="N", help="run N generated fleets instead")
    parser.add_argument("words", nargs="*", help="only the workloads whose names hold one of these")
    options = parser.parse_args(arguments)
    errors = []
    generated = {f"generated fleet {seed}": generate(seed) for seed in range(options.generated)}
    for name, workload in (generated or FLEETS | HISTORIES).items():
        if options.words and not any(word in name for word in options.words):
            continue
        for source in options.source or SOURCES:
            before, advice, settings, seconds = advised(workload, options.model, options.size, source)
            promised = advice["saves_usd"] / before
            # Without advice nothing changes, so traffic that went direct is not put behind keepwarm.
            is_advised = any(item["kind"] == "setting" for item in advice["advice"])
            saved = 1 - bill(workload, options.model, options.size, settings) / before if is_advised else 0
            errors.append(abs(promised - saved))
            changes = [item["title"][:30] for item in advice["advice"] if item["kind"] == "application"]
            figures = f"promised {promised:4.0%}, saved {saved:4.0%} of ${before:5.2f}, in {seconds:4.1f} s"
            print(f"{name:34} {source:8} {figures}  {' '.join([*settings, *changes])}", flush=True)
    print(f"In {len(errors)} runs, the promise was out by at most {max(errors):.1%} of the bill.")


if __name__ == "__main__":
    main(sys.argv[1:])
