"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from keepwarm.emulator import Emulator
from keepwarm.engine import fan_out
from keepwarm.engine.stages import AFTER_THE_REPLY, BEFORE_SENDING
from keepwarm.policy.governor import read_policy
from keepwarm.rewrite.inputs import Action
from keepwarm.settings import Settings, load_settings
from keepwarm.store.base import MIGRATIONS
from tests.support.world import Agent, World, prose, text

ROOT = Path(__file__).parent.parent
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *MANUAL]


def fenced(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize("page", [p for p in PAGES if fenced(p, language)], ids=lambda page: page.name)


@pages_with("python")
def test_python_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(fenced(page, "python")), encoding="utf-8")
    with Emulator().serve() as url:
        environment = os.environ | {"ANTHROPIC_BASE_URL": url}
        done = subprocess.run(
            [sys.executable, "example.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr


@pages_with("toml")
def test_settings_examples_load(page, tmp_path):
    for example in fenced(page, "toml"):
        (tmp_path / "keepwarm.toml").write_text(example, encoding="utf-8")
        settings = load_settings(tmp_path / "keepwarm.toml")
        read_policy(settings.policy)
        assert settings != load_settings()


def test_the_tutorial_works_as_it_says(tmp_path):
    page = ROOT / "docs" / "tutorial.md"
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment = {name: value for name, value in environment.items() if not name.startswith("KEEPWARM_")}
    with Emulator(log_limit=0).serve() as url:
        script = "".join(fenced(page, "sh")).replace("http://127.0.0.1:8788", url)
        done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    def without_figures(words):
        """Dollars and tokens differ from run to run, but the counts of requests and misses do not."""
        return " ".join(re.sub(r"\$[\d.]+|\d+,\d{3}", "N", words).split())

    def as_if_all_were_carried(counts):
        """As the page says, the random sizes of the questions can make a few requests cheaper to rebase."""
        return f"{int(counts[1]) + int(counts[2])} carried"

    printed = without_figures(done.stdout + done.stderr)
    printed = re.sub(r"(8\d) carried, (\d+) rebased", as_if_all_were_carried, printed)
    shown = [without_figures(line) for block in fenced(page, "text") for line in block.splitlines()]
    assert shown and [line for line in shown if line not in printed] == [], done.stdout + done.stderr
    before, after = re.search(r"cost per conversation +\$([\d.]+) +\$([\d.]+)", done.stdout).groups()
    assert float(after) < float(before) / 3
    assert (tmp_path / "tutorial" / "help_desk.py").read_text() == (ROOT / "examples" / "help_desk.py").read_text()


EDITS = re.findall(
    r"^\| `(.+)` \| `(.+)` \| `(\w+)` \|", (ROOT / "docs" / "system-prompts.md").read_text(), re.MULTILINE
)


def test_each_edit_of_the_system_prompt_gets_the_action_in_the_table(tmp_path):
    actions = []
    with World(tmp_path, stale_thinking="strip") as world:
        for number, (before, after, _) in enumerate(EDITS):
            agent = Agent(world, system=f"{prose(number, 600)}\n{before}", metadata={"user_id": f"user {number}"})
            agent.turn(text("Done."))
            agent.system = agent.system.replace(before, after)
            actions.append(agent.send().action)
    assert actions and actions == [action for *_, action in EDITS]


def test_the_thresholds_of_the_fan_out_wait_are_those_of_the_code():
    page = (ROOT / "docs" / "markers.md").read_text(encoding="utf-8")
    assert f"{fan_out._STREAMED_TOKENS:,} tokens if this request is streamed, or {fan_out._UNSTREAMED_TOKENS:,}" in page


def test_the_manual_names_every_stage_action_and_the_format():
    architecture, gateway, store = (
        (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8") for name in ("architecture", "gateway", "store")
    )
    stages = [stage.__name__ for stage in (*BEFORE_SENDING, *AFTER_THE_REPLY)]
    assert [stage for stage in stages if f"`{stage}`" not in architecture] == []
    assert [action for action in get_args(Action) if f"`{action}`" not in gateway] == []
    assert f"The format version is {len(MIGRATIONS)}," in store


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page_and_the_settings_page_every_key():
    readme, settings = ((ROOT / name).read_text(encoding="utf-8") for name in ("README.md", "docs/settings.md"))
    assert [page.name for page in MANUAL if f"docs/{page.name}" not in readme] == []
    assert [key for key in Settings.__struct_fields__ if f"`{key}`" not in settings] == []
