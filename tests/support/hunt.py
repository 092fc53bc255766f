"""Plays more fleets than the tests do, and prints the smallest one that it finds for each kind of failure."""

import argparse
import logging
from collections import defaultdict
from dataclasses import MISSING, fields, replace

from tests.support.fleets import EDITED, HANDED_ON, ONE_NAME, THEMES, Fleet, generate, played
from tests.support.promises import PROMISES

_DEFAULTS = {field.name: field.default for field in fields(Fleet) if field.default is not MISSING}


def failures(fleet, promises=PROMISES, via="engine"):
    """Each broken promise's error, by the promise and the first words of its message."""
    found = {}
    with played(fleet, via) as run:
        for promise in promises:
            try:
                promise(run)
            except AssertionError as error:
                found[promise, str(error).partition(":")[0]] = error
    return found


def _simpler(fleet):
    for index in reversed(range(len(fleet.events))):
        yield replace(fleet, events=fleet.events[:index] + fleet.events[index + 1 :])
    for name, default in _DEFAULTS.items():
        if name != "users" and getattr(fleet, name) != default:
            yield replace(fleet, **{name: default})
    if all(event[0] != fleet.users[-1].number for event in fleet.events):
        yield replace(fleet, users=fleet.users[:-1])


def smallest(fleet, kind, via):
    while simpler := next((one for one in _simpler(fleet) if kind in failures(one, kind[:1], via)), None):
        fleet = simpler
    return fleet


def main(seeds, theme, via):
    logging.disable(logging.WARNING)
    failing = defaultdict(list)
    for seed in seeds:
        for kind in failures(generate(seed, theme), via=via):
            failing[kind].append(seed)
    for kind, found in failing.items():
        fleet = smallest(generate(found[0], theme), kind, via)
        error = failures(fleet, kind[:1], via)[kind]
        chosen = ", ".join(f"{name}={value!r}" for name, value in vars(fleet).items() if value != _DEFAULTS.get(name))
        print(f"{kind[0].__name__}: {str(error)[:500]}", *getattr(error, "__notes__", []), sep="\n  ")
        print(f"  {len(found)} seeds, such as {found[:8]}\n  Fleet({chosen})")
    print(f"{len(seeds)} fleets, {len(set().union(*failing.values()))} with a broken promise")
    return bool(failing)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fleets", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--theme", choices=[*THEMES, EDITED, HANDED_ON, ONE_NAME])
    parser.add_argument("--via", choices=["engine", "gateway", "middleware"], default="engine")
    options = parser.parse_args()
    raise SystemExit(main(range(options.first_seed, options.first_seed + options.fleets), options.theme, options.via))
