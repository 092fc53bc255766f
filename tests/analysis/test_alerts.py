import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.analysis.test_metrics import samples, worker
from tests.support.site import Agent

RULES = Path(__file__).parents[2] / "prometheus" / "alerts.yml"


@pytest.fixture
def page(site):
    site.restart(labels="app=shop,release=1,le=x")
    agent = Agent(site).call()
    site.now += 4000
    agent.answer()
    return worker(site).render()


def test_the_rules_use_only_series_that_exist(page):
    names = set(re.findall(r"(?<!:)\bkeepwarm_(\w+)", RULES.read_text()))
    assert len(names) > 4 and [name for name in names if not samples(page, name)] == []
    assert samples(page, "tokens_total", app="shop", release="1", arm="keepwarm", kind="read")


@pytest.mark.clients
def test_promtool_accepts_the_page_and_the_rules_fire_when_they_should(page):
    if not (shutil.which("promtool") or os.environ.get("REQUIRE_PROGRAMS")):
        pytest.skip("promtool is not on PATH")
    for arguments in (
        ["check", "metrics"],
        ["check", "rules", RULES],
        ["test", "rules", Path(__file__).with_name("alerts.yml")],
    ):
        done = subprocess.run(["promtool", *arguments], input=page, capture_output=True)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
