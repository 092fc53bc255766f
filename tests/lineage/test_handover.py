"""What one conversation may take from another that looks like it."""

import pytest

from tests.support.scenarios import BOUNDARY
from tests.support.world import Agent, prose, text, tool


def pay(account):
    return tool("pay", input_schema={"type": "object", "properties": {"from": {"enum": [account]}}})


def test_a_stock_turn_does_not_bring_back_another_patients_record(world):
    def call(patient, *said):
        agent = Agent(world, thinking=False, metadata={"user_id": "clinic"})
        agent.system += f"\n{BOUNDARY}\nRecord of {patient}"
        agent.messages = [{"role": ("user", "assistant")[n % 2], "content": words} for n, words in enumerate(said)]
        return agent.turn(text("OK"))

    call("patient_a", "File this.")
    assert b"patient_a" not in call("patient_b", "Read this.", "OK", "Summarise it.").seen.raw
    world.advance(30 * 86400)
    assert b"patient_a" not in call("patient_b", "File this.", "OK", "Summarise it.").seen.raw


@pytest.mark.parametrize(("user", "action"), [("ada", "carried"), (None, "rebased")])
def test_replaced_text_stays_only_for_a_named_user(world, user, action):
    agent = Agent(world, metadata=user and {"user_id": user})
    agent.system += f"\n{BOUNDARY}\nPlan: basic"
    first = agent.turn()
    agent.system = agent.system.replace("basic", "gold")
    second = agent.turn()
    assert (second.action, second.conversation) == (action, first.conversation)
    assert (b"basic" in second.seen.raw, "name the user" in second.reason) == (bool(user), not user)


def test_clocks_and_added_text_need_no_name(world):
    agent = Agent(world)
    agent.system += f"\n{BOUNDARY}\nNow: 10:10\n{prose('memory', 600)}"
    before = agent.turn()
    for number in range(4):
        agent.system = agent.system.replace(f"10:1{number}", f"10:1{number + 1}") + f"\nFact {number}." * (number % 2)
        after = agent.turn()
        assert after.action == "carried" and after.hits(before)
        before = after


@pytest.mark.parametrize(
    ("other_account", "other_key", "user", "reply", "action"),
    [
        ("bo", "key", None, [text("Paid.")], "rebased"),
        ("bo", "key", None, [], "carried"),
        ("bo", "key", "ada", [text("Paid.")], "carried"),
        ("bo", "another", None, [text("Paid.")], "carried"),
        ("ada", "key", None, [text("Paid.")], "carried"),
    ],
    ids=["personal", "in a tool loop", "named", "differs on another key", "the same for all"],
)
def test_a_tool_that_differs_by_conversation_leaves_with_its_user(world, other_account, other_key, user, reply, action):
    Agent(world, [tool("t0"), pay(other_account)], key=other_key).turn()
    world.restart()
    agent = Agent(world, [tool("t0"), pay("ada")], metadata=user and {"user_id": user})
    agent.turn(*reply)
    agent.tools.pop()
    assert agent.turn().action == action


def test_one_conversations_own_redefinitions_do_not_make_a_tool_personal(world):
    agent = Agent(world)
    agent.turn(text("Hello."))
    for tools in ([tool("t1", 2)], [], [tool("t1", 3)], []):
        agent.tools[1:] = tools
        assert agent.turn(text("Done.")).action == "carried"


def test_tools_that_are_known_add_no_rows_for_a_new_user(world):
    def rows_for(user, count):
        before = world.ledger.database.rows("SELECT COUNT(*) FROM marks")[0][0]
        Agent(world, count, metadata={"user_id": user}).turn()
        return world.ledger.database.rows("SELECT COUNT(*) FROM marks")[0][0] - before

    assert rows_for("ada", 50) > rows_for("bo", 50) == rows_for("cy", 1)


@pytest.mark.parametrize("stock_turn", [False, True])
def test_a_new_conversation_has_its_own_order_of_properties(world, stock_turn):
    def judge(*names):
        return tool(
            "judge", input_schema={"type": "object", "properties": {name: {"type": "string"} for name in names}}
        )

    Agent(world, [tool("t0"), judge("verdict", "reasoning")], thinking=False).turn(text("Hello!"))
    agent = Agent(world, [judge("reasoning", "verdict"), tool("t0")], thinking=False)
    agent.messages += [{"role": "assistant", "content": "Hello!"}, {"role": "user", "content": "Go."}] * stock_turn
    sent = next(each for each in agent.turn().wire["tools"] if each["name"] == "judge")
    assert [*sent["input_schema"]["properties"]] == ["reasoning", "verdict"]


@pytest.mark.parametrize(
    ("ann", "bob", "action"),
    [
        (("admin", "firm_a"), ("admin", "firm_b"), "rebased"),
        (("admin", "firm_a"), ("admin", "firm_a"), "carried"),
        (("admin", ""), ("admin", "firm_a"), "carried"),
        (('{"app": "shop", "session_id": "1"}', ""), ('{"app": "shop", "session_id": "2"}', ""), "rebased"),
        (("shop_account_7_session_1", ""), ("shop_account_7_session_2", ""), "rebased"),
        (("user_9f_account__session_1", ""), ("user_9f_account__session_2", ""), "carried"),
    ],
)
def test_names_that_only_look_alike_are_two_people(agent, ann, bob, action):
    rules = agent.system
    for (user, customer), details in ((ann, "ann_details"), (bob, "bob_details")):
        agent.fields["metadata"], agent.headers = {"user_id": user}, {"anthropic-user-profile-id": customer}
        agent.system = f"{rules}\n{BOUNDARY}\n{details}"
        result = agent.turn(text("Done."))
    assert (result.action, b"ann_details" in result.seen.raw) == (action, action == "carried")


@pytest.mark.parametrize("divider", ["", f"{BOUNDARY}\n"])
def test_a_count_of_a_named_users_chat_shows_nothing_that_it_withdraws(world, divider):
    agent = Agent(world, metadata={"user_id": "ann"})
    shared = f"{agent.system}\n{divider}Be brief."
    agent.system = f"{shared}\nann_details"
    agent.turn(text("Done."))
    body = {"model": agent.fields["model"], "tools": agent.tools, "system": shared, "messages": agent.messages}
    result = world.post(body, path="/v1/messages/count_tokens")
    assert "ann_details" not in result.reason and all(b"ann_details" not in each.raw for each in result.attempts)
