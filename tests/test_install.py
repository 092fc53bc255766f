"""keepwarm declares what it imports, and needs `mcp` only for MCP servers."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
DISTRIBUTIONS = {"Stemmer": "pystemmer", "dateutil": "python-dateutil"}
DISTRIBUTIONS |= {"opentelemetry": "opentelemetry-sdk", "dotenv": "python-dotenv", "yaml": "pyyaml"}

WITHOUT_MCP = """
import sys
from importlib import metadata

def version(name, real=metadata.version):
    if name == "mcp" and not sys.argv[1]:
        raise metadata.PackageNotFoundError(name)
    return sys.argv[1] if name == "mcp" else real(name)

metadata.version, sys.modules["mcp"] = version, None
from keepwarm import Middleware, Toolbox
from keepwarm.toolbox import ToolboxError

def greet() -> str:
    "Greets."
    return "hello"

with Toolbox() as box:
    box.add(greet)
    chat = box.conversation()
    chat.tools([])
    print(chat.run([{"type": "tool_use", "id": "a", "name": "greet", "input": {}}])[0]["content"])
    try:
        box.add_mcp({"files": {"command": "none"}})
    except ToolboxError as error:
        print(error)
"""


def test_everything_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for group in project["optional-dependencies"].values() for each in group]
    declared = {re.match(r"[\w-]+", each)[0] for each in project["dependencies"] + extras}
    nodes = [node for path in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    packages = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names - {"keepwarm"}
    assert {DISTRIBUTIONS.get(name, name.replace("_", "-")) for name in packages} - declared == set()


@pytest.mark.parametrize(("installed", "cause"), [("", "need an extra"), ("1.30.0", "mcp 1.30.0 is installed")])
def test_functions_need_no_mcp_and_servers_say_what_to_install(installed, cause):
    done = subprocess.run([sys.executable, "-c", WITHOUT_MCP, installed], capture_output=True, text=True, check=True)
    result, message = done.stdout.splitlines()
    assert result == "hello"
    assert cause in message and message.endswith("pip install 'keepwarm[mcp]'")
