"""A client that sends every tool, and never learns that they were deferred."""

import json
from itertools import pairwise
from pathlib import Path

import pytest

from keepwarm.emulator import Emulator, Reply
from keepwarm.store import retention
from tests.defer.support import (
    PATTERNS,
    SEARCH,
    THOUGHT,
    Shopper,
    call,
    catalogue,
    deferred,
    find_and_call,
    hits,
    item,
    kinds,
    search,
)
from tests.emulator.talk import NO_SEARCH, without_search
from tests.support.world import OPUS, text, tool

OLD = "claude-sonnet-4-6"
MODELS = [OPUS, OLD, "claude-sonnet-4-5"]


@pytest.fixture
def world(worlds):
    return worlds(defer=PATTERNS)


@pytest.fixture
def shopper(world):
    return Shopper(world)


def went_back_whole(later, earlier):
    echoed = [m for m in later.wire["messages"] if m["role"] == "assistant"][-1]
    return echoed["content"] == earlier.seen.reply["content"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("via", ["engine", "gateway", "middleware"])
def test_the_client_sees_no_search_and_the_model_sees_them_all(worlds, via, stream):
    world = worlds(via=via, defer=PATTERNS)
    shopper = Shopper(world, stream=stream)
    first = shopper.turn(text("Looking."), *find_and_call(7))
    assert kinds(first.reply["content"]) == ["thinking", "text", "thinking", "tool_use"]
    assert first.reply["usage"]["output_tokens"] == first.seen.reply["usage"]["output_tokens"]
    assert [*first.seen.offered] == ["t0", SEARCH]
    assert item(39) in first.wire["system"][0]["text"]
    world.restart()
    second = shopper.turn(search("nothing"), *find_and_call(8))
    third = shopper.turn()
    assert went_back_whole(second, first)
    assert went_back_whole(third, second)
    assert hits(second, first)
    assert hits(third, second)
    assert {item(7), item(8)} <= third.seen.offered.keys() & deferred(third)
    rows = [*world.ledger.rows()]
    assert [(row.deferred_tools, row.searches, row.empty_searches) for row in rows] == [
        (40, 1, 0),
        (40, 2, 1),
        (40, 0, 0),
    ]
    assert [row.search_ms is not None for row in rows] == [stream] * 3
    assert len({row.conversation for row in rows}) == 1


@pytest.mark.parametrize("markers", ["top", "tools system last", "tools two 1h", "tools"])
def test_a_marker_on_a_deferred_tool_moves_to_the_listing(world, markers):
    shopper = Shopper(world, markers=markers, tools=catalogue(150))
    first, second = shopper.turn(*find_and_call(1)), shopper.turn()
    assert second.usage.read >= first.seen.passes[0].cached > 0
    assert "cache_control" in first.wire["system"][0] or "tools" not in markers
    assert not any("cache_control" in each for each in first.wire["tools"] if each.get("defer_loading"))


@pytest.mark.parametrize("user", [None, "ann"])
def test_a_reply_of_text_alone_goes_back_whole(world, user):
    shopper = Shopper(world, thinking=False)
    shopper.headers = {"keepwarm-user": user} if user else {}
    turns = [shopper.turn(search(f"item{number}"), text(f"Found {number}.")) for number in range(4)]
    for earlier, later in pairwise(turns):
        assert went_back_whole(later, earlier)
        assert hits(later, earlier)


def test_a_client_may_drop_its_thinking_and_join_its_text(shopper):
    shopper.turn(text("One."), search("item3"), THOUGHT, text("Two."), call(item(3)))
    shopper.messages[1]["content"] = [text("One.Two."), shopper.messages[1]["content"][-1]]
    result = shopper.turn()
    assert kinds(result.wire["messages"][1]["content"]) == [
        "text",
        "server_tool_use",
        "tool_search_tool_result",
        "tool_use",
    ]


@pytest.mark.parametrize("model", MODELS)
def test_tools_come_and_go_without_a_miss_and_the_model_is_told(world, model):
    shopper = Shopper(world, model=model)
    turns = [shopper.turn(*find_and_call(1))]
    shopper.tools.insert(3, tool("mcp__bank__refund"))
    turns.append(shopper.turn())
    assert "can now load: mcp__bank__refund" in json.dumps(turns[-1].wire["messages"][-1])
    shopper.tools = [entry for entry in shopper.tools if entry["name"] != item(5)]
    turns.append(shopper.turn(search("item5"), search("bank"), THOUGHT, call("mcp__bank__refund")))
    assert f"No longer available: {item(5)}" in json.dumps(turns[-1].wire["messages"][-1])
    world.restart()
    turns.append(shopper.turn())
    assert all(hits(later, earlier) for earlier, later in pairwise(turns))
    assert json.dumps(turns[-1].wire["messages"]).count("<tool-catalogue>") == 2
    assert "mcp__bank__refund" in turns[-1].seen.offered
    assert item(5) not in deferred(turns[-1]) | turns[-1].seen.offered.keys()


def test_the_last_deferred_tool_may_leave(world):
    shopper = Shopper(world, model=OLD)
    first = shopper.turn()
    shopper.tools = shopper.tools[:1]
    assert hits(shopper.turn(), first)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("was_found", [True, False])
def test_a_tool_that_was_loaded_and_then_removed_cannot_be_found(worlds, model, was_found):
    world = worlds(defer=PATTERNS, emulator=Emulator(search_reoffers_removed=True))
    shopper = Shopper(world, model=model)
    shopper.turn(*(find_and_call(1) if was_found else [call(item(1))]))
    shopper.turn()
    del shopper.tools[2]
    for result in (shopper.turn(search("item1"), call("t0")), shopper.turn()):
        assert item(1) not in deferred(result) | result.seen.offered.keys()
        assert item(1) not in json.dumps(result.seen.reply)


def test_a_denied_tool_is_neither_listed_nor_declared(worlds):
    world = worlds(defer=PATTERNS, policy={"rules": [{"name": item(13), "action": "deny"}]})
    shopper = Shopper(world)
    first, second = shopper.turn(*find_and_call(1)), shopper.turn()
    assert item(13) not in json.dumps([first.wire, second.wire])
    assert hits(second, first)


def test_a_found_tool_can_be_redefined_and_the_clock_can_move(shopper):
    shopper.system += "\nToday is 2027-01-15."
    first = shopper.turn(*find_and_call(1))
    shopper.tools[2] = tool(item(1), 2)
    shopper.system = shopper.system.replace("01-15", "01-16")
    second = shopper.turn()
    assert hits(second, first)
    assert second.seen.offered[item(1)]["description"].startswith("v2")
    assert "the system prompt changed at line 40" in second.reason


def test_a_forced_tool_is_loaded(world):
    shopper = Shopper(world, model=OLD, thinking=False, tool_choice={"type": "tool", "name": item(4)})
    assert item(4) in shopper.turn(call(item(4))).seen.offered


@pytest.mark.parametrize("model", [OPUS, OLD])
def test_without_its_state_the_tools_that_the_history_calls_are_loaded(worlds, world, model):
    shopper = Shopper(world, model=model)
    shopper.turn(*find_and_call(1))
    shopper.turn(*find_and_call(2))
    shopper.world = worlds(defer=PATTERNS, emulator=world.emulator)
    result = shopper.turn(*find_and_call(3))
    assert [*result.seen.offered] == ["t0", item(1), item(2), SEARCH]
    assert hits(shopper.turn(), result)


def test_a_conversation_whose_thinking_was_signed_over_all_its_tools_keeps_them(worlds, world):
    shopper = Shopper(worlds(via="direct", emulator=world.emulator))
    shopper.turn()
    shopper.world = world
    second, third = shopper.turn(), shopper.turn()  # The placeholder costs one miss.
    assert len(second.attempts) == 1 and hits(third, second)
    assert deferred(second) == deferred(third) == {"keepwarm_placeholder"}


def test_deferral_begins_when_a_catalogue_arrives(world):
    shopper = Shopper(world, tools=3, model=OLD)
    assert not deferred(shopper.turn())
    shopper.tools += catalogue()[1:]
    assert len(deferred(shopper.turn())) == 40


@pytest.mark.parametrize(("model", "setting"), [(OPUS, "auto"), (OLD, PATTERNS)])
def test_an_application_whose_catalogue_comes_late_is_ready_for_it_next_time(worlds, model, setting):
    world = worlds(defer=setting)
    for is_ready in (False, True, True):
        shopper = Shopper(world, tools=3, model=model)
        first = shopper.turn()
        assert (SEARCH in first.seen.offered) == is_ready
        assert "t1" in first.seen.offered
        shopper.tools += catalogue(120)[1:]
        second = shopper.turn()
        assert not is_ready or (hits(second, first) and len(deferred(second)) == 120)


def test_a_conversation_stays_deferred_when_the_setting_goes(worlds, world, shopper):
    first = shopper.turn(*find_and_call(1))
    shopper.world = worlds(state=world.settings.state, emulator=world.emulator)
    assert hits(shopper.turn(), first)


@pytest.mark.parametrize(
    "own",
    [
        [tool("mine", defer_loading=True)],
        [{"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}],
    ],
)
def test_a_client_that_defers_for_itself_is_left_alone(world, own):
    result = Shopper(world, tools=catalogue() + own).turn()
    assert item(1) in result.seen.offered
    assert "tool search" not in json.dumps(result.wire["system"])


@pytest.mark.parametrize(
    ("options", "model"),
    [
        ({"platform": "foundry-azure", "platforms": NO_SEARCH}, OPUS),
        ({}, "claude-opus-4-1"),
        ({"holdout": 100}, OPUS),
        ({"observe": True}, OPUS),
    ],
)
def test_nothing_is_deferred_without_tool_search_or_outside_the_pilot(worlds, options, model):
    assert item(1) in Shopper(worlds(defer=PATTERNS, **options), model=model).turn().seen.offered


def test_an_upstream_that_refuses_deferral_gets_every_tool(worlds, world):
    world = worlds(defer=PATTERNS, emulator=without_search())
    first, other = Shopper(world, model=OLD).turn(), Shopper(world, model=OLD).turn()
    assert [len(first.attempts), len(other.attempts)] == [2, 1]
    assert len(first.seen.offered) == len(other.seen.offered) == 41


@pytest.mark.parametrize(("platform", "tolerance"), [("anthropic", 0), ("bedrock", 0.06)])
def test_a_count_agrees_with_the_request(worlds, platform, tolerance):
    world = worlds(defer=PATTERNS, platform=platform)
    shopper = Shopper(world, model=OLD)
    for number in range(3):
        body = {key: value for key, value in shopper.request().items() if key != "max_tokens"}
        counted = world.post(body, path="/v1/messages/count_tokens").reply["input_tokens"]
        assert counted == pytest.approx(shopper.turn(*find_and_call(number)).seen.passes[0].prompt, rel=tolerance)
        shopper.tools.append(tool(f"mcp__new__tool{number}"))


def test_a_search_that_was_cut_short_is_not_sent_back(shopper):
    shopper.turn(text("Let me look."), search("item1"), stop_reason="max_tokens")
    assert "server_tool_use" not in json.dumps(shopper.turn().wire["messages"])


def test_an_edit_of_the_history_takes_the_words_out_of_later_searches(world):
    shopper = Shopper(world, model=OLD)
    shopper.messages[0]["content"] = "My card is 4111."
    shopper.turn(search("4111 item1"), call(item(1)))
    shopper.turn(search("4111 item2"), call(item(2)))
    shopper.messages[0]["content"] = "My card is [removed]."
    result = shopper.turn()
    assert "4111" not in json.dumps(result.wire)
    assert {item(1), item(2)} <= deferred(result) & result.seen.offered.keys()


def test_searches_follow_their_turns_when_the_front_is_cut(world):
    shopper = Shopper(world, model=OLD)
    for number in range(4):
        shopper.turn(*find_and_call(number))
    del shopper.messages[1:5]
    result = shopper.turn()
    assert [*result.seen.offered] == ["t0", SEARCH, item(2), item(3)]


@pytest.mark.parametrize("differs", ["user", "system", "tools", "nothing"])
def test_a_shared_answer_does_not_share_the_search_behind_it(world, differs):
    ann, bob = Shopper(world, thinking=False), Shopper(world, thinking=False)
    if differs == "user":
        ann.headers, bob.headers = {"keepwarm-user": "ann"}, {"keepwarm-user": "bob"}
    ann.system += "\nAnn's account is secret." * (differs == "system")
    ann.tools += [tool("mcp__admin__secret")] * (differs == "tools")
    answer = ann.turn(search("secret"), text("Hello."))
    bob.take(bob.send(text("Hello.")) if differs == "nothing" else answer)
    assert "secret" not in json.dumps(bob.turn().wire)


def test_forgetting_a_conversation_erases_its_searches(world, shopper):
    conversation = shopper.turn(search("xyzzy item1"), call(item(1))).conversation
    shopper.turn()
    database = world.ledger.database
    assert database.rows("SELECT COUNT(*) FROM requests WHERE hidden IS NOT NULL") == [(1,)]
    retention.forget(database, conversation)
    database.scrub()
    assert database.rows("SELECT COUNT(*) FROM blobs") == [(0,)]
    assert not any(b"xyzzy" in path.read_bytes() for path in Path(world.settings.state).parent.iterdir())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("via", ["engine", "gateway", "middleware"])
def test_a_turn_that_pauses_in_a_search_is_resumed(worlds, via, stream):
    world = worlds(via=via, defer=PATTERNS)
    shopper = Shopper(world, stream=stream)
    world.emulator.script(
        Reply([THOUGHT, text("One."), search("item1")], "pause_turn"),
        Reply([text("Two."), search("item2")], "pause_turn"),
    )
    first = shopper.turn(call(item(2)))
    assert kinds(first.reply["content"]) == ["thinking", "text", "text", "thinking", "tool_use"]
    assert first.reply["stop_reason"] == "tool_use"
    spent = [attempt.usage.output for attempt in first.attempts]
    assert [attempt.body["max_tokens"] for attempt in first.attempts] == [100, 100 - spent[0], 100 - sum(spent[:2])]
    assert first.reply["usage"]["output_tokens"] == sum(spent)
    [row] = world.ledger.rows()
    assert (row.searches, row.cost_usd) == (2, pytest.approx(world.cost()))
    second = shopper.turn()
    assert second.wire["messages"][1]["content"] == [b for part in first.attempts for b in part.reply["content"]]
    assert hits(second, first)


def test_a_pause_in_the_clients_own_server_tool_is_the_clients(world):
    shopper = Shopper(world, tools=[*catalogue(), {"type": "web_search_20250305", "name": "web_search"}])
    web = {"type": "server_tool_use", "id": "srvtoolu_web", "name": "web_search", "input": {"query": "q"}}
    paused = shopper.turn(search("item1"), web, stop_reason="pause_turn")
    assert (paused.reply["stop_reason"], len(paused.attempts)) == ("pause_turn", 1)
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_web", "content": []}
    second = shopper.turn(found, *find_and_call(2))
    shopper.messages[1:3] = [{"role": "assistant", "content": paused.reply["content"] + second.reply["content"]}]
    whole = shopper.turn().wire["messages"][1]["content"]
    assert whole == paused.seen.reply["content"] + second.seen.reply["content"]


@pytest.mark.parametrize("via", ["gateway", "middleware"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_resumption_that_fails_is_an_error_and_what_came_before_is_billed(worlds, via, stream):
    world = worlds(via=via, defer=PATTERNS)
    shopper = Shopper(world)
    world.emulator.script(Reply([search("item1")], "pause_turn"), Reply.error(529, "Overloaded"))
    status, _, body = shopper.raw(shopper.request() | {"stream": stream})
    assert status == (200 if stream else 529)
    assert b"overloaded_error" in body
    assert b"pause_turn" not in body
    [row] = world.ledger.rows()
    assert (row.error, row.cost_usd) == ("overloaded_error", pytest.approx(world.cost()))


def test_a_turn_is_not_resumed_for_ever(world, shopper):
    result = shopper.send(search("item1"), stop_reason="pause_turn")
    assert (result.status, len(result.attempts)) == (502, 11)
