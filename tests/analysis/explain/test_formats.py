"""The same traffic, as other tools log it."""

import base64
import copy
import csv
import gzip
import io
import json
import re
from datetime import UTC, datetime
from email.utils import formatdate
from pathlib import Path
from urllib.parse import quote

import pytest
import yaml

from keepwarm.bedrock.frames import chunk_frame, event_frame
from tests.analysis.explain.samples import MODEL, Agent, Session, lines, tool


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


def as_chat(entry):
    """The request and the reply in OpenAI's format."""

    def messages(role, content):
        if isinstance(content, str):
            return [{"role": role, "content": content}]
        if role == "user":
            return [{"role": "tool", "tool_call_id": b["tool_use_id"], "content": b["content"]} for b in content]
        calls = [{"id": b["id"], "function": {"name": b["name"], "arguments": json.dumps(b["input"])}} for b in content]
        return [{"role": role, "content": None, "tool_calls": calls}]

    body, reply = entry["request"]["body"], entry["response"]["body"]
    chat = messages("system", body["system"]) + [each for turn in body["messages"] for each in messages(**turn)]
    chat[-1]["cache_control"] = {"type": "ephemeral"}
    tools = [
        {"type": "function", "function": {"name": t["name"], "parameters": t["input_schema"]}} for t in body["tools"]
    ]
    choices = [{"message": messages("assistant", reply["content"])[0]}]
    completion = {"id": reply["id"], "model": reply["model"], "choices": choices, "usage": openai(reply["usage"])}
    return {"model": "anthropic/claude-opus-4.8", "messages": chat, "tools": tools}, completion


def chats(log, streamed=False):
    for entry in log:
        body, reply = as_chat(entry)
        chunks = [json.dumps(reply | {"choices": [{"delta": {}}], "usage": usage}) for usage in (None, reply["usage"])]
        answer = "".join(f"data: {chunk}\n\n" for chunk in [*chunks, "[DONE]"]) if streamed else reply
        request = {"url": "https://openrouter.ai/api/v1/chat/completions", "body": body}
        yield {"ts": entry["ts"], "request": request, "response": {"status": 200, "body": answer}}


def litellm(log):
    for entry in log:
        body, reply = as_chat(entry)
        yield {
            "call_type": "acompletion",
            "status": "success",
            "startTime": entry["ts"],
            "model": body.pop("model"),
            "messages": body.pop("messages"),
            "model_parameters": body,
            "response": reply,
        }


def spend_rows(log):
    for entry in log:
        body, reply = as_chat(entry)
        row = {"call_type": "acompletion", "model": body["model"], "cache_hit": "False", "messages": "{}"}
        row["startTime"] = datetime.fromtimestamp(entry["ts"], UTC).isoformat()
        yield row | {"proxy_server_request": json.dumps(body), "response": json.dumps(reply)}


def bedrock_calls(log, operation):
    """The time, address, body and reply of each, as they cross the wire."""
    is_converse, is_streamed = operation.startswith("converse"), operation.endswith("stream")
    for record in conversed(log) if is_converse else invocations(log, is_streamed):
        reply = record["output"]["outputBodyJson"]
        if not is_streamed:
            reply = json.dumps(reply).encode()
        elif is_converse:
            events = {"messageStart": {}, "messageStop": {"stopReason": "tool_use"}, "metadata": reply}
            reply = b"".join(event_frame(name, json.dumps(event).encode()) for name, event in events.items())
        else:
            reply = b"".join(chunk_frame(json.dumps(event).encode()) for event in reply)
        url = f"https://bedrock-runtime.eu-west-1.amazonaws.com/model/{quote(record['modelId'], safe='')}/{operation}"
        yield record["timestamp"], url, json.dumps(record["input"]["inputBodyJson"]), reply


def bedrock_har(calls):
    entries = [
        {
            "startedDateTime": time,
            "request": {"method": "POST", "url": url, "postData": {"mimeType": "application/json", "text": body}},
            "response": {"status": 200, "content": {"encoding": "base64", "text": base64.b64encode(reply).decode()}},
        }
        for time, url, body, reply in calls
    ]
    return json.dumps({"log": {"entries": entries}})


def bedrock_cassette(calls):
    interactions = [
        {
            "request": {"method": "POST", "uri": url, "body": body.encode(), "headers": {"Host": [b"bedrock"]}},
            "response": {"status": {"code": 200}, "body": {"string": reply}},
        }
        for _, url, body, reply in calls
    ]
    return yaml.safe_dump({"interactions": interactions})


def cloudwatch_events(log):
    return [{"timestamp": 1, "message": json.dumps(record)} for record in invocations(log)]


def cloudwatch_csv(log):
    table = io.StringIO()
    csv.writer(table).writerows([["@timestamp", "@message"], *(each.values() for each in cloudwatch_events(log))])
    return table.getvalue()


def counts_as(spelling, text):
    return re.sub(r'((?<!max_t)okens": )(\d+)', rf"\1{spelling}", text)


WRITERS = {
    "chat": lambda log: lines(chats(log)),
    "chat stream": lambda log: lines(chats(log, streamed=True)),
    "chat with no address": lambda log: lines(e | {"request": e["request"]["body"]} for e in chats(log)),
    "chat beside its reply": lambda log: lines(b | {"response": reply} for b, reply in map(as_chat, log)),
    "litellm": lambda log: lines(litellm(log)),
    "litellm spend log": lambda log: json.dumps([*spend_rows(log)]),
    "insights": lambda log: json.dumps([{"@timestamp": "", "@message": each} for each in invocations(log)], indent=1),
    "insights as text": lambda log: lines({"@message": json.dumps(each)} for each in invocations(log)),
    "insights as CSV": cloudwatch_csv,
    "query results": lambda log: json.dumps(
        {"results": [[{"field": "@message", "value": each["message"]}] for each in cloudwatch_events(log)]}
    ),
    "log events": lambda log: json.dumps({"events": cloudwatch_events(log)}, indent=4),
    "subscription": lambda log: "".join(
        json.dumps({"messageType": "DATA_MESSAGE", "logEvents": [each]}) for each in cloudwatch_events(log)
    ),
    "export to S3": lambda log: "".join(f"2026-09-21T14:13:21.000Z {json.dumps(e)}\n" for e in invocations(log)),
    "counts as floats": lambda log: counts_as(r"\2.0", lines(log)),
    "counts as text": lambda log: counts_as(r'"\2"', lines(log)),
    "converse counts as text": lambda log: counts_as(r'"\2"', lines(conversed(log))),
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


@pytest.mark.parametrize("write", [bedrock_har, bedrock_cassette])
@pytest.mark.parametrize("operation", ["invoke", "invoke-with-response-stream", "converse", "converse-stream"])
def test_bedrock_calls_as_they_crossed_the_wire(explain, log, write, operation):
    plain, report = explain(lines(log)), explain(write(bedrock_calls(log, operation)))
    assert (report["requests"], report["emulated_requests"], report["damaged_lines"]) == (4, 0, 0)
    assert (report["cost_usd"], report["causes"]) == (plain["cost_usd"], plain["causes"])


@pytest.mark.parametrize("write", [chats, litellm, lambda log: [as_chat(entry)[0] for entry in log]])
def test_an_edit_of_a_chats_system_message(explain, write):
    agent = Agent().turns(2)
    agent.body["system"] = agent.body["system"].replace("Mode: A", "Mode: B")
    [miss] = explain(lines(write(agent.turns().log)))["misses"]
    assert miss["cause"] == "system_changed" and miss["cost_usd"] > 0 and "+ Mode: B" in miss["diff"]


def test_litellm_calls_that_claude_never_answered_cost_nothing(explain, cli, tmp_path, log):
    last = [*litellm(log)][-1]
    error = {"status": "failure", "response": {}, "error_information": {"error_code": "400"}}
    others = [
        last | {"cache_hit": True},
        last | {"model": "gpt-5", "response": last["response"] | {"model": "gpt-5"}},
        last | {"call_type": "aembedding", "messages": "Some text."},
        last | error | {"error_str": "A maximum of 4 blocks with cache_control may be provided."},
    ]
    report = explain(lines([*litellm(log), *others]))
    assert (report["requests"], report["damaged_lines"], report["cost_usd"]) == (5, 0, explain(lines(log))["cost_usd"])
    assert [miss["cause"] for miss in report["misses"]] == ["tool_added", "refused"]
    (tmp_path / "log.json").write_text(lines([last | {"messages": [{"content": "redacted-by-litellm"}]}]))
    assert "not to log messages" in cli("log.json").output


@pytest.mark.parametrize(
    ("routed", "model"),
    [
        ("anthropic/claude-sonnet-4.6", "claude-sonnet-4-6"),
        ("openrouter/anthropic/claude-sonnet-4.5:beta", "claude-sonnet-4-5"),
        ("anthropic/claude-4.5-haiku-20251001", "claude-haiku-4-5"),
        ("vertex_ai/claude-opus-4-1@20250805", "claude-opus-4-1"),
        ("github_copilot/claude-opus-4.6", "claude-opus-4-6"),
        ("anthropic/claude-opus-4.95", "a-model-with-no-price"),
    ],
)
def test_a_routers_name_for_a_model(explain, log, routed, model):
    for text in (lines(log), lines(Session().call(0, 5000).rows)):
        one, other = (explain(text.replace(MODEL, name)) for name in (routed, model))
        assert one["cost_usd"] == other["cost_usd"] and bool(one["unpriced"]) == ("no-price" in model)


@pytest.mark.parametrize("write", [invocations, conversed])
def test_a_guardrail_makes_a_call_free_only_if_it_blocked_the_input(explain, log, write):
    records, plain = [*write(log)], explain(lines(log))
    answered = records[1]["output"]["outputBodyJson"]
    if write is conversed:
        acted = {"stopReason": "guardrail_intervened"}
        blocked = answered | acted | {"usage": {"inputTokens": 0, "outputTokens": 0}}
    else:
        acted = {"amazon-bedrock-guardrailAction": "INTERVENED"}
        blocked = {"type": "message", "content": [{"type": "text", "text": "Sorry."}], **acted}
    records[1:2] = [records[1] | {"output": {"outputBodyJson": reply}} for reply in (answered | acted, blocked)]
    report = explain(lines(records))
    assert (report["requests"], report["emulated_requests"]) == (5, 0)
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


def test_the_manuals_example(explain):
    page = (Path(__file__).parents[3] / "docs" / "formats.md").read_text(encoding="utf-8")
    report = explain(re.search(r"```json\n(.*\n)", page)[1])
    assert (report["requests"], report["input_tokens"], report["output_tokens"]) == (1, 9, 12)


def test_a_file_that_only_continues_anothers_conversation_is_not_called_skipped(explain, log):
    report = explain(lines(log[:2]), lines(log[2:]))
    assert (len(report["conversations"]), report["skipped_files"]) == (1, [])
