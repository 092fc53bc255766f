"""Changes hold across web requests, workers and restarts. Each toolbox here is a worker on one store."""

import subprocess
import sys
from pathlib import Path

import pytest
from anthropic.lib.tools import ToolError
from click.testing import CliRunner

from keepwarm.cli import main
from keepwarm.errors import KeepwarmError, StoreError
from keepwarm.store import versions
from keepwarm.toolbox import ToolboxError
from tests.toolbox.support import Agent, call, definition, offered, text, use

OLD, NEW, NEWER = (definition("t", description) for description in ("Old.", "New.", "Newer."))


def refund() -> str:
    """Refund."""
    return "refunded"


@pytest.fixture
def worker(make_box):
    def start(*versions, **options):
        box = make_box(**options)
        box.add(refund)
        for index, version in enumerate(versions):
            (box.upgrade if index else box.add)(version, lambda version=version: version["description"])
        return box

    return start


def result(chat, name):
    chat.tools([])
    return text(call(chat, name))


def forget(conversation):
    outcome = CliRunner().invoke(main, ["forget", conversation], catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.output
    return outcome.output


def test_a_conversations_removal_holds_for_every_worker(worker):
    one, other = worker(), worker()
    waiting = other.conversation("t1")
    assert "refund" in offered(waiting)
    one.conversation("t1").remove("refund")
    assert "has removed it" in text(call(waiting, "refund"))
    for box in (one, other, worker()):
        chat = box.conversation("t1")
        assert offered(chat) == {} and "has removed it" in result(chat, "refund")
        chat.remove("refund")
    assert result(other.conversation("t2"), "refund") == "refunded"
    other.conversation("t1").add(refund)
    assert result(one.conversation("t1"), "refund") == "refunded"


def test_a_conversations_addition_holds_and_stays_its_own(worker):
    one, other = worker(labels="app=shop"), worker(labels={"app": "shop"})
    for user in ("ann", "bob"):
        one.conversation(user).add(OLD, lambda user=user: user)
    assert [result(other.conversation(user), "t") for user in ("ann", "bob")] == ["ann", "bob"]
    assert "t" not in offered(other.conversation("cy")) | offered(worker(labels="app=bank").conversation("ann"))
    other.conversation("ann").add(NEW, lambda: "again")
    chat = one.conversation("ann")
    assert offered(chat)["t"] == "New." and result(chat, "t") == "again"
    chat.rollback("t")
    other.conversation("ann").rollback("t")
    assert result(other.conversation("ann"), "t") == "ann"


def test_another_process_finds_a_named_function_and_errs_towards_refusing(worker):
    chat = worker(OLD).conversation("t1")
    chat.add(refund, name="named")
    chat.add(definition("keywords"), refund)
    chat.add(definition("closure"), lambda: "ran")
    chat.add(refund, name="granted", when=lambda chat: True)
    chat.remove("refund", when=lambda chat: False)
    program = """
import keepwarm
from tests.toolbox.test_lasting import definition, offered, refund, result
box = keepwarm.Toolbox()
box.add(refund)
chat = box.conversation("t1")
assert list(offered(chat)) == ["closure", "keywords", "named"], offered(chat)
assert result(chat, "named") == result(chat, "keywords") == "refunded"
assert "no function for it in this process" in result(chat, "closure")
chat.add(definition("closure"), lambda: "given again")
chat.remove("refund", when=lambda chat: False)
assert (result(chat, "closure"), result(chat, "refund")) == ("given again", "refunded")
"""
    subprocess.run([sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path!r}\n{program}"], check=True)


def test_without_an_id_a_removal_holds_but_nothing_passes_through_a_shared_history(worker):
    chat, first = worker().conversation(), use("refund")
    chat.add(OLD, lambda: "private")
    chat.tools([])
    chat.run([first])
    chat.remove("refund")
    assert offered(worker().conversation(), [{"role": "assistant", "content": [first]}]) == {}

    example = [{"role": "assistant", "content": [use("refund")]}]
    (chat := worker().conversation()).tools(example)
    chat.remove("refund")
    assert "refund" in offered(worker().conversation(), example)


def test_a_conversation_does_not_start_without_its_changes(worker):
    box = worker()
    box.conversation("t1").remove("refund")
    box.database.rows("ALTER TABLE toolbox_steps RENAME TO aside")
    with pytest.raises(StoreError):
        box.conversation("t1").tools([])


@pytest.mark.parametrize("labels", [None, "app=shop"])
def test_a_rollback_holds_for_every_worker_and_after_a_restart(worker, labels):
    one, other = worker(OLD, NEW, NEWER, labels=labels), worker(OLD, NEW, NEWER, labels=labels)
    chat = other.conversation()
    assert offered(chat)["t"] == "Newer."
    one.rollback("t")
    assert "taken back" in text(call(chat, "t"))
    assert result(chat, "t") == result(worker(OLD, NEW, NEWER, labels=labels).conversation(), "t") == "New."
    other.rollback("t")
    assert result(chat, "t") == result(one.conversation(), "t") == "New."
    other.rollback("t")
    assert result(one.conversation(), "t") == "Old."
    versions.approve(one.database, "t", 3, by="operator")
    assert result(worker(OLD, NEW, NEWER, labels=labels).conversation(), "t") == "Newer."


def test_a_rollback_costs_two_workers_one_miss(worker):
    boxes = [worker(OLD, NEW), worker(OLD, NEW)]
    agent = Agent(boxes[0].conversation("t1"))
    agent.step("t")
    boxes[0].rollback("t")
    for box in boxes * 2:
        agent.chat = box.conversation("t1")
        assert text(agent.step("t")) == "Old." and b'"description":"New."' not in agent.answered[-1].raw
    assert agent.misses == [1]


@pytest.mark.parametrize(("function", "answer"), [(lambda: "good", "good"), (lambda: "bad", "no function for it")])
def test_the_old_text_does_not_let_a_withdrawn_function_run(make_box, function, answer):
    for version, given in ((OLD, lambda: "good"), (NEW, function)):
        (box := make_box(labels="app=shop")).add(version, given)
        box.conversation().tools([])
    versions.rollback(box.database, "t", by="operator")
    chat = box.conversation()
    assert offered(chat) == {"t": "Old."} and answer in text(call(chat, "t"))


@pytest.mark.parametrize("ids", [(None, None), ("ann", "bob")])
def test_what_one_conversation_added_never_stands_in_for_another(worker, ids):
    box = worker(labels="app=shop")
    ann, bob = map(box.conversation, ids)
    ann.add(OLD, refund)
    ann.upgrade(NEW, refund)
    bob.add(NEW, refund)
    versions.rollback(box.database, "t", by="operator")
    assert (offered(ann).get("t"), offered(bob).get("t")) == ("Old.", None)


def test_an_example_in_the_prompt_does_not_share_what_can_be_searched(worker):
    box, example = worker(deferral="on"), [{"role": "assistant", "content": [use("refund")]}]
    ann = box.conversation()
    ann.add(refund, name="pay_ann", defer=True)
    assert "pay_ann" in offered(ann, example)["tool_search"]
    assert "pay_ann" not in offered(box.conversation(), example)["tool_search"]


def test_toolboxes_that_share_a_name_share_no_history(worker):
    boxes = [worker(OLD), worker(NEW)]
    assert [offered(box.conversation())["t"] for box in boxes] == ["Old.", "New."]
    for version in (None, 1):
        with pytest.raises(KeepwarmError, match=r"ambiguous|Nothing to roll back"):
            versions.rollback(boxes[0].database, "t", version, by="operator")
    with pytest.raises(ToolboxError, match="no earlier version"):
        boxes[1].rollback("t")


def test_one_applications_rollback_leaves_anothers_alone(worker):
    shop, bank = worker(OLD, NEW, labels="app=shop"), worker(OLD, NEW, labels="app=bank")
    shop.rollback("t")
    assert [result(box.conversation(), "t") for box in (shop, bank)] == ["Old.", "New."]


@pytest.mark.parametrize("id", ["t1", None])
@pytest.mark.parametrize("decided", [False, True])
def test_forgetting_erases_what_a_conversation_added(worker, id, decided):
    box = worker(OLD)
    agent = Agent(box.conversation(id))
    agent.chat.add(definition("pay", "CANARY-1"), refund)
    agent.chat.upgrade(definition("t", "CANARY-2"), refund)
    agent.step("pay")
    agent.chat.remove("pay")
    if decided:
        box.reject("pay", 1)
    [(in_ledger,)] = box.database.rows("SELECT DISTINCT conversation FROM requests")
    if id:
        assert in_ledger in forget(id)
    forget(in_ledger)
    box.close()
    files = Path(box.database.name).parent.glob("state.db*")
    assert {b"CANARY" in path.read_bytes() for path in files} == {False}
    assert offered(worker(OLD).conversation("t1")) == {"refund": "Refund.", "t": "Old."}


def test_a_function_is_held_to_the_apis_rules_too(box):
    def fail():
        raise ToolError([{"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}])

    box.add(fail)
    assert "cannot hold a block of type image" in result(box.conversation(), "fail")
    with pytest.raises(ToolboxError, match=r"has a property '\$filter'"):
        box.add(definition("odd", **{"$filter": {}}), refund)
