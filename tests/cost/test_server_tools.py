"""Replies that take several passes, judged by the emulator's bills."""

import json

import pytest

from keepwarm.emulator import Reply
from tests.support.workloads import manual, marked, run, says
from tests.support.world import MARK, prose, text, tool

WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def searching(name, searches, size):
    content = []
    for call in (f"srvtoolu_{name}_{n}" for n in range(searches)):
        page = {"type": "web_search_result", "url": "https://example.com", "encrypted_content": prose(call, size)}
        content.append({"type": "server_tool_use", "id": call, "name": "web_search", "input": {"query": call}})
        content.append({"type": "web_search_tool_result", "tool_use_id": call, "content": [page]})
    return Reply([*content, text(f"Found {name}.")])


def research(
    markers, *, searches=3, size=4000, turns=1, lines=20, is_shared=True, gains_a_tool=False, stream=False, pause=60
):
    def workload(site):
        for user in range(24 // turns):
            prompt = manual(0 if is_shared else user, lines)
            system = marked(prompt) if markers == "system" else prompt
            body = {"model": site.model, "max_tokens": 9, "system": system, "tools": [WEB_SEARCH], "stream": stream}
            body |= {"messages": [says(user)]} | ({"cache_control": MARK} if markers == "top" else {})
            headers = {"x-api-key": "k", "anthropic-version": "2023-06-01", "keepwarm-user": str(user)}
            for turn in range(turns):
                site.emulator.script(searching(f"{user}_{turn}", searches, size))
                assert site.worlds[0].send("/v1/messages", headers, json.dumps(body).encode())[0] == 200
                reply = {"role": "assistant", "content": site.emulator.requests[-1].reply["content"]}
                body["messages"] += [reply, says((user, turn))]
                body["tools"] += [tool(f"added_{user}_{turn}")] * gains_a_tool
                site.wait(pause)

    return workload


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("markers", ["", "system", "top"])
@pytest.mark.parametrize("options", [{}, {"turns": 2}, {"turns": 4, "gains_a_tool": True}], ids=str)
def test_the_saving_counts_every_pass(markers, stream, options):
    workload = research(markers, stream=stream, **options)
    direct, kept, observed = run(workload, replicas=0).cost, run(workload), run(workload, observe=True)
    assert kept.cost <= 1.01 * direct
    assert [kept.reported_saving, observed.reported_saving] == pytest.approx(
        [direct - kept.cost] * 2, abs=0.03 * direct
    )


def test_pauses_earn_an_hour_though_the_server_writes_five_minutes():
    workload = research("top", turns=6, searches=1, size=500, lines=200, pause=600)
    assert run(workload).cost < 0.7 * run(workload, replicas=0).cost


def test_one_shot_calls_that_search_often_get_a_marker_and_keep_their_own():
    by_hand = run(research("top", is_shared=False), replicas=0).cost
    assert by_hand < 0.8 * run(research("", is_shared=False), replicas=0).cost
    assert run(research("top", is_shared=False)).cost <= 1.01 * by_hand
    assert run(research("", is_shared=False)).cost <= 1.05 * by_hand


def test_a_small_shared_prompt_is_not_marked_if_that_would_write_one_large_result():
    workload = research("", searches=1, size=30_000, lines=10)
    assert run(workload).cost <= 1.02 * run(workload, replicas=0).cost
