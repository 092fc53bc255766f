"""What prompts cost through keepwarm, beside going direct, two plain markers, the offline optimum and commit e8b75a5.

Every bill is emulated, starts from an empty store, leaves out the output, and is shown as a share of going direct.
The exit code is 1 if a goal is missed. The baselines and the bills of e8b75a5 come from bench/frozen.csv. To add a
workload there, run it with --freeze and with that commit's `src` on PYTHONPATH.
"""

import argparse
import gc
import sys
import time
import tomllib
from statistics import geometric_mean
from typing import NamedTuple

from bench import catalogue, frozen
from bench.applications.parts import DataAbsent
from bench.frozen import Frozen
from bench.workload import CHEAPER, DIRECT, NEAR_BEST_RULE, Pauses, Workload

MOST_OVER_OPTIMUM = 1.15  # for the geometric mean of the applications
MOST_OVER_RELEASED = 1.10  # for any one workload
# These miss that goal, for reasons that docs/cost.md gives. They are listed apart, and fail only if they get worse.
KNOWN_OVER_RELEASED = {"a name ends the prompt": 1.22, "a name ends a short prompt": 1.33}
MOST_SAVING_ERROR = 0.05  # as a share of the direct bill
NOISE = 1.001  # Ids are random and filler follows from them, so two runs differ by about this much.
HEADING = "requests  keepwarm  e8b75a5  two markers  optimum  x e8b75a5  x optimum  saving off"
SETS = {
    "--tuning": catalogue.tuning,
    "--held-out": catalogue.held_out,
    "--generated": catalogue.generated,
    "--pauses": catalogue.pauses,
}


class Row(NamedTuple):
    workload: Workload | Pauses
    requests: int
    bills: list[float]
    reported_saving: float
    frozen: Frozen

    @property
    def share(self):
        return sum(self.bills) / self.frozen.direct_usd

    @property
    def saving_error(self):
        return self.reported_saving / self.frozen.direct_usd - (1 - self.share)


def measure(workload, table, options):
    bills, saving, requests = workload.through_keepwarm(dict(options.set))
    if options.freeze:
        direct, *shares = workload.baselines()
        known = Frozen(direct, *shares, released=sum(bills) / direct)
    elif workload.name not in table:
        sys.exit(f"{workload.name!r} is not in {frozen.PATH.name}. See --help for how to freeze it.")
    elif options.baselines:
        known = Frozen(*workload.baselines(), released=table[workload.name].released)
    else:
        known = table[workload.name]
    return Row(workload, requests, bills, saving, known)


def over_limit(row, rows):
    """The bill as a multiple of what its limit refers to."""
    limit = row.workload.limit
    shares = {DIRECT: 1, CHEAPER: min(1, row.frozen.two_markers), NEAR_BEST_RULE: row.frozen.optimum + 0.03}
    if limit.of in shares:
        return row.share / shares[limit.of]
    first = len(row.bills) // 2 if limit.once_learnt else 0
    return sum(row.bills[first:]) / sum(rows[limit.of].bills[first:])


def missed_by(row, rows):
    name, limit = row.workload.name, row.workload.limit
    if limit and (multiple := over_limit(row, rows)) > limit.factor * NOISE:
        yield f"{name}: {multiple:.3f}x {limit.of}, against a limit of {limit.factor}x"
    most = KNOWN_OVER_RELEASED.get(name, MOST_OVER_RELEASED)
    if row.share > most * row.frozen.released:
        yield f"{name}: {row.share / row.frozen.released:.3f}x e8b75a5, against a limit of {most}x"
    if abs(row.saving_error) > MOST_SAVING_ERROR:
        yield f"{name}: the reported saving is off by {row.saving_error:+.1%} of the direct bill"


def missed_on_average(groups):
    for group in sorted(groups.keys() & {"applications", "held-out applications"}):
        mean = geometric_mean(row.share / row.frozen.optimum for row in groups[group])
        if mean > MOST_OVER_OPTIMUM:
            yield f"the {group}: {mean:.3f}x the optimum, against a limit of {MOST_OVER_OPTIMUM}x"
    mean = geometric_mean(row.share / row.frozen.released for rows in groups.values() for row in rows)
    if mean > NOISE:
        yield f"all workloads: {mean:.3f}x e8b75a5, against a limit of 1x"


def print_line(name, rows):
    """One workload, or the geometric means of several with the worst error of a reported saving."""
    share = geometric_mean(row.share for row in rows)
    known = Frozen(*map(geometric_mean, zip(*(row.frozen for row in rows), strict=True)))
    error = max((row.saving_error for row in rows), key=abs)
    print(
        f"  {name:36} {sum(row.requests for row in rows):8} {share:9.3f} {known.released:8.3f} "
        f"{known.two_markers:12.3f} {known.optimum:8.3f} {share / known.released:10.3f} "
        f"{share / known.optimum:10.3f} {error:+11.1%}",
        flush=True,
    )


def select(groups, words):
    """The workloads whose name or group holds one of the words, and those to which their limits refer."""
    named = [
        workload
        for group, workloads in groups.items()
        for workload in workloads
        if not words or any(word.lower() in f"{group}: {workload.name}".lower() for word in words)
    ]
    wanted = {workload.name for workload in named} | {workload.limit.of for workload in named if workload.limit}
    chosen = {group: [each for each in workloads if each.name in wanted] for group, workloads in groups.items()}
    return {group: workloads for group, workloads in chosen.items() if workloads}


def run_groups(groups, options):
    """Print the table, and return the goals that were missed."""
    table, measured = frozen.read(), {}
    for group, workloads in groups.items():
        print(f"\n{group:38} {HEADING}")
        for workload in workloads:
            try:
                row = measure(workload, table, options)
            except DataAbsent as why:
                print(f"  {workload.name:36} skipped: {why}")
                continue
            measured.setdefault(group, []).append(row)
            print_line(workload.name, [row])
        if group in measured:
            print_line("geometric mean", measured[group])
    rows = {row.workload.name: row for group in measured.values() for row in group}
    if len(measured) > 1:
        print()
        print_line("geometric mean of all", [*rows.values()])
    if options.freeze:
        frozen.update({name: row.frozen for name, row in rows.items()})
    for name in rows.keys() & KNOWN_OVER_RELEASED.keys():
        multiple = rows[name].share / rows[name].frozen.released
        print(f"  Known to miss the goal of {MOST_OVER_RELEASED}x e8b75a5: {name}, at {multiple:.3f}x.")
    missed = [miss for row in rows.values() for miss in missed_by(row, rows)]
    # The goals for means are set for whole sets, and say nothing of a few chosen workloads.
    is_whole = options.words in ([], ["applications"])
    return missed + ([*missed_on_average(measured)] if rows and is_whole else [])


def setting(argument):
    key, has_value, value = argument.partition("=")
    if not has_value:
        raise argparse.ArgumentTypeError(f"{argument!r} is not KEY=VALUE")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="only the workloads whose name or group holds one of these")
    add("--set", type=setting, action="append", default=[], metavar="KEY=VALUE", help="such as reversible=false")
    for flag, chosen in SETS.items():
        add(flag, dest="sets", action="append_const", const=chosen, help=chosen.__doc__)
    add("--baselines", action="store_true", help="work out direct, two markers and the optimum again")
    add("--freeze", action="store_true", help="write the baselines and these bills to the frozen table")
    options = parser.parse_args()

    groups = {}
    for chosen in options.sets or [catalogue.tuning]:
        groups |= chosen()
    groups = select(groups, options.words)
    if not groups:
        parser.error(f"no workload matches {' or '.join(options.words)}")
    gc.set_threshold(200_000)  # The emulator's log makes collections slow.
    print("Emulated prompt bills from an empty store, as shares of going direct.")
    if "pauses" in groups:
        print("The bills of the pauses include the output, and their optimum is the best fixed rule in hindsight.")
    missed = run_groups(groups, options)
    print(f"\n{len(missed)} goals missed, in {time.process_time():.0f} CPU seconds.")
    for miss in missed:
        print(f"  {miss}")
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
