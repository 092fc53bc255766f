"""What each mechanism of the planner is worth: the emulated bills of bench.fleet with that mechanism switched off."""

import argparse
import gc
from statistics import geometric_mean
from unittest.mock import patch

from bench import catalogue
from bench.applications.parts import DataAbsent
from bench.fleet import select
from keepwarm.cost import pricing, sightings
from keepwarm.cost.forecast import Forecast
from keepwarm.engine import fan_out
from keepwarm.rewrite import candidates
from keepwarm.stage.learning import Learning
from keepwarm.store.spellings import Spellings

WORTH_KEEPING = 1.01  # on at least one workload


def without_the_account(learning, account, app, now):
    return Forecast(None, learning.counts(app, now), now)


def own_way_only(inputs, form):
    return [form.state.split_sections]


def unshared(*fields, point=pricing.Point):
    return point(*fields)._replace(others=0)


SWITCHES = {
    "the counts": patch.object(Learning, "forecast", lambda *_: Forecast()),
    "the account as a prior": patch.object(Learning, "forecast", without_the_account),
    "counting a dropped stretch at once": patch.object(sightings, "_dropped", lambda *_: []),
    "one-hour entries": patch("keepwarm.cost.forecast.Worth.best_lifetime", lambda *_: 300),
    "splitting text": patch.object(candidates, "ways_to_split", own_way_only),
    "spare markers": patch.object(pricing, "PAST_A_POINT", 1),
    "sharing the price of a write": patch.object(pricing, "Point", unshared),
    "rebasing by price": patch.object(candidates, "may_rebase", lambda *_: False),
    "the fan-out wait": patch.object(fan_out, "cold_prefixes", lambda *_: {}),
    "the first spelling": patch.object(Spellings, "of", lambda *_: {}),
}


def bills(workloads):
    found = {}
    for workload in workloads:
        try:
            found[workload.name] = sum(workload.through_keepwarm({})[0])
        except DataAbsent:
            continue
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="only the workloads whose name or group holds one")
    parser.add_argument("--only", choices=SWITCHES, action="append", help="only these mechanisms")
    options = parser.parse_args()
    workloads = [each for group in select(catalogue.tuning(), options.words).values() for each in group]
    gc.set_threshold(200_000)  # The emulator's log makes collections slow.
    usual = bills(workloads)
    print(f"Emulated bills of {len(usual)} workloads without each mechanism, against those with it.")
    print(f"  {'without':36} {'mean':>7} {'most':>7}  on")
    for name in options.only or SWITCHES:
        with SWITCHES[name]:
            ratios = {workload: bill / usual[workload] for workload, bill in bills(workloads).items()}
        most = max(ratios, key=ratios.get)
        verdict = "" if ratios[most] >= WORTH_KEEPING else " (under 1% everywhere)"
        print(f"  {name:36} {geometric_mean(ratios.values()):6.3f}x {ratios[most]:6.3f}x  {most}{verdict}", flush=True)


if __name__ == "__main__":
    main()
