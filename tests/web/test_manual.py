"""The examples of docs/governance.md do what the page says."""

import json
import re
import tomllib

from tests.support.site import Agent, keepwarm, tool
from tests.test_docs import ROOT, fenced

PAGE = ROOT / "docs" / "governance.md"


def test_the_policy_and_the_commands_of_the_page(site):
    site.restart(labels="app=shop", **tomllib.loads(fenced(PAGE, "toml")[0]))
    agent, text = Agent(site), PAGE.read_text(encoding="utf-8")

    def offered():
        agent.call("refund", fails=True)
        row = site.ledger.conversation(agent.conversation)[-1]
        return {each.name: json.loads(each.definition) for each in site.ledger.tools_in_force(row)}

    def run(line):
        words = [each.strip('"') for each in re.findall(r'"[^"]*"|\S+', line.replace("ID", agent.conversation))]
        done = keepwarm(*words, "--state", site.state)
        assert done.exit_code == 0, done.output
        return done.output

    first = tool("refund")
    second = first | {"input_schema": {"type": "object", "properties": {"iban": {"type": "string"}}}}
    agent.tools = {"refund": first, "delete_user": tool("delete_user")}
    assert offered() == {"refund": first}
    agent.tools["refund"] = second
    assert offered() == {"refund": first}

    diff, approve, calls = re.findall(r"^    \$ keepwarm (tools .*)", text, re.MULTILINE)
    assert run(diff).startswith("--- refund v1\n+++ refund v2") and run(approve) in text
    assert offered() == {"refund": second}
    assert " ".join(run(calls).splitlines()[0].split()) in " ".join(text.split())
    outputs = [run(line) for line in re.findall(r"^\| `keepwarm (tools [^`]*)`", text, re.MULTILINE)]
    assert "finance asked for it" in outputs[0] and offered() == {"refund": first}

    agent.tools["refund"] = tool("refund", 3)
    assert offered() == {"refund": tool("refund", 3)}
