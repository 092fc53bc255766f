import json

from tests.emulator.talk import CLEAR_AT, HI, INLINE, Talk, assistant, remove, system, text, user


def test_adjacent_text_blocks_are_joined_with_nothing():
    prompt = [text("x-anthropic-billing-header: 1"), text("limit is 50"), text("2 orders")]
    entry = Talk().send(user("a", "b\n", "c"), system("d", remove("a"), "e", "f"), system=prompt)
    assert entry.system_text == "limit is 502 orders"
    assert entry.passages == [(0, "user", "ab\nc"), (1, "system", "d"), (1, "system", "ef")]


def test_what_the_model_does_not_see_is_left_out():
    messages = [HI, system("Once.", clear_at="next_user_message"), assistant("Yes."), user("more")]
    talk = Talk()
    assert talk.send(*messages[:2], betas=[INLINE, CLEAR_AT]).passages[-1].text == "Once."
    assert [one.text for one in talk.send(*messages, betas=[INLINE, CLEAR_AT]).passages] == ["hi", "Yes.", "more"]
    assert talk.send(HI, system("Ignored."), model="claude-sonnet-5").passages == [(0, "user", "hi")]


def test_the_log_over_http_has_the_text_too():
    talk = Talk()
    talk.send(system="Be brief.")
    (entry,) = json.loads(talk.handle("GET", "/_emulator/requests", {}, b"").body)
    assert (entry["system_text"], entry["passages"]) == ("Be brief.", [[0, "user", "hi"]])
