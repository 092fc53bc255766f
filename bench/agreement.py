"""Whether the reports agree with each other and with the bill, on each workload of the fleet benchmark.

Each workload is played once under `observe`, which also writes a request log, and once with keepwarm acting. Then:

- the ledger and the log must give the same causes, and losses within 10%;
- `explain`, `advise`, `run` and the dashboard must give the same first advice and figure, or say that it is a sample;
- the workload is played again with each piece of advice, which must save within a fifth of its promise, or 2% of the
  bill. Advice that only the application's author could follow is listed as not applied.

Every bill is emulated. The exit code is 1 if a goal is missed.
"""

import argparse
import gc
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean

from bench import catalogue
from bench.applications.parts import DataAbsent
from bench.fleet import select
from bench.following import Taken, play
from keepwarm.analysis.advise import QUICK, THOROUGH, advise, advise_ledger
from keepwarm.analysis.explain.sources import explain_paths, opened
from keepwarm.settings import Settings
from keepwarm.store.queries import existing_ledger

MOST_APART = 0.1
TRIFLE = 0.01  # A cause that loses less of the bill in both reports is not compared.
MOST_OFF_THE_PROMISE, MOST_OFF_THE_BILL = 0.2, 0.02
CHECKS = ("causes", "places", "promises")


class Case:
    """One workload's stores, log and bills, each made when it is first asked for."""

    def __init__(self, workload, folder, size):
        self.workload, self.folder, self.size = workload, folder / workload.name, size
        self.folder.mkdir(exist_ok=True)
        self.settings = Settings(platform="anthropic", **workload.settings)

    def path(self, source):
        self.bill(Taken({"observe": True} if source != "ledger" else {}))
        return self.folder / {"ledger": "acted.db", "observed": "observed.db", "log": "log.jsonl"}[source]

    def bill(self, taken):
        file = self.folder / "bills.json"
        bills = json.loads(file.read_text()) if file.exists() else {}
        if repr(taken) not in bills:
            kept = {}
            if taken == Taken():
                kept = {"store": self.folder / "acted.db"}
            elif taken == Taken({"observe": True}):
                kept = {"store": self.folder / "observed.db", "log": self.folder / "log.jsonl"}
            bills[repr(taken)] = play(self.workload, taken, self.size, **kept)
            file.write_text(json.dumps(bills))
        return bills[repr(taken)]

    def advice(self, source, budget=THOROUGH):
        with opened([self.path(source)], self.settings, {}) as (report, sources):
            return advise(sources, report, self.settings, budget)


def causes_agree(case):
    reports = [explain_paths([case.path(source)], case.settings) for source in ("observed", "log")]
    ledger, log = ({total.cause: total.cost_usd for total in report.causes} for report in reports)
    large = {cause for side in (ledger, log) for cause, usd in side.items() if usd > TRIFLE * reports[0].cost_usd}
    agree = all(_are_close(ledger.get(cause, 0), log.get(cause, 0), MOST_APART) for cause in large)
    pairs = (f"{cause} ${ledger.get(cause, 0):.2f} and ${log.get(cause, 0):.2f}" for cause in sorted(large))
    _show(agree, "ledger and log", ", ".join(pairs) or "no loss")
    return agree


def places_agree(case, thorough):
    """These are the calls that the four places make."""
    with existing_ledger(str(case.path("ledger"))) as ledger:
        of_run = advise_ledger(ledger, case.settings, rows=[row.id for row in ledger.rows()])
        of_dashboard = advise_ledger(ledger, case.settings, budget=THOROUGH)
        others = [case.advice("ledger", QUICK).first, of_run.first, of_dashboard.first]
    firsts = [thorough.first, *others]
    differing = [other for other in others if not _is_the_same_advice(thorough.first, other)]
    agree = all(other and "sample" in other.headline for other in differing)
    figures = (f"{each.code} ${each.saves_usd:.2f} ({each.basis})" if each else "none" for each in firsts)
    _show(agree, "four places", ", ".join(dict.fromkeys(figures)))
    return agree


def promises(case, source, advice):
    """The promised and the real saving of each item, as shares of the bill. Each is taken on top of the ones before."""
    taken = Taken({"observe": True} if source != "ledger" else {})
    whole = case.bill(taken)
    for item in sorted(advice.advice, key=lambda item: (item.code != "act", item.kind != "setting")):
        promised, after = item.saves_usd / whole, taken.following(item)
        if after is None:
            print(f"    -      {source:14} {item.code}: promised {promised:.1%} ({item.basis}), not applied")
            continue
        saved, taken = (case.bill(taken) - case.bill(after)) / whole, after
        is_kept = abs(saved - promised) <= max(MOST_OFF_THE_PROMISE * promised, MOST_OFF_THE_BILL)
        _show(is_kept, source, f"{item.code}: promised {promised:.1%} ({item.basis}), saved {saved:.1%}")
        yield is_kept, promised, saved


def _is_the_same_advice(first, other):
    if first is None or other is None:
        return first is other
    return first.code == other.code and _are_close(first.saves_usd, other.saves_usd, 0.01)


def _are_close(one, other, share):
    return abs(one - other) <= share * max(one, other)


def _show(is_met, check, figures):
    print(f"    {'ok' if is_met else 'MISSED':6} {check:14} {figures}", flush=True)


def measure(case, checks, sources, tally, errors):
    if "causes" in checks:
        tally["a ledger and a log agree", causes_agree(case)] += 1
    advice = {source: case.advice(source) for source in sources if "promises" in checks}
    if "places" in checks:
        tally["the four places agree", places_agree(case, advice.get("ledger") or case.advice("ledger"))] += 1
    for source, each in advice.items():
        for is_kept, promised, saved in promises(case, source, each):
            tally["a promise is kept", is_kept] += 1
            errors.append(promised - saved)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="only the workloads whose name or group holds one of these")
    add("--held-out", action="store_true", help=catalogue.held_out.__doc__)
    add("--check", action="append", choices=CHECKS, help="only these checks")
    add("--source", action="append", choices=("ledger", "observed", "log"), help="only follow the advice on these")
    add("--size", type=int, default=60, help="conversations in a fleet")
    add("--keep", type=Path, metavar="FOLDER", help="keep the stores, logs and bills here, and use them next time")
    options = parser.parse_args()
    groups = select(catalogue.held_out() if options.held_out else catalogue.tuning(), options.words)
    gc.set_threshold(200_000)  # The emulator's log makes collections slow.
    tally, errors = Counter(), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        for workload in (workload for workloads in groups.values() for workload in workloads):
            print(workload.name, flush=True)
            try:
                case = Case(workload, folder, options.size)
                measure(case, options.check or CHECKS, options.source or ("ledger", "observed", "log"), tally, errors)
            except DataAbsent as why:
                print(f"    skipped: {why}")
    print()
    for goal in dict.fromkeys(goal for goal, _ in tally):
        print(f"In {tally[goal, True]} of {tally[goal, True] + tally[goal, False]} cases, {goal}.")
    if errors:
        mean, worst = fmean(errors), max(errors, key=abs)
        print(f"The promise less the saving is {mean:+.1%} of the bill on average, and {worst:+.1%} at worst.")
    sys.exit(1 if any(not is_met for _, is_met in tally) else 0)


if __name__ == "__main__":
    main()
