"""How each client in docs/clients.md names the user. Each runs where there is only loopback."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import keepwarm
from keepwarm.emulator import Emulator
from keepwarm.engine import Engine
from keepwarm.gateway.server import in_thread
from keepwarm.settings import Settings
from keepwarm.store.database import open_database
from tests.bedrock.test_recipes import FRAMEWORKS, ISOLATED, ROOT, npm_install
from tests.clients.test_litellm_proxy import LITELLM
from tests.support.site import keepwarm as command

pytestmark = pytest.mark.clients
# For each heading: the file that its examples go in, the command that runs them, and the packages that it needs.
CLIENTS = {
    "The anthropic SDK": ("example.py", [sys.executable, "example.py"], []),
    "LangChain": ("example.py", [sys.executable, "example.py"], []),
    "pydantic-ai": ("example.py", [sys.executable, "example.py"], []),
    "Strands": ("example.py", [FRAMEWORKS, "example.py"], []),
    "LiteLLM": ("example.py", [str(Path(LITELLM).with_name("python")), "example.py"], []),
    "The AI SDK": ("example.mjs", ["node", "example.mjs"], ["ai@7.1.5", "@ai-sdk/anthropic@4.0.119"]),
    "opencode": (
        "opencode.json",
        ["sh", "-c", "node_modules/opencode-linux-*/bin/opencode run -m anthropic/claude-sonnet-4-6 Hello."],
        ["opencode-linux-x64@1.19.5"],
    ),
    "Claude Code": (
        "example.sh",
        ["sh", "-c", ". ./example.sh; node_modules/@anthropic-ai/claude-code-linux-*/claude -p Hello."],
        ["@anthropic-ai/claude-code-linux-x64@2.1.358"],
    ),
}
OFFLINE = {
    "ANTHROPIC_API_KEY": "dummy",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
}


@pytest.mark.parametrize("heading", CLIENTS)
def test_every_request_has_the_name(tmp_path, heading):
    file, (program, *_), packages = CLIENTS[heading]
    if not (shutil.which(program) or os.environ.get("REQUIRE_PROGRAMS")):
        pytest.skip(f"{heading} is not installed; `make test-clients` installs it")
    environment = OFFLINE | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin", "HOME": str(tmp_path)}
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], env=environment).returncode:
        pytest.skip("this machine allows no network namespace, and no client is run outside one")
    for package in packages:
        npm_install(tmp_path, package)
    section = (ROOT / "docs" / "clients.md").read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    (tmp_path / file).write_text("\n".join(re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)))
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(Path(keepwarm.__file__).parents[1])])
    arguments = [*ISOLATED, sys.executable, __file__, heading]
    done = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr[-4000:]
    requests = int(done.stdout.split()[-1])
    forgotten = command("forget", "--user", "ann", "--state", tmp_path / "state.db").output
    assert requests and f" with {requests} request" in forgotten


def run_the_example(heading):
    """Prints how many requests reached the API. An example that has the middleware gets no gateway."""
    file, arguments, _ = CLIENTS[heading]
    emulator = Emulator()
    with ExitStack() as stack:
        url = stack.enter_context(emulator.serve())
        if "Middleware" not in Path(file).read_text():
            settings = Settings(upstream=url, platform="anthropic", state="state.db")
            url = stack.enter_context(in_thread(Engine(settings, open_database(settings.state))))
        variables = {"ANTHROPIC_BASE_URL": url, "KEEPWARM_STATE": "state.db", "KEEPWARM_PLATFORM": "anthropic"}
        subprocess.run(arguments, env=os.environ | variables, stdin=subprocess.DEVNULL, stdout=sys.stderr, check=True)
    print(sum(entry.usage is not None for entry in emulator.requests))


if __name__ == "__main__":
    run_the_example(sys.argv[1])
