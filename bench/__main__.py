"""Every benchmark, each in a process of its own. CONTRIBUTING.md says how to install the peers."""

import argparse
import subprocess
import sys

USUAL = [
    "fleet",
    "by_hand",
    "cost",
    "history",
    "idle",
    "agreement",
    "gateway",
    "middleware",
    "bedrock",
    "growth",
    "features",
    "explain",
    "reports",
    "toolbox",
    "defer",
    "search",
    "emulator",
    "calibration",
]
LONG = ["crowd", "faults", "scale", "users"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--long", action="store_true", help="also the fault drills and the soak: Linux and PostgreSQL")
parser.add_argument("--litellm", metavar="PROGRAM", default="")
parser.add_argument("--headroom", metavar="PROGRAM", default="")
options = parser.parse_args()
failed = []
for name in USUAL + LONG if options.long else USUAL:
    print(f"\n== {name}", flush=True)
    peers = [f"--litellm={options.litellm}", f"--headroom={options.headroom}"] if name == "gateway" else []
    if subprocess.run([sys.executable, "-u", "-m", f"bench.{name}", *peers], check=False).returncode:
        failed.append(name)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
