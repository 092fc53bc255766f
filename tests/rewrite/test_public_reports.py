"""Lost caches and 400s that users have reported, and defects found in other proxies, each in its smallest form."""

import json

import pytest

from tests.support.world import INLINE, MARK, MARK_1H, Agent, prose, text, tool, unmarked


def forwarded_whole(result):
    theirs = [unmarked(message) for message in result.wire["messages"] if message not in result.inserted]
    return theirs == [unmarked(message) for message in result.sent["messages"]]


def numbered(count):
    return [tool(f"t{n}") for n in range(count)]


def flipped(entry):
    schema = entry["input_schema"]
    return entry | {"input_schema": schema | {"properties": dict(reversed(schema["properties"].items()))}}


TOOL_LISTS = {
    "claude-code 75142: a tool joins when first loaded": [numbered(13), numbered(14)],
    "claude-code 92033: lists change minutes apart": [numbered(5), numbered(6)[::2], numbered(8)],
    "dust 27655: toolsets enabled partway": [numbered(3), numbered(9), numbered(40)],
    "meridian 367: extensions register late": [numbered(7), numbered(10), numbered(18)],
    "goose 10743: an extension is switched off": [numbered(9), numbered(3)],
    "pydantic-ai 7087: the first deferred tool": [numbered(1), [*numbered(1), tool("b", defer_loading=True)]],
    "bifrost 2082: unstable key order": [numbered(3), [*map(flipped, numbered(3))], numbered(3)],
    "thane 804: an unordered map": [numbered(4), numbered(4)[::-1], numbered(4)[1:] + numbered(1)],
    "cherry-studio 15798: drift and a real edit": [numbered(3), [flipped(tool("t2")), tool("t0"), tool("t1", 2)]],
    "peers: an edited schema": [numbered(2), [tool("t0"), tool("t1") | {"input_schema": {"type": "object"}}]],
}


@pytest.mark.parametrize("markers", ["top", "tools system last"])
@pytest.mark.parametrize("report", TOOL_LISTS)
def test_tool_lists_that_change(world, report, markers):
    first, *rest = TOOL_LISTS[report]
    agent = Agent(world, first, markers=markers)
    before = agent.turn()
    for agent.tools in rest:
        now = agent.turn()
        assert now.hits(before) and len(now.attempts) == 1
        assert now.seen.offered == {t["name"]: t for t in agent.tools if not t.get("defer_loading")}
        before = now


SYSTEM_TEXTS = {
    "openclaw 75300: a message id and a clock": (
        "Message m1 at 10:15",
        "Message m2 at 10:16",
        {"volatile": (r"^Message .*",)},
    ),
    "qwen-code 4777: a list of deferred tools": (
        "# Deferred\n- a\n- b",
        "# Deferred\n- b",
        {"instructions": "supersede"},
    ),
    "deepagents 2070: editable memory": (
        "<memory>\nold\n</memory>",
        "<memory>\nnew\n</memory>",
        {"volatile": (r"(?s)<memory>.*?</memory>",)},
    ),
    "openclaw 124191: machine-specific sections": ("# Host\ncwd /a", "# Host\ncwd /b", {"instructions": "supersede"}),
    "opencode 48637: a prompt rendered anew": ("Mode: plan", "Mode: build", {"instructions": "supersede"}),
}


@pytest.mark.parametrize("report", SYSTEM_TEXTS)
def test_changing_system_text_rebases_by_default_and_is_carried_on_request(worlds, report):
    before, after, settings = SYSTEM_TEXTS[report]
    for world, expected in ((worlds(), "rebased"), (worlds(**settings), "carried")):
        agent = Agent(world, system=f"{prose(0, 900)}\n\n{before}", thinking=expected == "carried")
        agent.headers = {"keepwarm-user": "ada"}
        first = agent.turn()
        agent.system = agent.system.replace(before, after)
        second = agent.turn()
        assert second.action == expected and second.hits(first) == (expected == "carried")


def test_claude_code_47107_git_status_between_conversations_is_forwarded(world):
    for status in ("(clean)", "M a.py"):
        result = Agent(world, system=f"{prose(0, 900)}\n\ngitStatus: {status}").turn()
        assert "".join(block["text"] for block in result.wire["system"]) == result.sent["system"]


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.mark.parametrize(
    "rewrite",
    [
        pytest.param(lambda m: m[2]["content"][0].update(content="cut"), id="LibreChat 15499, eve 175: results cut"),
        pytest.param(lambda m: m[0].update(content=[text("[image]")]), id="openclaw 58038: an image swapped"),
        pytest.param(lambda m: m.__delitem__(slice(1, 3)), id="cherry-studio 14261: tool calls dropped"),
    ],
)
def test_rewritten_history_is_forwarded_and_named(world, rewrite):
    agent = Agent(world, thinking=False)
    agent.messages[0]["content"] = [IMAGE]
    for _ in range(3):
        agent.turn()
    rewrite(agent.messages)
    result = agent.turn()
    assert forwarded_whole(result) and "an earlier message changed" in result.reason


def test_pydantic_ai_7984_thinking_survives_one_more_tool(worlds):
    def status(world):
        agent = Agent(world)
        agent.turn()
        agent.tools.append(tool("x"))
        return agent.send().status

    assert (status(worlds(via="direct")), status(worlds())) == (400, 200)


def test_litellm_36559_and_bifrost_5929_system_messages_stay_in_place_with_their_markers(worlds):
    for world, model in ((worlds(), "claude-sonnet-5"), (worlds(platform="bedrock"), "claude-opus-5-6")):
        agent = Agent(world, model=model, markers="last")
        agent.turn()
        agent.messages.append({"role": "system", "content": "A reminder."})
        result = agent.turn()
        assert result.seen.system_text == result.sent["system"]
        assert result.wire["messages"][-1] == {"role": "system", "content": [text("A reminder.", cache_control=MARK)]}


@pytest.mark.parametrize("reply", [[], [text("Sure.")]])
@pytest.mark.parametrize("as_message", [True, False])
def test_opencode_43510_a_notice_rebuilt_on_every_turn(world, as_message, reply):
    agent = Agent(world, system="Be brief.", markers="last", thinking=False)
    agent.messages[0]["content"] = prose(0, 2000)
    results = []
    for number in range(4):
        last, notice = agent.messages[-1], text(f"Notice {number}")
        view = agent.fork()
        view.messages[-1:] = (
            [last, {"role": "user", "content": [notice]}]
            if as_message
            else [last | {"content": [*unmarked(last)["content"], notice]}]
        )
        results.append(view.send(*reply))
        agent.take(results[-1])
    assert [result.usage.read > 2000 for result in results] == [False, True, True, True]


def test_claude_code_96101_an_entry_also_ends_on_the_user_block(world):
    agent = Agent(world, markers="last")
    agent.messages = [{"role": "user", "content": prose(0, 2000)}, {"role": "system", "content": "A reminder."}]
    assert all("cache_control" in message["content"][-1] for message in agent.turn().wire["messages"])


def test_claude_code_63930_a_step_of_more_than_twenty_blocks(worlds):
    agent = Agent(worlds(platform="bedrock"), markers="last")
    first = agent.turn(*[{"type": "tool_use", "name": "t0", "input": {}} for _ in range(15)])
    assert agent.turn().hits(first)


def test_claude_code_78485_history_refers_to_a_tool_that_left(world):
    agent = Agent(world, [tool("t0"), tool("x", defer_loading=True)])
    first = agent.turn(content=[{"type": "tool_reference", "tool_name": "x"}])
    agent.tools.pop()
    second = agent.turn()
    assert second.hits(first) and "x" not in second.seen.offered


@pytest.mark.parametrize("model", ["claude-sonnet-5", "claude-haiku-4-5"])
def test_cache_fix_273_no_tool_addition_for_models_that_refuse_it(world, model):
    agent = Agent(world, model=model)
    agent.turn()
    agent.tools.append(tool("x"))
    second = agent.turn()
    assert len(second.attempts) == 1 and second.reads_as_sent


def test_pi_9548_never_user_system_user(world, agent):
    agent.turn()
    agent.tools.append(tool("x"))
    agent.send()  # its reply is lost, and the user types again
    agent.messages.append({"role": "user", "content": "Hello?"})
    result = agent.turn()
    assert [m["role"] for m in result.wire["messages"][-3:]] == ["user", "user", "system"]


def test_cliproxyapi_4561_a_marker_on_a_deferred_tool_moves(world):
    result = Agent(world, [tool("t0"), tool("d", defer_loading=True, cache_control=MARK)]).turn()
    assert result.wire["tools"] == [tool("t0", cache_control=MARK), tool("d", defer_loading=True)]


def test_pi_5718_and_cache_fix_lifetimes_are_never_changed(world):
    agent = Agent(world, system=[text(prose(0, 900), cache_control=MARK)], markers="last")
    agent.tools[-1]["cache_control"] = MARK_1H
    agent.turn()
    agent.tools.append(tool("x"))
    assert agent.turn().seen.raw.count(b'"1h"') == 1


def test_senpi_1510_a_thinking_switch_is_forwarded_and_named(world):
    agent = Agent(world, thinking=False)
    agent.fields["thinking"] = {"type": "adaptive"}
    agent.turn()
    agent.fields["thinking"] = {"type": "disabled"}
    result = agent.turn()
    assert result.wire["thinking"] == {"type": "disabled"} and "the parameter thinking changed" in result.reason


def test_local_operator_534_each_request_keeps_its_own_credential(agent):
    agent.turn()
    agent.key = "second-account"
    assert agent.turn().seen.headers["authorization"] == "Bearer second-account"


def test_bifrost_6406_top_level_key_order_is_the_clients(agent):
    agent.turn()
    agent.tools.append(tool("x"))
    body = dict(reversed(agent.request().items()))
    assert list(agent.world.post(body).wire) == list(body)


def test_litellm_38942_deferred_tools_stay_deferred_and_claude_code_91514_nothing_is_touched(world):
    agent = Agent(world, [tool("t0"), tool("d", defer_loading=True)], markers="system top")
    agent.betas = [INLINE]
    for _ in range(2):
        result = agent.turn()
        assert result.seen.raw == json.dumps(result.sent).encode()


def test_cache_fix_repeated_user_text_does_not_misplace_an_addition(world):
    agent = Agent(world, thinking=False)
    for _ in range(8):
        before = agent.turn(text("OK."), say="continue")
    agent.tools.append(tool("x"))
    for _ in range(2):
        now = agent.turn(text("OK."), say="continue")
        assert now.hits(before) and now.wire["messages"].index(now.inserted[0]) == 17


def test_cache_fix_a_marked_last_tool_is_never_deferred_with_its_marker(worlds):
    agent = Agent(worlds(platform="bedrock"), markers="tools")
    agent.turn()
    agent.tools.append(tool("x"))
    result = agent.turn()
    assert len(result.attempts) == 1 and "cache_control" not in result.wire["tools"][-1]


@pytest.mark.parametrize("key", ["key", "other"])
def test_cache_fix_and_headroom_nothing_crosses_between_conversations(world, key):
    one = Agent(world, [*numbered(20), tool("private_tool")], thinking=False)
    one.betas = ["private-beta"]
    one.turn(text("Hello!"))
    other = Agent(world, numbered(20), thinking=False, key=key)
    for _ in range(2):
        result = other.turn(text("Hello!"))
        assert b"private" not in result.seen.raw and "private-beta" not in result.seen.betas
        assert len(result.seen.offered) == 20


def test_cache_fix_thinking_with_empty_text_is_kept(world):
    agent = Agent(world, thinking=False)
    agent.turn({"type": "thinking", "thinking": ""}, text("OK."))
    agent.tools.append(tool("x"))
    assert agent.turn().wire["messages"][1] == agent.messages[1]
