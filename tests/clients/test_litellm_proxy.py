"""The manual's recipe for the LiteLLM proxy. It runs with an empty environment, where only loopback exists."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

import httpx2
import pytest

import keepwarm
from keepwarm.emulator import Emulator, Reply
from tests.emulator.talk import LONG
from tests.gateway.support import until
from tests.support.site import keepwarm as command

ROOT = Path(__file__).parents[2]
LITELLM = os.environ.get("LITELLM_PROGRAM") or str(ROOT / ".venv" / "litellm" / "bin" / "litellm")
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
# The tools that each request wants, with their descriptions: one is added, one redefined, one removed.
PLAN = [
    {"step": "Steps.", "spare": "Spare."},
    {"step": "Steps.", "spare": "Spare.", "added": "Adds."},
    {"step": "Steps.", "spare": "Spare.", "added": "Adds more."},
    {"step": "Steps.", "added": "Adds more."},
]


@pytest.mark.clients
def test_an_openai_format_client_is_kept_warm_and_metered(tmp_path):
    if not (Path(LITELLM).exists() or os.environ.get("REQUIRE_PROGRAMS")):
        pytest.skip("the LiteLLM proxy is not installed; `make test-clients` installs it")
    environment = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin", "HOME": str(tmp_path)}
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], env=environment).returncode:
        pytest.skip("this machine allows no network namespace, and the proxy is not run outside one")
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(Path(keepwarm.__file__).parents[1])])
    done = subprocess.run(
        [*ISOLATED, sys.executable, __file__, LITELLM], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert "the recipe works" in done.stdout


def start(stack, arguments, health, **variables):
    process = stack.enter_context(subprocess.Popen(arguments, env=os.environ | variables, stdout=sys.stderr))
    stack.callback(process.terminate)

    def is_up():
        assert process.poll() is None, f"{arguments[0]} stopped"
        with suppress(httpx2.TransportError):
            return httpx2.get(health).is_success

    until(is_up, seconds=180)


def converse(user, *, stream):
    messages = [{"role": "system", "content": LONG}, {"role": "user", "content": f"I am {user}."}]
    for wanted in PLAN:
        functions = [
            {"name": name, "description": text, "parameters": {"type": "object"}} for name, text in wanted.items()
        ]
        body = {"model": "support", "user": user, "messages": messages, "stream": stream, "max_tokens": 100}
        body["tools"] = [{"type": "function", "function": each} for each in functions]
        headers = {"authorization": f"Bearer {Path('master-key').read_text()}"}
        response = httpx2.post("http://127.0.0.1:4000/v1/chat/completions", json=body, headers=headers, timeout=60)
        assert response.is_success, response.text
        call = {"id": re.search(r'"(toolu_\w+)"', response.text)[1], "type": "function"}
        messages.append({"role": "assistant", "tool_calls": [call | {"function": {"name": "step", "arguments": "{}"}}]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Done."})


def follow_the_recipe(litellm):
    manual = (ROOT / "docs" / "clients.md").read_text()
    recipe, preparing, launching = re.search(
        r"(?s)```yaml\n(model_list.*?)```.*?```sh\n(.*?)\n(.*?)```", manual
    ).groups()
    Path("litellm.yaml").write_text(recipe)
    emulator = Emulator()
    emulator.responder = lambda _: Reply.tool_use("step")
    with ExitStack() as stack:
        serve = [sys.executable, "-m", "keepwarm", "serve", "--platform", "anthropic"]
        start(stack, [*serve, "--upstream", stack.enter_context(emulator.serve())], "http://127.0.0.1:8787/healthz")
        start(
            stack,
            ["sh", "-ec", f'{preparing}; printf %s "$LITELLM_MASTER_KEY" > master-key; exec {launching}'],
            "http://127.0.0.1:4000/health/liveliness",
            ANTHROPIC_API_KEY="dummy",
            PATH=f"{Path(litellm).parent}{os.pathsep}{os.environ['PATH']}",
            LITELLM_LOCAL_MODEL_COST_MAP="True",
            LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
        )
        converse("user-a", stream=False)
        converse("user-b", stream=True)
    log = [*emulator.requests]
    assert [{name: tool["description"] for name, tool in entry.offered.items()} for entry in log] == PLAN * 2
    for first in (0, len(PLAN)):  # The client sets no markers, and a first request may get none.
        for before, entry in pairwise(log[first + 1 : first + len(PLAN)]):
            assert entry.usage.read >= before.usage.cached > 0, (before.usage, entry.usage)
    (row,) = json.loads(command("usage", "--by", "app", "--json").stdout)
    assert (row["app"], row["requests"]) == ("support", 8) and row["cost_usd"] > 0
    assert "1 conversation with 4 requests" in command("forget", "--user", "user-a").output
    print("the recipe works")


if __name__ == "__main__":
    follow_the_recipe(sys.argv[1])
