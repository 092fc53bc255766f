"""A reader that remembers a conversation's opening must read each body as a fresh reader does."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from keepwarm.api.codec import encode, hide_surrogates, joined, restore_surrogates
from keepwarm.api.markers import message_markers
from keepwarm.api.request import Reader, Unreadable
from keepwarm.api.writing import Rewrite, write

STYLES = [{"separators": (",", ":")}, {}, {"indent": 1}]
MARKER = {"cache_control": {"type": "ephemeral"}}


def message(number, text="x" * 5000, **more):
    return {"role": ("user", "assistant")[number % 2], "content": [{"type": "text", "text": f"{number}{text}", **more}]}


def conversation(count):
    return [message(number, **(MARKER if number == 2 else {})) for number in range(count)]


def body(messages, style=STYLES[0], **before):
    return json.dumps({**before, "model": "m", "messages": messages, "system": "Rules."}, **style).encode()


def facts(request):
    sources = [bytes(request.history[index]) for index in range(len(request.messages))]
    whole = json.loads(restore_surrogates(encode(request.fields)))
    sums = bytes(request.digests), bytes(request.keys), request.outlines
    return request.messages, sums, request.notable, request.end, request.system, sources, whole


def knowing(count, style=STYLES[0]):
    (reader := Reader()).read(body(conversation(count), style))
    return reader


@pytest.mark.parametrize("style", STYLES[:2])
def test_a_growing_conversation_is_split_only_at_its_end(style):
    reader = knowing(30, style)
    for count in range(32, 80, 2):
        request = reader.read(body(conversation(count), style))
        assert (len(request.messages), len(request.history.rest) <= 16) == (count, True)


@pytest.mark.parametrize("style", STYLES[:2])
def test_a_known_opening_is_written_without_a_copy_and_half_characters_survive(style):
    messages, said = [*conversation(32), message(32, "cut at \ud83d")], {"role": "system", "content": "\udc00"}
    request = knowing(30, style).read(body(messages, style))
    insertions = [(at, hide_surrogates(json.dumps(said).encode())) for at in (1, 9, 33)]
    rewrite = Rewrite(
        (), request.system, None, message_markers(request), insertions, frozenset(), None, [], frozenset(), ()
    )
    pieces = write(request, rewrite)
    assert json.loads(joined(pieces))["messages"] == [messages[0], said, *messages[1:9], said, *messages[9:], said]
    assert sum(isinstance(piece, memoryview) and piece.obj is request.body for piece in pieces) == 3


def test_one_credentials_opening_is_not_anothers():
    assert len(knowing(30).read(body(conversation(32)), seed=1).history.rest) == 32


EDITS = st.sampled_from(["grow", "grow", "rewind", "reword", "mark", "surrogate", "nest"])


@given(st.sampled_from(STYLES), st.lists(st.tuples(EDITS, st.integers(0, 60)), min_size=1, max_size=6))
def test_any_edit_reads_as_it_would_afresh(style, edits):
    reader, messages = knowing(30, style), conversation(30)
    for edit, number in edits:
        at, before = number % len(messages), {}
        match edit:
            case "grow":
                messages += conversation(len(messages) + number % 12)[len(messages) :]
            case "rewind":
                del messages[at + 1 :]
            case "reword":
                messages[at] = message(at, "y" * 5000)
            case "mark":
                messages[at] = message(at, **MARKER)
            case "surrogate":
                messages[at] = message(at, "\ud83d")
            case "nest":
                before = {"metadata": {"messages": conversation(30)}}
        sent = body(messages, style, **before)
        assert facts(request := reader.read(sent)) == facts(Reader().read(sent))
        assert facts(request)[-1] == json.loads(sent)


def test_the_last_of_two_lists_of_messages_counts():
    sent = body(conversation(32))[:-1] + b',"messages":[%b]}' % encode(message(0, "other"))
    assert facts(knowing(30).read(sent))[-1]["messages"] == [message(0, "other")]


@pytest.mark.parametrize("ending", [b",]}", b",", b",7]}", b",{]}"])
def test_what_follows_a_known_opening_is_still_checked(ending):
    with pytest.raises(Unreadable):
        knowing(30).read(b'{"model":"m","messages":' + encode(conversation(24))[:-1] + ending)


@given(
    st.dictionaries(st.integers(0, 31), st.sampled_from([None, "new"])),
    st.lists(st.integers(0, 32), max_size=5).map(sorted),
)
def test_splicing_is_editing_the_list(replaced, places):
    messages = conversation(32)
    history = knowing(30).read(body(messages)).history
    expected = []
    for index, each in enumerate([*messages, None]):
        expected += [order for order, at in enumerate(places) if at == index]
        expected += filter(None, [replaced.get(index, each)])
    raws = {index: value and Raw(encode(value)) for index, value in replaced.items()}
    inserted = [(at, Raw(encode(order))) for order, at in enumerate(places)]
    assert json.loads(b"[%b]" % b",".join(history.stretches(raws, inserted))) == expected
    assert json.loads(encode(history.spliced(raws))) == [each for each in expected if not isinstance(each, int)]
