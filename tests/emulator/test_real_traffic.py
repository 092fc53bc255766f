"""The emulator against recordings of the real API, and against what real clients send."""

import json
import statistics

import pytest

from bench.calibration import calibrate
from keepwarm.api.prompt import blocks_of
from keepwarm.emulator import Emulator, Reply


def test_agrees_with_recordings(shared_data):
    groups = calibrate(shared_data / "recorded")
    assert len(groups["taken"]) > 700
    assert [(outcome.name, outcome.error) for outcome in groups["taken"] if outcome.error] == []
    cached = groups["with cache usage"]
    assert sum(outcome.agrees for outcome in cached) / len(cached) >= 0.95
    for group in (cached, groups["all with usage"]):
        assert statistics.median(outcome.token_error for outcome in group) < 0.10


def test_a_search_is_billed_as_recorded(shared_data):
    lines = (shared_data / "search-recordings" / "native-tool-search-round-trip.jsonl").read_text().splitlines()
    emulator, real = Emulator(), []
    for exchange in map(json.loads, lines):
        reply = exchange["response"]["body"]
        emulator.script(Reply([block for block in reply["content"] if block["type"] != "tool_search_tool_result"]))
        emulator.handle("POST", "/v1/messages", {"x-api-key": "k"}, json.dumps(exchange["request"]["body"]).encode())
        assert emulator.requests[-1].reply["content"] == reply["content"]
        assert emulator.requests[-1].reply["usage"].keys() == reply["usage"].keys() - {"inference_geo"}
        real.append(reply["usage"]["input_tokens"])
    searching, following = (entry.usage.input for entry in emulator.requests)
    assert searching / following == pytest.approx(real[0] / real[1], rel=0.05)


def opening(body):
    return [block.get("text") for block in blocks_of(body["messages"][0]["content"])][-1:]


def echoed_reply(body, later):
    """The reply to `body`, as the next request of its conversation shows it."""
    count = len(body["messages"])
    for other in later:
        if other.get("thread", {}).get("type") == "continue":
            results = [b for b in blocks_of(other["messages"][0]["content"]) if b["type"] == "tool_result"]
            return [{"type": "tool_use", "id": result["tool_use_id"], "name": "tool"} for result in results]
        if opening(other) == opening(body):
            turn = other["messages"][count : count + 1]
            if turn and turn[0]["role"] == "assistant":
                return [{k: v for k, v in b.items() if k != "cache_control"} for b in blocks_of(turn[0]["content"])]
    return []


def replay(path, **rules):
    """The emulator's log for one capture, with the thinking signed anew."""
    lines = [line for line in map(json.loads, path.read_text().splitlines()) if line["method"] == "POST"]
    emulator = Emulator(**rules)
    signatures, last_id = {}, None
    for number, line in enumerate(lines):
        body = line["body"]
        later = [other["body"] for other in lines[number + 1 :] if "count_tokens" not in other["path"]]
        content = echoed_reply(body, later)
        emulator.responder = lambda request, content=content: Reply(content) if content else None
        if body.get("thread", {}).get("type") == "continue":
            body["thread"]["previous_message_id"] = last_id
        raw = json.dumps(body)
        for captured, signed in signatures.items():
            raw = raw.replace(json.dumps(captured), json.dumps(signed))
        headers = {name: value for name, value in line["headers"].items() if name.lower().startswith("anthropic-")}
        emulator.handle("POST", line["path"], {**headers, "x-api-key": "dummy"}, raw.encode())
        if reply := emulator.requests[-1].reply:
            last_id = reply["id"]
            for captured, signed in zip(content, reply["content"], strict=False):
                if captured["type"] == "thinking":
                    signatures[captured["signature"]] = signed["signature"]
    return emulator.requests


# The first request of each capture that replays thinking behind something that the client has changed.
FIRST_STALE_THINKING = {
    "cc2.1.358-errors-gzip": (6, "messages before this block differ"),
    "cc2.1.358-mcp-nosearch": (5, "`tools` differ"),
    "cc2.1.85-resume-nosearch": (2, "messages before this block differ"),
    "langchain-dynamic": (2, "`tools` differ"),
    "pydantic-append": (3, "`tools` differ"),
    "pydantic-dynamic": (3, "`tools` differ"),
    "sdk-plain": (2, "`tools` differ"),
}
FIRST_OTHER_REFUSAL = {
    "cc2.1.358-agent-hints": (33, "Invalid `signature`"),  # thinking kept behind a summary that the client wrote
    "sdk-runner-nobeta-sonnet45": (2, "requires a model that supports"),
}


def test_real_clients_are_refused_only_for_their_own_changes(shared_data):
    paths = sorted((shared_data / "captures").glob("*.jsonl"))
    assert len(paths) > 25
    for path in paths:
        refusals = [(number, entry.error) for number, entry in enumerate(replay(path)) if entry.error]
        if expected := (FIRST_STALE_THINKING | FIRST_OTHER_REFUSAL).get(path.stem):
            assert refusals[0][0] == expected[0], path.stem
            assert expected[1] in refusals[0][1], path.stem
        else:
            assert refusals == [], path.stem
        if path.stem in FIRST_STALE_THINKING:
            assert [entry.error for entry in replay(path, conditional_prefix_check=False) if entry.error] == []
