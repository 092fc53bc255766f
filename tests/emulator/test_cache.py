import pytest

from keepwarm.api.prompt import render
from keepwarm.settings import load_profiles
from tests.emulator.talk import (
    BINDING,
    CLEAR_AT,
    EFFORT,
    HI,
    HOUR,
    INLINE,
    LONG,
    MARK,
    TOOLS,
    Talk,
    add,
    assistant,
    define,
    echo,
    loads,
    remove,
    result,
    system,
    text,
    tool,
    use,
    user,
)

GOES_ON = [HI, assistant("yes"), user("go on")]
IMAGE = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}


def test_positions_name_their_blocks_and_markers():
    request = {"tools": TOOLS, "system": [text(LONG, HOUR)], "messages": [HI], "cache_control": MARK}
    prompt = render(request, [], load_profiles().get("claude-opus-5-6"))
    assert [(p.path, p.segment, p.ttl) for p in prompt.positions] == [
        ("tools.0", "tools", None),
        ("system.0", "system", "1h"),
        ("messages.0.content.0", "messages", "5m"),
    ]


def test_each_request_reads_what_the_last_one_cached():
    talk = Talk()
    first, second = talk.send().usage, talk.send(*GOES_ON).usage
    assert (first.read, first.input) == (0, 3)
    assert second.read == first.written
    assert 0 < second.written < 50


def test_nothing_is_cached_without_a_marker_or_below_the_minimum():
    talk = Talk()
    assert talk.send(cache_control=None).usage.cached == 0
    assert talk.send(system="short", tools=None).usage.cached == 0
    assert talk.send(model="claude-haiku-4-5").usage.cached == 0
    assert talk.send().usage.read == 0


@pytest.mark.parametrize(("marker", "lifetime"), [(MARK, 300), (HOUR, 3600)])
def test_an_entry_lives_from_its_last_use(marker, lifetime):
    talk = Talk()
    talk.send(cache_control=marker)
    for wait, hits in [(lifetime - 1, True), (lifetime - 1, True), (lifetime, False)]:
        talk.advance(wait)
        assert bool(talk.send(cache_control=marker).usage.read) is hits


def test_a_read_keeps_earlier_entries_alive():
    talk = Talk()
    talk.send()
    for _ in range(3):
        talk.send(*GOES_ON)
        talk.advance(200)
    assert talk.send().usage.written == 0


def test_mixed_lifetimes_split_the_write():
    usage = Talk().send(user(LONG), system=[text(LONG, HOUR)]).usage
    assert usage.write_1h > 1000 < usage.write_5m


def test_a_longer_lifetime_rewrites_the_prefix_unless_it_sits_on_the_entry():
    talk = Talk()
    talk.send()
    assert talk.send(cache_control=HOUR).usage.written == 0
    assert talk.send(*GOES_ON, cache_control=HOUR).usage.read == 0
    talk.advance(301)
    assert talk.send(cache_control=HOUR).usage.read == 0


@pytest.mark.parametrize(("blocks", "hits"), [(19, True), (20, False)])
def test_lookback(blocks, hits):
    talk = Talk()
    talk.send()
    assert bool(talk.send(HI, system(*[define(tool(f"t{n}")) for n in range(blocks)])).usage.read) is hits


@pytest.mark.parametrize(("platform", "hits"), [("anthropic", True), ("bedrock", False)])
def test_runs_of_tool_calls_are_one_position(platform, hits):
    talk = Talk(platform)
    talk.send()
    wide = [HI, assistant(*map(use, range(30))), user(*map(result, range(30)))]
    assert bool(talk.send(*wide).usage.read) is hits


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ({"model": "claude-sonnet-5-6"}, 0),
        ({"key": "another"}, 0),
        ({"betas": []}, 0),
        ({"thinking": {"type": "adaptive"}}, 0),
        ({"output_config": {"effort": "low"}}, 0),
        ({"tools": [tool("a", description=LONG, cache_control=MARK)]}, 0),
        ({"speed": "fast"}, 1),
        ({"system": [text(LONG + "!", MARK)]}, 1),
        ({"more_tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 1),
        ({"tool_choice": {"type": "none"}}, 2),
        ({"messages": [HI, assistant("yes"), user(IMAGE)]}, 2),
        ({"tool_choice": {"type": "auto"}, "metadata": {"user_id": "u"}, "max_tokens": 7}, 3),
        ({"betas": [BINDING, INLINE], "output_config": {"effort": "medium"}}, 3),
        ({"more_tools": [tool("z", defer_loading=True)]}, 3),
        ({"messages": [{"role": "user", "content": "hi"}]}, 3),
        ({"system": [text("x-anthropic-billing-header: cch=1"), text(LONG, MARK)]}, 3),
    ],
)
def test_what_a_change_keeps(change, kept):
    """`kept` counts the segments that are read: tools, system, messages."""
    talk, change = Talk(), dict(change)
    tools = [tool("a", description=LONG, cache_control=MARK), TOOLS[1]]
    base = {"model": "claude-opus-5-5", "tools": tools, "system": [text(LONG, MARK)]}
    talk.send(**base)
    ends = [0, *(p.tokens for p in render(talk.requests[0].body, [], talk.profiles.get(base["model"])).positions)]
    base["tools"] = tools + change.pop("more_tools", [])
    assert talk.send(*change.pop("messages", [HI]), **base | change).usage.read == ends[kept]


def test_a_deferred_tool_may_sit_anywhere_until_it_is_loaded():
    talk = Talk()
    talk.send()
    edited = [tool("later", defer_loading=True, description="New."), tool("a")]
    assert talk.send(tools=edited).usage.written == 0
    talk.send(HI, *loads("later"))
    assert talk.send(HI, *loads("later"), tools=edited).usage.written > 0


def test_key_order_counts_only_inside_schemas_and_inputs():
    def written(first, second):
        talk = Talk()
        talk.send(HI, assistant(first), user(result(1)))
        return talk.send(HI, assistant(second), user(result(1, [text("ok")]))).usage.written

    assert written(use(1, x=1, y=2), dict(reversed(use(1, x=1, y=2).items()))) == 0
    assert written(use(1, x=1, y=2), use(1, y=2, x=1)) > 0
    assert written(use(1, cache_control=MARK), use(1, cache_control=HOUR)) > 0


def test_a_property_called_cache_control_is_data():
    tools = [tool(f"t{n}", input_schema={"type": "object", "properties": {"cache_control": MARK}}) for n in range(5)]
    entry = Talk().send(tools=tools, cache_control=None)
    assert entry.usage.cached == 0
    assert list(entry.offered.values()) == tools


@pytest.mark.parametrize("block", [define(tool("b")), add("later"), remove("a"), "Be brief."])
def test_a_system_message_keeps_the_cache_unless_the_rules_say_otherwise(block):
    forgetful = Talk(tool_changes_keep_cache=False, system_messages_keep_cache=False)
    for talk, hits in [(Talk(), True), (forgetful, False)]:
        talk.send()
        assert bool(talk.send(*GOES_ON, system(block)).usage.read) is hits


@pytest.mark.parametrize("preamble", [True, False])
def test_the_first_deferred_tool_or_tool_change_moves_the_prefix(preamble):
    for messages, tools in [([HI], TOOLS), ([HI, system(define(tool("b")))], TOOLS[:1])]:
        talk = Talk(deferred_preamble=preamble)
        talk.send(tools=TOOLS[:1])
        assert bool(talk.send(*messages, tools=tools).usage.read) is not preamble


def test_the_first_tool_of_all_costs_a_miss():
    talk = Talk(deferred_preamble=False)
    talk.send(tools=None)
    assert talk.send(HI, system(define(tool("b"))), tools=None).usage.read == 0


def test_a_turn_scoped_message_is_never_cached_and_is_free_once_cleared():
    talk, note = Talk(), system(LONG, clear_at="next_user_message")
    first = talk.send(HI, note, betas=[CLEAR_AT]).usage
    second = talk.send(HI, note, *GOES_ON[1:], betas=[CLEAR_AT]).usage
    assert first.input > 1000
    assert second.read == first.written
    assert second.prompt < first.prompt


def test_effort_directives():
    talk, low = Talk(), system(output_config={"effort": "low"})
    fields = {"betas": [EFFORT], "output_config": {"effort": "high"}}
    assert talk.send(**fields).effort == "high"
    entry = talk.send(*GOES_ON, low, **fields)
    assert (entry.effort, bool(entry.usage.read)) == ("low", True)
    loop = [HI, assistant(use(1)), user(result(1)), low]
    assert talk.send(*loop, **fields).effort == "high"
    assert talk.send(*loop, *GOES_ON[1:], **fields).effort == "low"
    assert talk.send(low, HI, **fields).effort == "low"


@pytest.mark.parametrize(("model", "keeps"), [("claude-sonnet-4-6", True), ("claude-sonnet-4-5", False)])
def test_older_models_strip_earlier_thinking(model, keeps):
    talk, fields = Talk(), {"model": model, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    history = [HI, assistant(talk.send(**fields).reply["content"][0], use(1)), user(result(1))]
    before = talk.send(*history, **fields)
    assert (talk.send(*history, echo(before), HI, **fields).usage.read == before.usage.cached) is keeps


def test_cleared_tool_results_lose_the_cache_from_there():
    talk = Talk()
    edit = {"type": "clear_tool_uses_20250919", "trigger": {"type": "tool_uses", "value": 1}}
    fields = {"context_management": {"edits": [edit | {"keep": {"type": "tool_uses", "value": 1}}]}}
    history = [HI, assistant(use(1)), user(result(1, LONG))]
    start = talk.send(**fields).usage
    talk.send(*history, **fields)
    entry = talk.send(*history, assistant(use(2)), user(result(2)), **fields)
    assert entry.usage.read == start.cached
    assert entry.reply["context_management"]["applied_edits"][0]["cleared_tool_uses"] == 1


def test_counting_matches_the_bill_and_leaves_the_cache_alone():
    talk = Talk()
    talk.send(path="/v1/messages/count_tokens", max_tokens=None)
    counted = talk.response.json()["input_tokens"]
    usage = talk.send().usage
    assert (usage.prompt, usage.read) == (counted, 0)
