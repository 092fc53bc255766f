"""The pages on `explain` and `advise` say what the commands do."""

import json
import os
import subprocess
import sys
from pathlib import Path

from keepwarm.analysis.advise import Advice, Item
from keepwarm.analysis.explain.misses import CAUSES
from keepwarm.analysis.explain.report import Miss
from tests.analysis.advise.workloads import run
from tests.test_docs import ROOT, fenced

EXPLAIN, ADVISE = (ROOT / "docs" / f"{name}.md" for name in ("explain", "advise"))


def undocumented(names, page):
    return [name for name in names if f"`{name}`" not in page.read_text(encoding="utf-8")]


def test_the_examples_print_what_the_page_shows(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = "".join(fenced(EXPLAIN, "sh"))
    done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    printed = [line.rstrip() for line in done.stdout.splitlines()]
    assert [line for line in "".join(fenced(EXPLAIN, "text")).splitlines() if line not in printed] == [], done.stderr

    report = json.loads(run("explain", tmp_path / "before.json", tmp_path / "after.json", "--json"))
    assert undocumented([*report, *CAUSES, *Miss.__struct_fields__], EXPLAIN) == []


def test_every_key_of_the_advice_is_documented():
    assert undocumented([*Advice.__struct_fields__, *Item.__struct_fields__], ADVISE) == []
