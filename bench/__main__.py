"""Every benchmark, each in a process of its own. Peers run if they are on PATH."""

import argparse
import subprocess
import sys

USUAL = [
    "cost",
    "gateway",
    "middleware",
    "growth",
    "explain",
    "reports",
    "toolbox",
    "search",
    "emulator",
    "calibration",
]
LONG = ["faults", "scale"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--long", action="store_true", help="also the fault drills and the soak: Linux and PostgreSQL")
failed = []
for name in USUAL + LONG * parser.parse_args().long:
    print(f"\n== {name}", flush=True)
    if subprocess.run([sys.executable, "-u", "-m", f"bench.{name}"], check=False).returncode:
        failed.append(name)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
