"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from keepwarm.emulator import Emulator
from keepwarm.policy.governor import read_policy
from keepwarm.settings import Settings, load_settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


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
    assert [page.name for page in PAGES[2:] if f"docs/{page.name}" not in readme] == []
    assert [key for key in Settings.__struct_fields__ if f"`{key}`" not in settings] == []
