import pytest

from keepwarm.emulator import Reply
from tests.emulator.talk import (
    BINDING,
    COMPACT,
    HI,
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

BOUND = "The block is bound to a different conversation"


def thought(talk, turns=3, start=(HI,), **fields):
    """A history in which every assistant turn opens with thinking."""
    messages = list(start)
    for number in range(turns):
        talk.script(Reply.text("Yes.", thinking=f"Step {number}."))
        messages += [echo(talk.send(*messages, **fields)), user("more")]
    return messages


def without_thinking(messages, *indexes):
    return [assistant(*m["content"][1:]) if i in indexes else m for i, m in enumerate(messages)]


@pytest.mark.parametrize(
    ("fields", "valid"),
    [
        ({"system": LONG + "!"}, False),
        ({"tools": [*TOOLS, tool("b")]}, False),
        ({"tools": TOOLS[:1]}, True),
        ({"tools": [tool("a", strict=False, defer_loading=False, input_examples=[], type="custom")]}, True),
        ({"tools": [tool("a", strict=True)]}, False),
        ({"tools": [tool("a"), tool("later")]}, False),
        ({"system": [text(" \n"), text(f"\n{LONG.strip()}\n\n")]}, True),
        ({"system": [text(LONG[:37]), text(LONG[37:])]}, False),
        ({"system": LONG.replace(" ", "  ", 1)}, False),
        ({"tools": [*TOOLS, tool("b", defer_loading=True)]}, True),
        ({"tools": [dict(reversed(TOOLS[0].items())), TOOLS[1]]}, True),
        ({"system": [text("x-anthropic-billing-header: 1"), text(LONG, MARK)]}, True),
        ({"model": "claude-sonnet-5-6", "betas": [], "output_config": {"effort": "low"}}, True),
        ({"model": "claude-opus-5", "system": "Other."}, True),
    ],
)
def test_what_a_signature_covers_even_after_a_restart(fields, valid):
    entry = Talk().send(*thought(Talk()), **fields)
    assert entry.error is None if valid else BOUND in entry.error


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([tool("a"), tool("b")], [tool("b"), tool("a")]),
        ([tool("a", description="")], [tool("a", description=None)]),
        ([tool("a")], [tool("a"), tool("first", defer_loading=True)]),
    ],
)
def test_some_changes_of_tools_lose_the_cache_and_keep_the_thinking(before, after):
    talk = Talk()
    entry = talk.send(*thought(talk, tools=before), tools=after)
    assert (entry.error, entry.usage.read) == (None, 0)


def test_the_first_deferred_tool_can_be_made_to_count():
    talk = Talk(preamble_binds_thinking=True)
    assert BOUND in talk.send(*thought(talk, tools=TOOLS[:1])).error


def test_white_space_around_the_text_of_messages_is_not_signed():
    talk = Talk()
    later = thought(talk, 1, [user("a b"), assistant(use(1)), user(result(1, "ok"))])[3:]
    padded = [user(" a b\n", "\n"), assistant(use(1)), user(result(1, [text("ok\n"), text(" ")]))]
    assert talk.send(*padded, *later).error is None
    assert BOUND in talk.send(user("a ", "b"), *padded[1:], *later).error


@pytest.mark.parametrize("naming", [loads("later"), [system(add("later"))], [system(remove("later"))]])
def test_a_deferred_tool_is_signed_once_it_is_named(naming):
    talk = Talk()
    messages = thought(talk, 1, [HI, *naming])
    assert talk.send(*messages, tools=[TOOLS[0], TOOLS[1] | {"strict": False}]).error is None
    assert BOUND in talk.send(*messages, tools=[TOOLS[0], TOOLS[1] | {"description": "Other."}]).error


def test_history_may_only_grow():
    talk = Talk()
    messages = thought(talk)
    assert talk.send(*messages, system(remove("a"))).status == 200
    assert BOUND in talk.send(user("hello"), *messages[1:]).error
    inserted = talk.send(*messages[:3], system("Note."), *messages[3:])
    assert inserted.error.startswith("messages.3.content.0: Invalid `signature` in `thinking` block. " + BOUND)


@pytest.mark.parametrize(("omitted", "valid"), [((1,), True), ((5,), True), ((1, 3, 5), True), ((3,), False)])
def test_the_run_must_be_unbroken(omitted, valid):
    talk = Talk()
    assert (talk.send(*without_thinking(thought(talk), *omitted)).status == 200) is valid


def test_omitted_thinking_cannot_come_back():
    talk = Talk()
    whole = thought(talk, 1)
    later = thought(talk, 1, without_thinking(whole, 1))
    assert talk.send(*later).status == 200
    assert BOUND in talk.send(*whole, *later[3:]).error


def test_tampering():
    talk = Talk()
    _, turn, more = thought(talk, 1)
    block, answer = turn["content"]
    assert "cannot be modified" in talk.send(HI, assistant(block | {"thinking": "Other."}, answer), more).error
    forged = [HI, assistant(block | {"signature": "é"}, answer), more]
    assert talk.send(*forged).error == "messages.1.content.0: Invalid `signature` in `thinking` block"
    assert Talk(accepts_foreign_signatures=True).send(*forged).status == 200


def test_drop_block_is_unbilled_and_later_thinking_holds():
    talk = Talk()
    dropping = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    fields = {"system": "Other.", "betas": [BINDING], "thinking": dropping}
    messages = thought(talk, 1)
    entry = talk.send(*messages, **fields)
    dropped = [{"type": "thinking_dropped", "path": "messages.1.content.0", "reason": "prefix_binding_mismatch"}]
    assert entry.reply["input_transformations"] == dropped
    assert entry.usage.prompt == talk.send(*without_thinking(messages, 1), **fields).usage.prompt
    assert talk.send(*messages, echo(entry), HI, **fields).reply["input_transformations"] == dropped


def test_a_conditional_check_can_be_switched_off_but_not_an_enforced_one():
    talk = Talk(conditional_prefix_check=False)
    messages, fields = thought(talk, 1), {"system": "Other.", "betas": [BINDING]}
    allowed = talk.send(*messages, model="claude-opus-5-5", **fields)
    assert allowed.reply["input_transformations"][0]["type"] == "thinking_mismatch_allowed"
    asks = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "error"}}
    assert talk.send(*messages, model="claude-opus-5-5", thinking=asks, **fields).status == 400
    assert talk.send(*messages, **fields).status == 400
    assert Talk().send(*messages, model="claude-opus-5-5", **fields).status == 400


def test_compaction_carries_tool_changes_and_keeps_later_thinking():
    talk, betas = Talk(), [INLINE, COMPACT]
    old = thought(talk, 1, [HI, system(define(tool("b")), remove("a"))], betas=betas)
    kept = thought(talk, 1, old, betas=betas)[len(old) :]
    entry = talk.send(*old, betas=betas, compaction={"type": "summarize"})
    (block,) = entry.reply["content"]
    assert entry.reply["stop_reason"] == entry.reply["usage"]["iterations"][0]["type"] == "compaction"
    assert block["tool_changes"] == [define(tool("b")), remove("a")]

    after = talk.send(assistant(block), *kept, betas=betas)
    assert (after.error, list(after.offered)) == (None, ["b"])
    assert "modified" in talk.send(assistant(block | {"tool_changes": None}), HI, betas=betas).error
    assert "must come first" in talk.send(HI, assistant(block), HI, betas=betas).error


def test_a_threshold_summary_hides_what_came_before():
    talk, start = Talk(), [user(LONG), system(remove("a"))]
    talk.script(Reply([{"type": "compaction", "content": "So far."}, {"type": "thinking"}, text("Yes.")]))
    summary = echo(talk.send(*start))
    whole, trimmed = talk.send(*start, summary, HI), talk.send(summary, HI)
    assert list(whole.offered) == ["a"]
    assert trimmed.usage.read == whole.usage.cached
