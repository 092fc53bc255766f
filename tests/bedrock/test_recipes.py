"""The recipes of docs/bedrock.md, with the real clients. Each runs with dummy keys, where only loopback exists."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing, nullcontext
from pathlib import Path

import pytest

import keepwarm
from keepwarm.emulator import Emulator, Reply
from keepwarm.engine import Engine
from keepwarm.gateway.server import in_thread
from keepwarm.settings import Settings
from keepwarm.store.database import open_database
from tests.bedrock.support import KEY_ID, MODEL, POINT, RULES, SECRET, without_points

pytestmark = pytest.mark.clients
ROOT = Path(__file__).parents[2]
FRAMEWORKS = os.environ.get("FRAMEWORKS_PYTHON") or str(ROOT / ".venv" / "frameworks" / "bin" / "python")
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
STEPS, TASKS = 6, 3


def isolated(python, folder, *arguments):
    """Runs a function of this file."""
    environment = {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin", "HOME": str(folder)}
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], env=environment).returncode:
        pytest.skip("this machine allows no network namespace, and no client is run outside one")
    environment |= {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_EC2_METADATA_DISABLED": "true"}
    environment |= {"AWS_REGION": "us-east-1", "AWS_DEFAULT_REGION": "us-east-1", "KEEPWARM_STATE": "state.db"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(Path(keepwarm.__file__).parents[1])])
    command = [*ISOLATED, python, __file__, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr[-4000:]
    print(done.stdout)


def npm_install(folder, package):
    if not shutil.which("npm"):
        pytest.skip("needs npm")
    subprocess.run(["npm", "install", "--no-audit", "--ignore-scripts", "--prefix", folder, package], check=True)


@pytest.mark.parametrize("way", ["attached", "gateway"])
@pytest.mark.parametrize("framework", ["Strands", "langchain-aws"])
def test_an_unmarked_agent_costs_no_more_than_one_marked_by_hand(tmp_path, framework, way):
    if not (Path(FRAMEWORKS).exists() or os.environ.get("REQUIRE_PROGRAMS")):
        pytest.skip("Strands and langchain-aws are not installed; `make test-clients` installs them")
    isolated(FRAMEWORKS, tmp_path, "run_a_framework", framework, way)


def test_claude_code(tmp_path):
    npm_install(tmp_path, "@anthropic-ai/claude-code@2.1.358")
    isolated(sys.executable, tmp_path, "run_claude_code")


def test_the_javascript_sdk(tmp_path):
    npm_install(tmp_path, "@aws-sdk/client-bedrock-runtime@3.1199.0")
    isolated(sys.executable, tmp_path, "run_javascript")


def recipe(heading):
    section = (ROOT / "docs" / "bedrock.md").read_text(encoding="utf-8").split(f"\n## {heading}\n")[1]
    return re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1]


def ledger(columns):
    with closing(open_database("state.db")) as database:
        return database.rows(f"SELECT {columns} FROM requests ORDER BY id")


def gateway(upstream):
    return in_thread(Engine(Settings(upstream=upstream, sign="aws", port=0), open_database("state.db")))


def look_up(query: str) -> str:
    """Looks up an order."""
    return f"Order {query}: " + "a line of the order, with its price. " * 150


def strands_task(model, task):
    import strands

    strands.Agent(model, tools=[strands.tool(look_up)], system_prompt=RULES, callback_handler=None)(task)


def langchain_task(model, task):
    from langchain.agents import create_agent

    create_agent(model, [look_up], system_prompt=RULES).invoke({"messages": [task]})


def bill(log, *, by_hand=None):
    """With `by_hand`, that of the same requests sent directly: with a point after each section, or with none."""
    emulator = Emulator("bedrock-invoke", accepts_foreign_signatures=True)
    for entry in log if by_hand is not None else ():
        body = without_points(entry.body)
        for listed in (body["toolConfig"]["tools"], body["system"], body["messages"][-1]["content"]) * by_hand:
            listed.append(POINT)
        emulator.script(Reply(entry.reply["content"]))
        assert emulator.handle("POST", entry.path, {"x-api-key": "dummy"}, json.dumps(body).encode()).status == 200
    prices = emulator.profiles.get(MODEL).model.prices
    return sum(entry.usage.usd(prices) for entry in emulator.requests or log)


def run_a_framework(upstream, framework, way):
    code = recipe(framework)
    with gateway(upstream) if way == "gateway" else nullcontext(upstream) as url:
        os.environ["AWS_ENDPOINT_URL_BEDROCK_RUNTIME"] = url
        exec(code.replace("keepwarm.attach(model.client)", "") if way == "gateway" else code, names := {})
        for task in range(TASKS):
            calls = [Reply.tool_use("look_up", {"query": f"{task}-{step}"}, thinking="Hm.") for step in range(STEPS)]
            EMULATOR.script(*calls, Reply.text("Done.", thinking="So."))
            (strands_task if framework == "Strands" else langchain_task)(names["model"], f"Check customer {task}.")
    log = EMULATOR.requests
    ours, by_hand, unmarked = bill(log), bill(log, by_hand=True), bill(log, by_hand=False)
    print(f"{framework}, {way}: {ours / by_hand:.3f}x by hand, {ours / unmarked:.3f}x unmarked")
    assert [entry.status for entry in log] == [200] * TASKS * (STEPS + 1)
    assert ours <= 1.1 * by_hand
    assert len(set(ledger("conversation"))) == TASKS
    assert sum(cost for (cost,) in ledger("cost_usd")) == pytest.approx(ours)


def run_claude_code(upstream):
    (program,) = Path.cwd().glob("node_modules/@anthropic-ai/claude-code-linux-*/claude")
    Path("notes.txt").write_text("Some notes.")
    EMULATOR.responder = lambda request: (
        Reply.tool_use("Read", {"file_path": str(Path("notes.txt").resolve())}, thinking="Hm.")
        if request.get("tools") and "tool_result" not in json.dumps(request["messages"])
        else Reply.text("All read.")
    )
    command = re.sub(r"https://\S+", upstream, recipe("Claude Code")).replace(
        "keepwarm", f"{sys.executable} -m keepwarm"
    )
    command = command.replace("-- claude", f"-- {program} -p Hello --allowedTools Read --model {MODEL}")
    quiet = dict.fromkeys(["DISABLE_AUTOUPDATER", "DISABLE_TELEMETRY", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"], "1")
    said = subprocess.check_output(command, shell=True, env=os.environ | quiet, stdin=subprocess.DEVNULL, text=True)
    first, second = (entry for entry in EMULATOR.requests if entry.offered)
    assert "All read." in said
    assert second.usage.read == first.usage.cached > 0
    assert (second.usage.read,) in ledger("read_tokens")


def run_javascript(upstream):
    request = {
        "modelId": MODEL,
        "system": [{"text": RULES}],
        "messages": [{"role": "user", "content": [{"text": "Hi"}]}],
    }
    calls = f"""
        import {{ ConverseCommand, ConverseStreamCommand }} from "@aws-sdk/client-bedrock-runtime";
        const request = {json.dumps(request)};
        await client.send(new ConverseCommand(request));
        for await (const event of (await client.send(new ConverseStreamCommand(request))).stream)
            if (event.metadata) console.log(event.metadata.usage.cacheReadInputTokens);
    """
    Path("agent.mjs").write_text(recipe("AWS's JavaScript SDK") + calls)
    with gateway(upstream) as url:
        said = subprocess.check_output(
            ["node", "agent.mjs"], env=os.environ | {"AWS_ENDPOINT_URL_BEDROCK_RUNTIME": url}
        )
    assert int(said) == ledger("read_tokens")[1][0] > 3000


if __name__ == "__main__":
    EMULATOR = Emulator("bedrock-invoke", aws_secrets={KEY_ID: SECRET})
    with EMULATOR.serve() as address:
        globals()[sys.argv[1]](address, *sys.argv[2:])
