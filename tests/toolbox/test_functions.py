import asyncio
import os
import threading
import time

import pytest
from anthropic import beta_tool
from anthropic.lib.tools import ToolError

from keepwarm.errors import StoreError
from keepwarm.store import versions
from keepwarm.toolbox import ToolboxError, current_conversation
from tests.toolbox.support import call, definition, offered, text, use


def double(n: int) -> int:
    """First."""
    return n * 2


def double_text(word: str) -> str:
    """Second."""
    return word * 2


def started(box, **options):
    chat = box.conversation(**options)
    chat.tools([])
    return chat


def test_schemas_are_the_sdks_own(box):
    box.add(double)
    box.add(beta_tool(double_text))
    assert box.conversation().tools([]) == [beta_tool(double).to_dict(), beta_tool(double_text).to_dict()]


def test_results_are_text_blocks_or_json(box):
    image = [{"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}]
    values = {"a": "plain", "b": {"é": [1]}, "c": image, "d": None, "e": [{"type": "tool_reference", "tool_name": "a"}]}
    box.add(definition("give"), lambda key: values[key])
    chat = started(box)
    assert [call(chat, "give", key=key)["content"] for key in values] == [
        *("plain", '{"é":[1]}', image, "null"),
        '[{"type":"tool_reference","tool_name":"a"}]',
    ]


@pytest.mark.parametrize("error", [ValueError("boom"), ToolError("boom"), SystemExit("boom"), TimeoutError("boom")])
def test_a_failure_is_an_error_result(box, error):
    def fail():
        raise error

    box.add(fail)
    result = call(started(box), "fail")
    assert result["is_error"] and "boom" in text(result)


def test_calls_run_in_parallel_and_time_out_alone(box):
    meeting, never = threading.Barrier(40, timeout=20), threading.Event()
    box.add(definition("meet"), lambda n: [meeting.wait(), str(n)][1])
    box.add(definition("stall"), never.wait, timeout=0.05)
    stalled, *met = started(box).run([use("stall"), *(use("meet", n=n) for n in range(40))])
    never.set()
    assert "timed out after 0.05" in text(stalled)
    assert [text(result) for result in met] == [str(n) for n in range(40)]


def test_async_tools_run_on_the_callers_loop_and_sync_calls_work_inside_it(box):
    @box.add
    async def where() -> str:
        return f"{id(asyncio.get_running_loop())} {current_conversation().id}"

    async def main():
        chat = box.conversation("c1")
        await chat.atools([])
        assert text((await chat.arun([use("where")]))[0]) == f"{id(asyncio.get_running_loop())} c1"
        assert text(call(chat, "where")).endswith(" c1")

    asyncio.run(main())


def test_a_call_is_checked_against_the_version_offered(box):
    box.add(double)
    chat = started(box)
    box.upgrade(double_text, name="double")
    assert text(call(chat, "double", n=2)) == "4"
    assert "'n' is a required property" in text(call(chat, "double", word="a"))
    chat.tools([])
    assert text(call(chat, "double", word="a")) == "aa"
    box.rollback("double")
    assert "taken back" in text(call(chat, "double", word="a"))
    assert offered(chat) == {"double": "First."}
    box.upgrade(double_text, name="double")
    assert offered(chat) == {"double": "Second."} and text(call(chat, "double", word="a")) == "aa"


def test_openapi_bounds_are_rewritten_for_the_api(box):
    box.add(definition("page", n={"type": "integer", "minimum": 0, "exclusiveMinimum": True}), lambda n: n)
    chat = box.conversation()
    assert chat.tools([]) == [definition("page", n={"type": "integer", "exclusiveMinimum": 0})]
    assert call(chat, "page", n=0)["is_error"]


def test_removed_unknown_unoffered_and_cut_off_calls_never_run(box):
    ran = []
    for name in ("kept", "removed"):
        box.add(definition(name), lambda: ran.append(1))
    chat = started(box)
    box.remove("removed")
    box.add(definition("late"), lambda: ran.append(1))
    assert "has removed it" in text(call(chat, "removed"))
    assert "no such tool" in text(call(chat, "invented"))
    assert "not been offered" in text(call(chat, "late"))
    assert "ran out of tokens" in text(chat.run({"content": [use("kept")], "stop_reason": "max_tokens"})[0])
    assert not ran


def test_a_condition_holds_per_conversation_and_an_upgrade_does_not_lift_it(box):
    box.add(double, when=lambda chat: chat.state.get("authorised"))
    box.upgrade(double_text, name="double")
    inside, outside = started(box, state={"authorised": True}), started(box)
    assert (offered(inside), offered(outside)) == ({"double": "Second."}, {})
    assert "not available in this conversation" in text(call(outside, "double", word="a"))
    inside.state.clear()
    assert call(inside, "double", word="a")["is_error"]


def test_conditional_upgrade_rollback_and_removal(box):
    box.add(double)
    box.upgrade(double_text, name="double", when=lambda chat: "beta" in chat.state)
    box.rollback("double", when=lambda chat: "broke" in chat.state)
    box.remove("double", when=lambda chat: "banned" in chat.state)
    states = [[], ["beta"], ["beta", "broke"], ["beta", "banned"]]
    seen = [offered(box.conversation(state=dict.fromkeys(keys))).get("double") for keys in states]
    assert seen == ["First.", "Second.", "First.", None]


def test_a_conversations_own_changes_stay_its_own(box):
    box.add(double)
    one, other = started(box), started(box)
    one.add(double_text)
    one.remove("double")
    assert (list(offered(one)), list(offered(other))) == (["double_text"], ["double"])


def test_changes_are_logged_with_who_and_why(box):
    box.add(double)
    started(box)
    box.upgrade(double_text, name="double", reason="takes words")
    box.rollback("double", reason="too slow")
    log = [(e.version, e.change, e.by, e.reason) for e in versions.history(box.database)]
    assert log[1:3] == [(2, "description,schema", "code", "takes words"), (1, "rollback", "code", "too slow")]
    assert versions.history(box.database)[3].outcome == "rolled back"


def test_the_policy_binds_the_application_too(make_box):
    box = make_box(policy='[policy]\nrules = [{name="*_text", action="deny"}, {change="schema", action="hold"}]')
    box.add(double)
    box.add(double_text)
    chat = started(box)
    box.upgrade(double_text, name="double")
    assert offered(chat) == {"double": "First."}
    assert "denied" in text(call(chat, "double_text", word="a"))
    box.approve("double")
    assert offered(chat) == {"double": "Second."}


def test_an_operators_rollback_outlasts_a_restart(make_box):
    box = make_box()
    box.add(definition("t", "Old."), double)
    box.upgrade(definition("t", "New."), double)
    chat = started(box)
    versions.rollback(box.database, "t", by="operator")
    restarted = make_box()
    restarted.add(definition("t", "New."), double)
    assert offered(chat) == offered(restarted.conversation()) == {"t": "Old."}


def test_a_broken_store_stops_only_a_toolbox_under_a_policy(make_box):
    free, bound = make_box(), make_box(policy='[policy]\nrules = [{name="x", action="deny"}]')
    free.add(double)
    with free.database.transaction() as connection:
        connection.execute("ALTER TABLE tool_epoch RENAME TO aside")
    assert text(call(started(free), "double", n=1)) == "2"
    with pytest.raises(StoreError):
        started(bound)
    with free.database.transaction() as connection:
        connection.execute("ALTER TABLE aside RENAME TO tool_epoch")


async def never_false(chat):
    return False


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda box: box.add(double_text, name="double"), "Use upgrade"),
        (lambda box: box.add(double, name="a b"), "not a tool name"),
        (lambda box: box.add(double, name="tool_search"), "belongs to tool search"),
        (lambda box: box.add(definition("raw")), "needs a function"),
        (lambda box: box.add({"name": "raw"}, print), "needs an input_schema"),
        (lambda box: box.add(definition("raw", a={"type": "text"}), print), "not JSON Schema"),
        (lambda box: box.add(double_text, when=never_false), "plain function"),
        (lambda box: box.upgrade(double_text), "no tool named"),
        (lambda box: box.rollback("double"), "no earlier version"),
        (lambda box: box.conversation().run([use("double")]), "Call tools"),
    ],
)
def test_mistakes_are_named(box, mistake, message):
    box.add(double)
    with pytest.raises(ToolboxError, match=message):
        mistake(box)


def test_a_fork_waits_for_a_change_that_is_under_way(box, monkeypatch):
    begun, admit = threading.Event(), box._catalogue.admit
    monkeypatch.setattr(box._catalogue, "admit", lambda step: (admit(step), begun.set(), time.sleep(0.2)))
    adding = threading.Thread(target=box.add, args=[definition("late"), print])
    adding.start()
    assert begun.wait(10)
    if not (child := os.fork()):
        try:
            os._exit("late" not in offered(box.conversation()))
        finally:
            os._exit(2)
    adding.join()
    assert os.waitpid(child, 0)[1] == 0
