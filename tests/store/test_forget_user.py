import json
import sqlite3
from contextlib import closing

import pytest

from keepwarm import Toolbox
from keepwarm.engine import Call, Whole, run_blocking
from keepwarm.store import retention
from tests.store.support import dump
from tests.support.site import Agent, Site, keepwarm, tool


def visit(site, user):
    agent = Agent(site, metadata={"user_id": user})
    agent.tools["pay"] = tool("pay") | {"description": f"Accounts of {user}."}
    agent.system += f"\nYou serve {user}."
    return agent.call().answer()


def send(site, upstream, body, user, endpoint="messages"):
    call = Call(json.dumps(body).encode(), {"keepwarm-user": user}, upstream, "anthropic", endpoint)
    run_blocking(site.engine, call, lambda wire: Whole(200, b"{}"))


def test_a_user_is_erased_on_every_upstream_and_nobody_else(state):
    with closing(Site(state, record=True)) as site:
        visit(site, "alice"), visit(site, "alice")
        kept = visit(site, "bob")
        body = {"model": "claude-opus-5-6", "messages": [{"role": "user", "content": "I am alice."}]}
        send(site, "https://name:password@other.example", body, "alice")
        send(site, "https://third.example", ["alice sent something unreadable"], "alice")
        item = body | {"tools": [tool("batched") | {"description": "For alice."}]}
        send(site, "emulator", {"requests": [{"custom_id": "1", "params": item}]}, "alice", "batch")
        hashes = {row.user_id for row in site.ledger.rows() if row.conversation != kept.conversation}
        assert b"alice" in dump(site.database) and len(hashes) == 3

        result = keepwarm("forget", "--user", "alice", "--state", state)
        assert "with 6 requests" in result.output and "0.1.0" not in result.output
        left = dump(site.database)
        assert b"alice" not in left and b"password" not in left and b"Accounts of bob." in left
        assert not [each for each in hashes if f"{each:x}".encode() in left]
        assert {row.conversation for row in site.ledger.rows()} == {kept.call().conversation}
        again = keepwarm("forget", "--user", "alice", "--state", state)
        assert again.exit_code == 1 and "no conversation of that user" in again.output


def test_a_tool_that_a_toolbox_added_for_the_user_goes_too(tmp_path):
    state = str(tmp_path / "state.db")
    with closing(Site(state)) as site, Toolbox(state=state) as box:
        for user in ("alice", "bob"):

            def pay(amount: int) -> str: ...

            pay.__doc__ = f"Pay from the account of {user}."
            chat = box.conversation(f"chat-{len(user)}")
            chat.add(pay)
            agent = Agent(site, metadata={"user_id": user})
            agent.tools = {each["name"]: each for each in chat.tools(agent.messages)}
            agent.answer()
        keepwarm("forget", "--user", "alice", "--state", state)
        left = dump(site.database)
    assert b"alice" not in left and b"chat-5" not in left and b"account of bob" in left and b"chat-3" in left


def test_rows_that_name_no_upstream_are_found_once_it_is_given(tmp_path):
    with closing(Site(tmp_path / "state.db")) as site:
        visit(site, "alice")
        site.database.rows("DELETE FROM secrets WHERE name LIKE 'upstream%'")  # as release 0.1.0 left it
        site.database.rows("UPDATE requests SET app = 0")
        forget = ("forget", "--user", "alice", "--state", site.state)
        assert "0.1.0 stored 2 of the remaining requests" in keepwarm(*forget).output
        assert keepwarm(*forget, "--upstream", "emulator/").output == "Forgot 1 conversation with 2 requests.\n"


@pytest.mark.parametrize("arguments", [(), ("c", "--user", "u"), ("--user", "")])
def test_it_takes_a_conversation_or_a_user(arguments):
    assert "either a conversation or a --user" in keepwarm("forget", *arguments).output


def test_every_table_that_names_a_conversation_is_emptied(tmp_path):
    with closing(Site(tmp_path / "state.db")) as site, closing(sqlite3.connect(site.state)) as other:
        columns = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
        tables = [table for table, column in other.execute(columns) if column == "conversation"]
        conversation = visit(site, "alice").conversation
        statements = []
        with site.database.reading() as connection:
            connection.set_trace_callback(statements.append)
        retention.forget(site.database, conversation)
    assert [table for table in tables if not any(f"DELETE FROM {table} " in each for each in statements)] == []
