"""Files as people save them, errors, warnings, the terminal, and --what-if."""

import json
import os
import threading

import pytest

from keepwarm.emulator import Reply
from tests.analysis.explain.samples import Agent, Session, lines, one_of_each, tool

SAMPLES = one_of_each()
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf and blank lines": lambda text: "\r\n" + text.replace("\n", " \r\n\r\n"),
    "no last newline": str.rstrip,
    "indented": lambda text: "\n".join(json.dumps(json.loads(line), indent=2) for line in text.splitlines()),
    "joined with cat": lambda text: "".join("\ufeff" + line for line in text.splitlines(keepends=True)),
}


@pytest.mark.parametrize("name", ["transcript.jsonl", "exchanges.jsonl", "requests.jsonl", "log.har", "bodies.json"])
def test_a_file_reads_the_same_however_it_was_saved(explain, name):
    clean = explain(SAMPLES[name])
    assert clean["requests"] == 3
    for how, save in SAVED_AS.items():
        assert explain(save(SAMPLES[name])) == clean, how


@pytest.mark.parametrize("name", ["transcript.jsonl", "exchanges.jsonl"])
def test_damaged_lines_are_counted_and_the_rest_is_read(explain, cli, name):
    first, *rest = SAMPLES[name].splitlines(keepends=True)
    report = explain("".join([first[:40] + "\n", first, "\0\0\0\n", "[" * 5000 + "\n", *rest, rest[-1][:60]]))
    assert (report["requests"], report["damaged_lines"], report["damaged"][0]["first_line"]) == (3, 4, 1)
    assert "4 damaged lines" in cli("log0.jsonl").stdout


def test_odd_rows_in_a_transcript(explain):
    session = Session().call(0, 5000, asked="half \ud83d").row("future", message="text").call(5000, 100)
    session.call(5100, 1, usage={"input_tokens": "many"})
    report = explain(lines(session.rows).encode().replace(b"\\u00e9", b"\xe9"))
    assert (report["requests"], report["damaged_lines"]) == (2, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no file or folder"),
        ("a,b\n1,2\n", "no known format"),
        ('{"name": "x"}', "no known format"),
        (SAMPLES["log.har"][:-50], "cut off"),
        ("", "no API calls"),
        ('{"request": {"method": "GET", "url": "/"}}', "no request to the Messages API"),
        ('{"messages": 1}', "Line 1 is damaged"),
    ],
    ids=range(7),
)
def test_bad_input_is_an_error_and_never_an_empty_report(cli, tmp_path, content, message):
    if content is not None:
        (tmp_path / "input").write_text(content)
    result = cli("input", "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_a_folder_may_hold_other_files(cli, tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/a.jsonl").write_text(SAMPLES["transcript.jsonl"])
    (tmp_path / "b.har").write_text(SAMPLES["log.har"])
    (tmp_path / "package.json").write_text('{"name": "x"}')
    report = json.loads(cli(".", "b.har", "--json").stdout)
    assert (report["requests"], report["skipped_files"]) == (6, ["package.json"])


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe(cli, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[SAMPLES["transcript.jsonl"]], daemon=True).start()
    assert json.loads(cli(pipe, "--json").stdout)["requests"] == 3


def test_two_bodies_are_compared_even_without_an_echo(explain, cli):
    body = Agent().body
    after = body | {"system": body["system"].replace("word word \n", "word sword \n")}
    [miss] = explain(json.dumps(body, indent=1), json.dumps(after))["misses"]
    assert (miss["cause"], miss["emulated"]) == ("system_changed", True)
    assert "sword" in miss["diff"]
    assert cli("log0.jsonl", "log1.jsonl", "--fail-on-miss").exit_code == 1
    assert explain(json.dumps(body), json.dumps(body), options=["--fail-on-miss"])["misses"] == []


def test_a_failed_request_is_not_billed(explain):
    agent = Agent().turns()
    agent.send(Reply.error(529, "Overloaded"))
    report = explain(lines(agent.turns().log))
    assert (report["requests"], report["misses"], len(report["conversations"])) == (3, [], 1)
    assert report["cache_read_tokens"] == agent.emulator.requests[0].usage.cached


def test_text_from_a_log_cannot_drive_the_terminal(explain, cli):
    body = Agent().body
    after = body | {"tools": [tool("[/red]\x1b[2J\x9b:smile:")], "model": "[/b]\x1b"}
    explain(
        json.dumps(body),
        json.dumps(after | {"model": body["model"], "tools": after["tools"] + body["tools"]}),
        json.dumps(after),
    )
    shown = cli("log0.jsonl", "log1.jsonl").stdout + cli("log0.jsonl", "log2.jsonl").stdout
    assert r"tool [/red]\x1b[2J\x9b:smile: was added" in shown
    assert not {"\x1b", "\x9b"} & set(shown + cli("log0.jsonl", "log1.jsonl", "--json").stdout)


def test_progress_goes_to_stderr(explain, cli, monkeypatch):
    explain(SAMPLES["transcript.jsonl"])
    monkeypatch.setattr("keepwarm.cli.progress.QUIET_SECONDS", 0)
    result = cli("log0.jsonl", "--json")
    assert json.loads(result.stdout)["requests"] == 3 and result.stderr.startswith("Reading")


MARKED = {"cache_control": {"type": "ephemeral"}}
LONG = "word " * 2000


@pytest.mark.parametrize(
    ("change", "kinds"),
    [
        ({"tools": [tool("a", "Index as of 2026-03-01 10:00.")]}, ["volatile_tool"]),
        ({"tools": [tool("a", "The current date, e.g. 2026-03-01.")]}, []),
        ({"system": LONG + "\nToday is 2026-03-01."}, ["volatile_prompt"]),
        ({"system": LONG + "\nRun 0a83505e-4755-4d53-a3b5-6d80234ba724"}, ["volatile_prompt"]),
        ({"system": LONG + "\n__SYSTEM_PROMPT_DYNAMIC_BOUNDARY__\nToday is 2026-03-01."}, []),
        ({"system": [{"type": "text", "text": LONG, **MARKED}, {"type": "text", "text": "Date: 2026-03-01"}]}, []),
        ({"tools": [tool("mcp__a__b", **MARKED)]}, ["mcp_not_deferred"]),
        ({"tools": [tool("a", **MARKED), tool("mcp__a__b", defer_loading=True)]}, []),
        ({"system": "Short."}, ["under_minimum"]),
    ],
)
def test_warnings(explain, change, kinds):
    assert [warning["kind"] for warning in explain(json.dumps(Agent().body | change))["warnings"]] == kinds


def prices(cli, model, tokens, *options):
    result = cli("--what-if", "--model", model, "--tokens", tokens, *options, "--json")
    return {event.pop("event"): event for event in json.loads(result.stdout)["events"]}


def test_what_if_reproduces_the_published_figures(cli):
    at_200k, at_500k = (
        prices(cli, "claude-haiku-4-5", n, "--ttl", "1h", "--tool-tokens", 15_000) for n in (200_000, 500_000)
    )
    assert round(at_200k["tool added"]["extra_usd"], 2) == 0.38
    assert round(at_500k["tool added"]["extra_usd"], 2) == 0.95
    assert round(at_200k["midnight"]["extra_usd"], 2) == 0.35
    assert round(prices(cli, "claude-opus-4-1", 283_000)["idle expiry"]["without_usd"], 2) == 5.31


def test_what_if_promises_only_what_the_reconciler_carries(cli):
    def saved(*arguments):
        return {name for name, e in prices(cli, *arguments).items() if e["with_keepwarm_usd"] < e["without_usd"]}

    assert saved("claude-haiku-4-5", 100_000) == {"resume"}
    newest = saved("claude-opus-5-6", 100_000)
    assert {"tool added", "MCP restart with new text", "midnight", "git change", "first deferred tool"} <= newest
    assert saved("claude-opus-5-6", 100_000, "--instructions", "supersede") - newest == {"memory edit, line reworded"}
    assert "MCP restart with new text" not in saved("claude-opus-5-6", 100_000, "--platform", "bedrock")
    assert "model switch" in cli("--what-if", "--model", "claude-opus-5-6", "--tokens", 100_000).stdout
    assert "unpriced" in cli("--what-if", "--model", "next", "--tokens", 1000).stderr
