"""The same traffic, as other tools log it."""

import copy
import gzip
import json
from datetime import UTC, datetime
from email.utils import formatdate

import pytest
import yaml

from tests.analysis.explain.samples import Agent, Session, lines, tool


@pytest.fixture
def log():
    agent = Agent().turns(2)
    agent.body["tools"].append(tool("new"))
    return agent.turns(2).log


def cassette(log, pack=str):
    interactions = [
        {
            "request": {
                "method": "POST",
                "uri": "https://api.anthropic.com/v1/messages",
                "headers": {"X-Api-Key": ["x"]},
                "body": json.dumps(entry["request"]["body"]),
            },
            "response": {
                "status": {"code": 200, "message": "OK"},
                "headers": {"Date": [formatdate(entry["ts"], usegmt=True)], "Content-Encoding": ["gzip"]},
                "body": {"string": pack(json.dumps(entry["response"]["body"]))},
            },
        }
        for entry in log
    ]
    return {"interactions": interactions, "version": 1}


def invocations(log, streamed=False):
    for entry in log:
        body, reply = dict(entry["request"]["body"], anthropic_version="bedrock-2023-05-31"), entry["response"]["body"]
        events = [{"type": "message_start", "message": reply | {"content": []}}, {"type": "message_stop"}]
        yield {
            "schemaType": "ModelInvocationLog",
            "timestamp": datetime.fromtimestamp(entry["ts"], UTC).isoformat(),
            "region": "eu-west-1",
            "operation": "InvokeModel" + "WithResponseStream" * streamed,
            "modelId": f"arn:aws:bedrock:eu-west-1:1:inference-profile/global.anthropic.{body.pop('model')}",
            "input": {"inputBodyJson": body},
            "output": {"outputBodyJson": events if streamed else reply},
        }


def conversed(log):
    def blocks(content):
        def block(each):
            if each["type"] == "tool_use":
                return {"toolUse": {"toolUseId": each["id"], "name": each["name"], "input": each["input"]}}
            return {"toolResult": {"toolUseId": each["tool_use_id"], "content": [{"text": each["content"]}]}}

        return [{"text": content}] if isinstance(content, str) else [*map(block, content)]

    for record in invocations(log):
        body, reply = record["input"]["inputBodyJson"], record["output"]["outputBodyJson"]
        messages = [{"role": each["role"], "content": blocks(each["content"])} for each in body["messages"]]
        messages[-1]["content"].append({"cachePoint": {"type": "default"}})
        tools = [{"toolSpec": {"name": t["name"], "inputSchema": {"json": t["input_schema"]}}} for t in body["tools"]]
        names = {"input": "input", "output": "output", "cacheReadInput": "cache_read_input"}
        names["cacheWriteInput"] = "cache_creation_input"
        usage = {f"{theirs}Tokens": reply["usage"][f"{ours}_tokens"] for theirs, ours in names.items()}
        sent = {"messages": messages, "system": blocks(body["system"]), "toolConfig": {"tools": tools}}
        said = {"output": {"message": {"content": blocks(reply["content"])}}, "usage": usage}
        yield record | {"operation": "Converse", "input": {"inputBodyJson": sent}, "output": {"outputBodyJson": said}}


def with_usage(log, rewrite):
    log = copy.deepcopy(log)
    for entry in log:
        reply = entry["response"]["body"]
        reply["usage"] = rewrite(reply["usage"])
    return lines(log)


def openai(usage):
    read, written = usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]
    return {
        "prompt_tokens": usage["input_tokens"] + read + written,
        "completion_tokens": usage["output_tokens"],
        "prompt_tokens_details": {"cached_tokens": read, "cache_creation_tokens": written},
    }


WRITERS = {
    "gzip": lambda log: gzip.compress(lines(log).encode()),
    "cassette": lambda log: yaml.safe_dump(cassette(log)),
    "packed cassette": lambda log: yaml.safe_dump(cassette(log, lambda text: gzip.compress(text.encode()))),
    "JSON cassette": lambda log: json.dumps(dict(reversed(cassette(log).items())), indent=4),
    "bedrock": lambda log: lines(invocations(log)),
    "bedrock stream": lambda log: lines(invocations(log, streamed=True)),
    "bedrock converse": lambda log: lines(conversed(log)),
    "openai usage": lambda log: with_usage(log, openai),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_bill_and_miss(explain, log, name):
    plain, report = explain(lines(log)), explain(WRITERS[name](log))
    assert (report["requests"], report["emulated_requests"], report["damaged_lines"]) == (4, 0, 0)
    assert (report["cost_usd"], report["causes"]) == (plain["cost_usd"], plain["causes"])


def test_what_a_log_does_not_say_is_emulated_and_never_free(explain, log):
    plain = explain(lines(log))
    vague = explain(with_usage(log, lambda usage: {"prompt_tokens": 5000, "completion_tokens": 5}))
    del log[2]["response"]
    partial = explain(lines(log))
    assert (vague["emulated_requests"], partial["emulated_requests"]) == (4, 1)
    assert vague["causes"] == partial["causes"] == plain["causes"]
    assert vague["cache_write_tokens"] == partial["cache_write_tokens"] == plain["cache_write_tokens"]


def test_a_request_that_follows_a_malformed_one(explain, log):
    log[1]["request"]["body"]["thinking"] = ["adaptive"]
    report = explain(lines(log))
    assert (report["requests"], report["damaged_lines"]) == (3, 1)


def test_bedrock_lines_without_a_messages_request_are_refused_by_name(cli, tmp_path, log):
    (tmp_path / "log.json").write_text(lines([next(invocations(log)) | {"input": {"inputBodyS3Path": "s3://b"}}]))
    result = cli(tmp_path / "log.json")
    assert result.exit_code == 1
    assert "put the request in S3" in result.output


def test_a_folder_with_a_cut_archive_and_other_yaml(cli, tmp_path):
    packed = gzip.compress(lines(Session().call(0, 5000).call(5000, 100).rows).encode())
    (tmp_path / "session.jsonl.gz").write_bytes(packed[:-6])
    (tmp_path / "ci.yml").write_text("jobs: {}\n")
    report = json.loads(cli(tmp_path, "--json").stdout)
    assert (report["requests"], report["damaged_lines"], len(report["skipped_files"])) == (2, 1, 1)


def test_a_subagent_in_progress_rows_counts_once(explain):
    agent = Session("inner", sessionId="s", agentId="a1", isSidechain=True).call(0, 4000).call(0, 4500)
    main = Session().call(0, 5000, uses="Task")
    for row in agent.rows:
        inner = {key: row[key] for key in ("type", "message", "uuid", "timestamp")}
        main.row("progress", data={"type": "agent_progress", "agentId": "a1", "message": inner})
    main.row("progress", data={"type": "hook_progress", "message": "Running."}).call(5000, 100)
    for files in ([main], [main, agent]):
        report = explain(*(lines(each.rows) for each in files))
        assert (report["requests"], report["cache_write_tokens"], report["damaged_lines"]) == (4, 13_600, 0)
        assert [(miss["conversation"], miss["lost_tokens"]) for miss in report["misses"]] == [("s/a1", 4000)]


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ("Go on.", "a new prompt"),
        ("<command-name>/mcp</command-name>", "a command"),
        ([{"type": "text", "text": "[Request interrupted by user]"}], "an interrupt"),
        ("<task-notification>\nDone.", "a task notification"),
    ],
)
def test_a_miss_in_a_transcript_says_what_came_before_it(explain, asked, words):
    [miss] = explain(lines(Session().call(0, 9000).call(4000, 5100, asked=asked).rows))["misses"]
    assert (miss["cause"], miss["inferred"]) == ("history_changed", True)
    assert miss["detail"].startswith(f"after {words}, only the first 4,000 of 9,000")


def test_a_refusal_in_a_transcript(explain):
    words = 'API Error: 400 {"error":{"message":"A maximum of 4 blocks with cache_control may be provided."}}'
    error = {"model": "<synthetic>", "content": [{"type": "text", "text": words}]}
    report = explain(lines(Session().call(0, 9000).row("assistant", message=error, isApiErrorMessage=True).rows))
    assert [(miss["cause"], miss["request"]) for miss in report["misses"]] == [("refused", 1)]
