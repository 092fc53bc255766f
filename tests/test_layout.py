"""The core does no I/O, and the emulator knows nothing of the planner that it judges."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import keepwarm

PACKAGE = Path(keepwarm.__file__).parent
CORE = ("api", "rewrite", "lineage", "cost")
PURE = {
    "copy",
    "enum",
    "bisect",
    "collections",
    "contextlib",
    "dataclasses",
    "difflib",
    "fnmatch",
    "functools",
    "hashlib",
    "itertools",
    "math",
    "operator",
}
PURE |= {"datetime", "dateutil", "msgspec", "re", "regex", "string", "struct", "heapq", "typing", "xxhash"}
CACHE_MODEL = {f"keepwarm.api.{name}" for name in ("prompt", "cache", "profiles", "usage", "limits", "text", "tokens")}
CACHE_MODEL.add("keepwarm.api.context_edits")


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


@pytest.mark.parametrize("folder", CORE)
def test_the_core_imports_no_io(folder):
    pure_packages = tuple(f"keepwarm.{name}" for name in (*CORE, "text"))
    outside = {name for name in imports(folder) if not name.startswith(pure_packages)}
    assert {name.partition(".")[0] for name in outside} - PURE == set()
    assert not {node.id for node in nodes(folder) if isinstance(node, ast.Name)} & {"open", "print"}


def test_features_plug_in_and_the_core_knows_none_of_them():
    assert not [name for folder in CORE for name in imports(folder) if name.startswith("keepwarm.features")]


def test_meaning_knows_nothing_of_money():
    assert not [name for name in imports("rewrite") | imports("lineage") if name.startswith("keepwarm.cost")]


def test_no_modules_import_each_other_in_a_circle():
    """Imports for type checking count too."""
    names = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    graph = {}
    for name, path in names.items():
        froms = [node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
        named = {node.module for node in froms} | {f"{n.module}.{alias.name}" for n in froms for alias in n.names}
        graph[name] = named & names.keys()
    assert "keepwarm.cost.survey" in graph["keepwarm.cost.decision"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_emulator_shares_only_the_cache_model():
    assert {name for name in imports("emulator") if name.startswith("keepwarm.api")} - CACHE_MODEL == set()
    judged = ("keepwarm.rewrite", "keepwarm.cost", "keepwarm.engine")
    assert not [name for name in loaded_by("import keepwarm.emulator") if name.startswith(judged)]


def test_the_gateway_can_import_analysis_without_a_cycle():
    assert not [name for name in imports("analysis") if name.startswith(("keepwarm.gateway", "keepwarm.web"))]


def test_importing_keepwarm_and_its_command_line_loads_nothing_heavy():
    assert not loaded_by("import keepwarm, keepwarm.cli") & {"anthropic", "aiohttp", "mcp", "numpy", "rich", "msgspec"}


def test_no_packages_import_each_other_in_a_cycle():
    def home(name):
        return name.split(".")[1]

    parts = [path for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists()]
    graph = {}
    for part in (part for part in parts if not part.name.startswith("__")):
        sources = part.rglob("*.py") if part.is_dir() else [part]
        found = [node for path in sources for node in ast.walk(ast.parse(path.read_bytes()))]
        froms = [node for node in found if isinstance(node, ast.ImportFrom) and node.module.startswith("keepwarm")]
        graph[part.stem] = {home(f"{node.module}.{alias.name}") for node in froms for alias in node.names} - {part.stem}
    assert "api" in graph["cost"]
    graphlib.TopologicalSorter(graph).prepare()


def test_only_the_api_package_spells_the_fields_of_a_request():
    fields = {"cache_control", "tool_choice", "output_config", "defer_loading", "tool_addition", "tool_removal"}
    fields |= {"max_tokens", "input_schema", "mcp_servers", "metadata", "tool_use", "tool_result", "clear_at"}
    folders = ("rewrite", "lineage", "cost", "stage", "engine", "gateway", "middleware")
    found = [node for folder in folders for node in nodes(folder)]
    assert {node.value for node in found if isinstance(node, ast.Constant)} & fields == set()


def test_sql_is_only_in_the_store():
    statement = re.compile(r"\b(SELECT .* FROM|INSERT INTO|DELETE FROM|UPDATE \w+ SET)\b")
    sources = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] != "store"]
    sources.remove(PACKAGE / "analysis" / "explain" / "files.py")  # It reads opencode's database, and never ours.
    assert [path.name for path in sources if statement.search(path.read_text(encoding="utf-8"))] == []


def test_explaining_transcripts_loads_neither_the_planner_nor_the_store():
    loaded = loaded_by("import keepwarm.analysis.advise, keepwarm.analysis.explain.terminal")
    assert not loaded & {"keepwarm.rewrite.inputs", "keepwarm.store.base"}
