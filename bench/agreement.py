"""Whether `explain` tells the same of a ledger and of a log of the same traffic, on each fleet workload.

python -m bench.agreement [--size 20] [WORD]...
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from bench import catalogue
from bench.applications.parts import DataAbsent
from bench.metering import MeteredSite
from keepwarm.analysis.explain.sources import explain_paths

MOST_APART = 0.1
TRIFLE = 0.01  # A cause that loses less of the bill is not compared.


def reports(workload, size):
    """Of the ledger and of the log, for traffic that was only observed."""
    with MeteredSite(workload.model, 1, size=size, observe=True) as site, tempfile.TemporaryDirectory() as folder:
        world, log = site.worlds[0], Path(folder, "log.jsonl")
        send = world.send
        with log.open("w") as file:

            def logged(path, headers, raw):
                started, answer = world.now, send(path, headers, raw)
                request = {"headers": headers, "body": json.loads(raw)}
                file.write(
                    json.dumps({"ts": started, "request": request, "response": {"body": json.loads(answer[2])}}) + "\n"
                )
                return answer

            world.send = logged
            workload.play(site)
        return [explain_paths([path], world.settings) for path in (world.settings.state, log)]


def losses(report):
    return {total.cause: total.cost_usd for total in report.causes if total.cost_usd > TRIFLE * report.cost_usd}


def main(arguments=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=20, help="conversations in a fleet")
    parser.add_argument("words", nargs="*", help="only the workloads whose group or name holds one of these")
    options = parser.parse_args(arguments)
    outcomes = []
    for group, workloads in catalogue.tuning().items():
        for workload in workloads:
            if options.words and not any(word in f"{group}: {workload.name}" for word in options.words):
                continue
            try:
                ledger, log = map(losses, reports(workload, options.size))
            except DataAbsent as absent:
                print(f"{workload.name:36} skipped: {absent}")
                continue
            totals = sum(ledger.values()), sum(log.values())
            outcomes.append(ledger.keys() == log.keys() and max(totals) - min(totals) <= MOST_APART * max(totals))
            sides = (", ".join(f"{cause} ${usd:.2f}" for cause, usd in side.items()) or "-" for side in (ledger, log))
            print(f"{workload.name:36} {'agree ' if outcomes[-1] else 'DIFFER'} {' | '.join(sides)}", flush=True)
    print(f"The ledger and the log agree on {sum(outcomes)} of {len(outcomes)} workloads.")


if __name__ == "__main__":
    main(sys.argv[1:])
