import json

import pytest

from keepwarm.emulator import Reply
from tests.support.scenarios import BOUNDARY
from tests.support.world import INLINE, Agent, prose, text, tool

LONG = text(prose("reply", 60))
THREADS = ["message-threads-2026-08-12"]


def with_secret_tool_removed(agent, *reply):
    agent.tools.append(tool("secret"))
    agent.turn(*reply)
    agent.tools.pop()
    return agent.turn(*reply)


def test_a_rewind_forgets_later_insertions_and_keeps_earlier_ones(agent):
    agent.turn()
    agent.tools.append(tool("x"))
    second = agent.turn()
    earlier = agent.fork()
    agent.tools.append(tool("y"))
    agent.turn()
    again = earlier.turn()
    assert again.hits(second) and again.inserted == second.inserted and again.conversation == second.conversation


def test_past_an_edit_only_the_net_difference_is_said(world):
    agent = Agent(world, thinking=False)
    agent.turn()
    for tools in ([tool("x")], [tool("x"), tool("y")], [tool("x"), tool("z")]):
        agent.tools[3:] = tools
        agent.turn()
    agent.messages[4] = {"role": "user", "content": [agent.messages[4]["content"][0] | {"content": "shortened"}]}
    edited = agent.turn()
    said = [[block["tool"]["definition"]["name"] for block in message["content"]] for message in edited.inserted]
    assert said == [["x"], ["z"]] and edited.wire["messages"][3] == edited.inserted[0]


def test_spacing_key_order_string_content_and_the_billing_block_are_no_change(agent):
    rules = agent.system
    agent.system = [text("x-anthropic-billing-header: cch=1"), text(rules)]
    agent.turn()
    agent.tools.append(tool("x"))
    second = agent.turn()
    agent.system = [text("x-anthropic-billing-header: cch=2"), text(rules)]
    agent.messages[0] = {"content": [text("hi")], "role": "user"}
    third = agent.world.post(json.dumps(agent.request(), indent=2).encode())
    assert third.action == "unchanged" and third.hits(second)
    assert third.wire["system"] == agent.system


def test_a_client_that_stops_replaying_its_oldest_thinking_keeps_the_rest_valid(agent):
    agent.turn()
    agent.tools.append(tool("x"))
    agent.turn()
    agent.messages[1] = agent.messages[1] | {"content": agent.messages[1]["content"][1:]}
    third = agent.turn()
    assert len(third.attempts) == 1 and third.wire["messages"][3]["role"] == "system"


def test_a_short_chat_may_gain_tools_but_a_removal_rebases(world):
    agent = Agent(world, thinking=False)
    first = agent.turn(text("Hello!"))
    agent.tools.append(tool("x"))
    second = agent.turn(text("Sure."))
    assert second.action == "carried" and second.hits(first)
    agent.tools.pop()
    third = agent.turn(text("Done."))
    assert third.action == "rebased" and b'"x"' not in json.dumps([t["name"] for t in third.wire["tools"]]).encode()


def test_a_stock_reply_after_the_real_one_does_not_hide_the_parent(world):
    def ask(files, history, question):
        context = [{"role": "user", "content": files}, {"role": "assistant", "content": "Ok."}]
        messages = [*history, *context, {"role": "user", "content": question}]
        return world.post({"model": "claude-opus-5", "max_tokens": 200, "messages": messages})

    world.emulator.responder = lambda _: Reply.text(prose("a reply of some length", 60))
    first = ask("The files.", [], "Fix it.")
    history = [{"role": "user", "content": "Fix it."}, {"role": "assistant", "content": first.reply["content"]}]
    assert ask("The files, changed.", history, "And now?").conversation == first.conversation


def test_a_strong_clue_proves_the_rest_of_a_chat(world):
    agent = Agent(world, thinking=False)
    agent.turn()
    agent.turn(text("Sure."))
    agent.tools.append(tool("secret"))
    agent.turn(LONG)  # Enough follows the addition that going back to the first head would cost more.
    agent.turn(text("OK."))
    agent.tools.pop()
    assert agent.turn(text("OK.")).action == "carried"


def test_a_long_reply_given_to_two_conversations_proves_nothing(world):
    agents = [Agent(world, [tool("t0"), tool(f"secret{n}")], thinking=False) for n in range(2)]
    for agent in agents:
        agent.turn(LONG)
    agents[0].tools.pop()
    assert b"secret" not in agents[0].turn().seen.raw


def shown(result):
    return f"{result.seen.raw.decode()} {result.headers}"


@pytest.mark.parametrize("via", ["gateway", "middleware"])
@pytest.mark.parametrize("naming", ["header", "metadata"])
def test_a_named_users_short_chat_keeps_its_cache_through_removals_and_boundary_edits(worlds, via, naming):
    world = worlds(via=via)
    agents = {name: Agent(world, [tool("t0"), tool(f"of_{name}")], thinking=False) for name in ("ada", "bo")}
    last = {}
    for name, agent in agents.items():
        agent.headers = {"keepwarm-user": name} if naming == "header" else {}
        agent.fields |= {"metadata": {"user_id": name}} if naming == "metadata" else {}
        agent.system += f"\n{BOUNDARY}\nplan of_{name} one"
        last[name] = agent.turn(text("Hello!"))
    for name, agent in agents.items():
        agent.tools.pop()
        agent.system = agent.system.replace(" one", " two")
        second = agent.turn(text("Sure."))
        assert second.hits(last[name]) and second.conversation == last[name].conversation
        assert all((f"of_{other}" in shown(second)) == (other == name) for other in agents)
        assert "keepwarm-user" not in second.seen.headers


def test_people_with_the_same_greeting_whose_prompts_differ_in_a_date_stay_apart(world):
    births = ["1980-04-01", "1991-07-22"]
    agents = [Agent(world, system=f"{prose(0, 800)}\nNow: 10:15\nBorn: {born}", thinking=False) for born in births]
    firsts = [agent.turn(text("Hello!")) for agent in agents]
    for agent, first, other in zip(agents, firsts, reversed(births), strict=True):
        agent.system = agent.system.replace("10:15", "10:16")
        second = agent.turn(text("Sure."))
        assert other not in shown(second) and second.hits(first) and second.conversation == first.conversation


def test_an_answer_from_the_applications_own_cache_passes_nothing_on(world):
    a = Agent(world, [tool("t0"), tool("of_a")], thinking=False)
    a.system += f"\n{BOUNDARY}\nline of_a"
    first = a.turn(LONG)
    b = a.fork()
    b.tools[1], b.system = tool("of_b"), a.system.replace("of_a", "of_b")
    second = b.turn(text("Sure."))
    assert "of_a" not in shown(second) and second.conversation != first.conversation
    assert "of_a" not in world.ledger.conversation(second.conversation)[0].changes


def test_a_shared_history_that_two_people_continue_passes_nothing_on(world):
    a = Agent(world, [tool("t0"), tool("of_a")], thinking=False)
    a.turn()
    b = a.fork()
    own = a.turn()
    b.tools[1] = tool("of_b")
    other = b.turn()
    assert other.action == "rebased" and "of_a" not in shown(other) and other.conversation != own.conversation


def test_a_retry_is_not_another_persons_branch(agent):
    agent.turn()
    agent.tools.pop()
    agent.world.emulator.script(Reply.error(529, "Overloaded"))
    assert [agent.send().action for _ in range(3)] == ["carried"] * 3


@pytest.mark.parametrize(
    ("platform", "path"),
    [
        ("vertex", "/v1/projects/{}/locations/global/publishers/anthropic/models/claude-opus-5-6:rawPredict"),
        ("foundry", ""),
    ],
)
def test_a_new_token_for_the_account_in_the_url_changes_nothing(platform, path):
    from keepwarm.engine import Call

    def credential(token, account):
        return Call(b"", {"authorization": token}, f"https://{account}", platform, path=path.format(account)).credential

    assert credential("Bearer one", "a") == credential("Bearer two", "a") != credential("Bearer one", "b")


def test_a_refreshed_token_keeps_a_carried_removal(worlds):
    agent = Agent(worlds(platform="foundry"))
    before = with_secret_tool_removed(agent)
    agent.key = "refreshed"
    after = agent.turn()
    assert (after.conversation, after.inserted, len(after.attempts)) == (before.conversation, before.inserted, 1)
    agent.world.emulator.script(Reply.error(401, "Bad token"))
    assert agent.send().conversation is None


def test_many_conversations_with_the_same_opening_each_find_their_own(world):
    agents = [Agent(world, system=f"Canary {n}. {prose(0, 800)}", thinking=False) for n in range(40)]
    firsts = [agent.turn(text("Hello!")) for agent in agents]
    for agent, first in zip(agents, firsts, strict=True):
        agent.tools.append(tool("x"))
        second = agent.turn()
        assert second.hits(first) and second.conversation == first.conversation


def test_another_key_inherits_only_what_it_declares_itself(agent):
    first = agent.turn()
    agent.tools.append(tool("x"))
    agent.turn()
    other = agent.fork()
    other.key = "other"
    inherited = other.turn()
    assert len(inherited.attempts) == 1 and inherited.inserted and inherited.conversation != first.conversation

    with_secret_tool_removed(agent)
    agent.key = "other"
    rebased = agent.turn()
    assert rebased.action == "rebased" and b"secret" not in rebased.seen.raw and "secret" not in rebased.reason


def user_id(user, session):
    return {"user_id": json.dumps({"device_id": user, "session_id": session})}


@pytest.mark.parametrize(
    ("key", "user", "action"), [("rotated", "a", "marked"), ("key", "a", "unchanged"), ("key", "b", "rebased")]
)
def test_the_user_id_less_its_session_is_part_of_the_owner(world, key, user, action):
    agent = Agent(world, metadata=user_id("a", "one"))
    with_secret_tool_removed(agent)
    agent.key, agent.fields["metadata"] = key, user_id(user, "two")
    assert agent.turn().action == action


def test_either_credential_header_is_the_same_owner(agent):
    before = with_secret_tool_removed(agent)
    headers = {"authorization": "", "x-api-key": "key"}
    assert agent.world.post(agent.request(), headers=headers).conversation == before.conversation


def test_a_conversation_begun_elsewhere_keeps_its_thinking(worlds):
    direct = worlds(via="direct")
    agent = Agent(direct)
    agent.turn()
    agent.world = worlds(emulator=direct.emulator)
    adopted = agent.turn()
    assert (adopted.action, len(adopted.attempts)) == ("new", 1) and b"thought 0" in adopted.seen.raw

    agent.tools.append(tool("x"))
    changed = agent.turn()
    assert changed.hits(adopted) and len(changed.attempts) == 1  # its thinking is still valid


def test_an_adopted_conversation_is_set_up_for_changes_at_once(world):
    agent = Agent(world, thinking=False)
    agent.messages += [{"role": "assistant", "content": "An example."}, {"role": "user", "content": "Now you."}]
    results = [agent.turn()]
    for name in "xy":
        agent.tools.append(tool(name))
        results.append(agent.turn())
    assert [result.action for result in results] == ["new", "carried", "carried"] and results[2].hits(results[1])


def test_thinking_made_without_keepwarm_since_the_parent_is_adopted(worlds):
    world = worlds()
    agent = Agent(world, thinking=False)
    with_secret_tool_removed(agent)
    agent.world, agent.thinking = worlds(via="direct", emulator=world.emulator), True
    agent.turn()
    agent.world = world
    back = agent.turn()
    assert len(back.attempts) == 1 and b"thought 2" in back.seen.raw and b"secret" not in back.seen.raw


def test_threads_are_recorded_and_not_reconciled(agent):
    agent.betas, agent.fields["thread"] = THREADS, {"type": "create"}
    created = agent.turn()
    thread = {"type": "continue", "previous_message_id": created.reply["id"]}
    body = {key: value for key, value in agent.request().items() if key not in ("tools", "system")}
    continued = agent.world.post(body | {"thread": thread, "messages": agent.messages[-1:]}, betas=THREADS)
    assert [(r.status, r.action, r.wire) for r in (created, continued)] == [
        (200, "passed", r.sent) for r in (created, continued)
    ]
    row = agent.world.ledger.conversation(created.conversation)[1]
    assert (len(agent.world.ledger.tools_in_force(row)), row.change_list) == (3, [])


def test_a_thread_cannot_begin_on_a_rewritten_parent(agent):
    agent.turn()
    agent.betas, agent.fields["thread"] = THREADS, {"type": "create"}
    refused = agent.send()
    assert (refused.status, refused.reply["error"]["details"]["error_code"]) == (400, "thread_unsupported_request")


def test_batches_are_said_once_to_be_unmetered(world, caplog):
    for _ in range(2):
        world.post({"requests": [{"custom_id": "a", "params": Agent(world).request()}]}, path="/v1/messages/batches")
    assert sum("unmetered" in record.getMessage() for record in caplog.records) == 1


def test_count_tokens_and_batches_are_reconciled_and_store_nothing(world):
    agent = Agent(world, metadata={"user_id": "u"})
    with_secret_tool_removed(agent)
    agent.tools.append(tool("x"))
    rows = len([*world.ledger.rows()])
    body = agent.request()
    countable = {key: value for key, value in body.items() if key not in ("max_tokens", "metadata")}
    counted = world.post(countable, path="/v1/messages/count_tokens")
    fresh = Agent(world).request()
    items = [{"custom_id": "a", "params": body}, {"custom_id": "b", "params": fresh}]
    batch = world.post({"requests": items}, path="/v1/messages/batches")
    assert len([*world.ledger.rows()]) == rows

    sent = agent.turn()
    assert counted.reply["input_tokens"] == sent.usage.prompt
    batched = next(entry for entry in batch.attempts if entry.path.endswith("batches"))
    assert INLINE in batched.betas and batched.body["requests"][1]["params"] == fresh
    assert len(batched.body["requests"][0]["params"]["messages"]) == len(sent.wire["messages"])


@pytest.mark.parametrize("field", ["fallback_credit_token", "resumption"])
def test_a_request_that_must_repeat_an_earlier_one_is_rewritten_the_same_way(world, field, monkeypatch):
    agent = Agent(world, markers="")
    agent.turn()
    agent.tools.append(tool("x"))
    details = {"fallback_credit_token": "tok"} if field != "resumption" else {"resumption": {"token": "tok"}}
    direct = world._direct

    def with_details(*arguments):
        status, headers, body = direct(*arguments)
        return status, headers, json.dumps(json.loads(body) | {"stop_details": details}).encode()

    monkeypatch.setattr(world, "_direct", with_details)
    stopped = agent.send(text("Half"))
    world.advance(400)  # by now a fresh rewrite would set no markers
    agent.fields[field] = "tok" if field != "resumption" else {"type": "enabled", "token": "tok"}
    world.emulator.script(Reply.text("the rest"))
    repeated = agent.send()
    assert {key: value for key, value in repeated.wire.items() if key != field} == stopped.wire


NOTE = "<reminder>Be brief.</reminder>"
REMINDERS = {
    "leading": lambda words: [{"role": "user", "content": [text(NOTE), text(words)]}],
    "trailing": lambda words: [{"role": "user", "content": [text(words), text(NOTE)]}],
    "in the text": lambda words: [{"role": "user", "content": f"{NOTE}\n{words}"}],
    "a message": lambda words: [{"role": "user", "content": words}, {"role": "user", "content": NOTE}],
}


def narrow_chat(world, replies, reminder="leading", user="ada", **options):
    """Each request has the turn before and a question with a reminder. Gives the agent and its results."""
    agent, before, results = Agent(world, thinking=False, **options), [], []
    agent.headers = {"keepwarm-user": user} if user else {}
    for number, reply in enumerate(replies):
        agent.messages = [*before, *REMINDERS[reminder](f"Question {number}")]
        results.append(agent.turn(text(reply)))
        before = [{"role": "user", "content": f"Question {number}"}, {"role": "assistant", "content": reply}]
    return agent, results


@pytest.mark.parametrize("reminder", REMINDERS)
@pytest.mark.parametrize("user", ["ada", None])
def test_a_window_of_two_turns_with_a_reminder_is_one_conversation(world, reminder, user):
    _, results = narrow_chat(world, [prose(number, 40) for number in range(4)], reminder, user)
    assert len({result.conversation for result in results}) == 1


@pytest.mark.parametrize("user", ["ada", None])
def test_a_reply_alone_passes_nothing_on_and_a_short_one_joins_no_strangers(world, user):
    agent, results = narrow_chat(world, ["Hello!", "Done."], user=user, tools=[tool("t0"), tool("secret")])
    agent.messages[:] = [*REMINDERS["leading"]("Go."), {"role": "assistant", "content": "Done."}, agent.messages[-1]]
    if user:
        agent.tools.pop()
    other = agent.turn()
    assert ("secret" in other.seen.raw.decode()) == (not user)
    assert (other.conversation == results[-1].conversation) == bool(user)
