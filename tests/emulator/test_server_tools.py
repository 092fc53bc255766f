import json

from keepwarm.emulator import Reply
from tests.emulator.talk import HI, HOUR, TOOLS, Talk, echo, user

SEARCHING = [*TOOLS, {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}]
SEARCH = {"type": "server_tool_use", "name": "tool_search_tool_bm25", "input": {"query": "later"}}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "later"}
ANSWER = user({"type": "tool_result", "tool_use_id": "toolu_1", "content": "ok"})


def searched(api, **fields):
    api.script(Reply([SEARCH, CALL]))
    return api.send(tools=SEARCHING, **fields)


def test_a_search_bills_the_prompt_twice():
    api = Talk()
    entry = searched(api, cache_control=None)
    following = api.send(HI, echo(entry), ANSWER, tools=SEARCHING, cache_control=None)
    first, second = (each.prompt for each in entry.passes)
    assert first < second < following.usage.prompt < first + second == entry.reply["usage"]["input_tokens"]
    assert entry.reply["usage"]["server_tool_use"] == {"web_search_requests": 0, "web_fetch_requests": 0}
    assert "iterations" not in entry.reply["usage"]


def test_the_server_marks_its_results_for_five_minutes_and_the_next_request_reads_them():
    api = Talk(lists_iterations=True)
    entry = searched(api, cache_control=HOUR)
    first, second = entry.passes
    assert (second.read, second.write_1h) == (first.write_1h, 0)
    assert second.write_5m > 0
    assert [each["cache_read_input_tokens"] for each in entry.reply["usage"]["iterations"]] == [0, second.read]
    assert api.send(HI, echo(entry), ANSWER, tools=SEARCHING).usage.read == second.cached


def test_a_stream_opens_with_the_first_pass_and_closes_with_the_sum():
    api = Talk()
    entry = searched(api, cache_control=None, stream=True)
    events = [json.loads(chunk.partition(b"data: ")[2]) for chunk in api.response.chunks]
    opening, closing = events[0]["message"]["usage"], events[-2]["usage"]
    assert (opening["input_tokens"], closing["input_tokens"]) == (entry.passes[0].input, entry.usage.input)
    assert "server_tool_use" in closing.keys() - opening.keys()
    assert "cache_creation" in opening.keys() - closing.keys()
