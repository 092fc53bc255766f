"""Small deliberate faults, made one at a time in a temporary copy of the source. The tests should catch each."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
COPIED = ["src", "tests", "conftest.py", "pyproject.toml"]
TESTS_FAILED = 1  # pytest's exit code; any other but 0 means that the tests could not run
PATIENCE_SECONDS = 300


class Mutant(NamedTuple):
    name: str
    file: str  # under src/keepwarm
    old: str  # which must occur exactly once
    new: str
    tests: str  # paths under tests, with the likeliest first


MUTANTS = []


def run_tests(copy, tests):
    """The exit code, and the first test that failed."""
    # Without bytecode, an edit that keeps a file's size and second cannot be missed.
    environment = os.environ | {"PYTHONPATH": str(copy / "src"), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", *(f"tests/{path}" for path in tests)]
    done = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    failed = [line.split()[1] for line in done.stdout.splitlines() if line.startswith(("FAILED", "ERROR"))]
    return done.returncode, failed[0] if failed else (done.stdout + done.stderr).strip()[-200:]


def is_current(mutant, root=ROOT):
    path = root / "src/keepwarm" / mutant.file
    return path.exists() and path.read_text().count(mutant.old) == 1


def try_mutant(copy, mutant):
    if not is_current(mutant, copy):
        return "stale", f"its text is not in {mutant.file} exactly once"
    path = copy / "src/keepwarm" / mutant.file
    source = path.read_text()
    path.write_text(source.replace(mutant.old, mutant.new))
    try:
        code, detail = run_tests(copy, mutant.tests.split())
    finally:
        path.write_text(source)
    return {0: "survived", TESTS_FAILED: "killed"}.get(code, "broken"), detail


def main(words=(), baseline=True):
    chosen = [mutant for mutant in MUTANTS if not words or any(word in mutant.name for word in words)]
    if not chosen:
        raise SystemExit(f"No mutant's name holds any of: {', '.join(words)}")
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for name in COPIED:
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, copy / name)
        if baseline:
            code, detail = run_tests(copy, sorted({path for mutant in chosen for path in mutant.tests.split()}))
            if code:
                raise SystemExit(f"The tests fail with no fault made, so they would seem to catch any: {detail}")
        for mutant in chosen:
            began = time.monotonic()
            outcome, detail = try_mutant(copy, mutant)
            outcomes[outcome] += 1
            print(f"{outcome:8} {time.monotonic() - began:3.0f} s  {mutant.name}: {detail}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    return outcomes["killed"] < len(chosen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="try only the mutants whose names hold one of these")
    parser.add_argument("--no-baseline", action="store_true", help="skip the first run, which has no fault")
    options = parser.parse_args()
    raise SystemExit(main(options.words, not options.no_baseline))
