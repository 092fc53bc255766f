"""The core does no I/O, and the emulator knows nothing of the reconciler that it judges."""

import ast
import subprocess
import sys
from pathlib import Path

import keepwarm

PACKAGE = Path(keepwarm.__file__).parent
PURE = {"bisect", "collections", "dataclasses", "difflib", "fnmatch", "functools", "hashlib", "itertools", "math"}
PURE |= {"datetime", "dateutil", "msgspec", "re", "regex", "string", "typing", "xxhash"}
CACHE_MODEL = {f"keepwarm.api.{name}" for name in ("prompt", "cache", "profiles", "usage", "limits", "text", "tokens")}


def nodes(folder):
    return [node for path in (PACKAGE / folder).rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]


def imports(folder):
    found = {alias.name for node in nodes(folder) if isinstance(node, ast.Import) for alias in node.names}
    return found | {node.module for node in nodes(folder) if isinstance(node, ast.ImportFrom)}


def loaded_by(code):
    script = f"import sys; {code}; print(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_the_core_imports_no_io():
    outside = {
        name
        for name in imports("api") | imports("planner")
        if not name.startswith(("keepwarm.api", "keepwarm.planner", "keepwarm.text"))
    }
    assert {name.partition(".")[0] for name in outside} - PURE == set()
    assert not {node.id for node in nodes("api") + nodes("planner") if isinstance(node, ast.Name)} & {"open", "print"}


def test_the_emulator_shares_only_the_cache_model():
    assert {name for name in imports("emulator") if name.startswith("keepwarm.api")} - CACHE_MODEL == set()
    assert not [name for name in loaded_by("import keepwarm.emulator") if "planner" in name or "engine" in name]


def test_the_gateway_can_import_analysis_without_a_cycle():
    assert not [name for name in imports("analysis") if name.startswith(("keepwarm.gateway", "keepwarm.web"))]


def test_importing_keepwarm_and_its_command_line_loads_nothing_heavy():
    assert not loaded_by("import keepwarm, keepwarm.cli") & {"anthropic", "aiohttp", "mcp", "numpy", "rich", "msgspec"}
