"""What every backend must do. Each test runs on SQLite and on PostgreSQL."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from click.testing import CliRunner

from keepwarm.cli import main
from keepwarm.errors import StoreError
from keepwarm.store import retention, versions
from keepwarm.store.base import MIGRATIONS
from keepwarm.store.database import open_database
from keepwarm.store.ledger import Ledger, Row
from tests.store.support import TABLES, counts, dump
from tests.support.editors import Editor, from_a_database, window
from tests.support.world import Agent, prose, tool

EMPTY = dict.fromkeys(TABLES, 0)


@pytest.fixture
def world(make_world, state):
    return make_world(state=state)


def converse(world, name="a"):
    agent = Agent(world, system=f"{prose(0, 600)}\nRule of {name}.")
    agent.turn()
    agent.tools.append(tool(f"tool_of_{name}"))
    agent.system += f"\n\nLater rule of {name}."
    return agent, agent.turn()


def test_state_and_ledger_outlive_the_process(world):
    agent, carried = converse(world)
    world.restart()
    assert agent.turn().hits(carried)
    rows = world.ledger.conversation(carried.conversation)
    assert [row.action for row in rows] == ["new", "carried", "unchanged"]
    assert [row.parent for row in rows] == [None, rows[0].id, rows[1].id]
    assert (rows[1].usage, rows[1].status, rows[1].stop_reason) == (carried.usage, 200, "tool_use")
    assert {change.kind for change in rows[1].change_list} - {"markers"} == {"tool_added", "system_changed"}
    assert [t.name for t in world.ledger.tools_in_force(rows[2])] == ["t0", "t1", "t2", "tool_of_a"]
    assert [row.id for row in world.ledger.rows(batch=2)] == [row.id for row in rows]


def test_a_recording_comes_back_byte_for_byte(make_world, state):
    world = make_world(state=state, record=True)
    _, result = converse(world)
    assert world.ledger.recording(world.ledger.conversation(result.conversation)[1]).wire == result.seen.raw


def test_it_grows_with_what_changed(world):
    def stored():
        query = "SELECT (SELECT SUM(LENGTH(data)) FROM blobs) + SUM(LENGTH(trace) + LENGTH(changes)) FROM requests"
        return world.ledger.database.rows(query)[0][0]

    agent, growth = Agent(world, tools=60), []
    agent.result_words = 500
    for turn in range(12):
        before = stored() or 0
        agent.tools += [tool("late")] * (turn == 10)
        agent.turn()
        growth.append(stored() - before)
    assert max(growth[1:10] + growth[11:]) < 500
    assert growth[10] < growth[0] / 5
    before = stored()
    Agent(world, tools=60).turn()
    assert stored() - before < 500


def test_queries_mean_the_same(world):
    converse(world)
    query = "SELECT SUM(input_tokens), AVG(lifetime), '?%' FROM requests WHERE model LIKE 'claude%' AND id > ?"
    total, average, literal = world.ledger.database.rows(query, (0,))[0]
    assert (type(total), average + 0.5, literal) == (int, 300.5, "?%")


def test_the_commands_read_it(world, state):
    converse(world)
    for command, shown in (
        (["explain", "--json"], '"requests"'),
        (["tools", "list"], "tool_of_a"),
        (["tools", "log", "tool_of_a"], "allowed"),
        (["tools", "reject", "tool_of_a", "1"], "tool_of_a"),
    ):
        result = CliRunner().invoke(main, [*command, "--state", state], catch_exceptions=False)
        assert (result.exit_code, shown in result.output) == (0, True), result.output


def test_odd_text_from_a_client_is_stored(world):
    agent, _ = converse(world)
    agent.tools.append(tool("odd", description="a\x00b"))
    agent.system += "\n\nNul \x00."
    result = agent.turn()
    world.restart()
    assert result.action == "carried"
    assert agent.turn().hits(result)


def test_a_failed_transaction_leaves_nothing(world):
    database = world.ledger.database
    for last, error in (("SELECT nothing FROM nowhere", StoreError), ("SELECT 1", KeyError)):
        with pytest.raises(error), database.transaction() as connection:
            connection.execute("INSERT INTO chores VALUES ('x', 1)")
            connection.execute(last).fetchall()
            raise KeyError
        assert not database.rows("SELECT 1 FROM chores WHERE name = 'x'")


def test_replicas_that_start_together_share_one_schema_and_key(state):
    barrier = threading.Barrier(6)

    def start(_):
        barrier.wait()
        with closing(open_database(state)) as database:
            return Ledger(database).secret(), database.rows("SELECT COUNT(*) FROM keepwarm_schema")[0][0]

    with ThreadPoolExecutor(6) as pool:
        ((secret, migrations),) = set(pool.map(start, range(6)))
    assert (len(secret), migrations) == (32, len(MIGRATIONS))


def test_a_newer_store_is_refused_untouched(world, state):
    converse(world)
    with world.ledger.database.transaction() as connection:
        connection.execute("INSERT INTO keepwarm_schema VALUES (999)")
    before = dump(world.ledger.database)
    with pytest.raises(StoreError, match=r"newer keepwarm \(format 999"):
        open_database(state)
    assert dump(world.ledger.database) == before


def test_a_reader_does_not_create_a_store(state):
    for _ in range(2):
        with pytest.raises(StoreError, match="There is no store"):
            open_database(state, create=False)


@pytest.mark.parametrize("is_branch", [0, 1])
def test_damaged_state_is_reported_not_replaced(world, is_branch):
    agent, _ = converse(world)
    with world.ledger.database.transaction() as connection:
        connection.execute("UPDATE blobs SET data = ? WHERE is_branch = ?", (bytes(32), is_branch))
    world.restart()
    assert agent.send().status == 503


def test_forget_deletes_one_conversation_and_keeps_what_others_share(world, state):
    (_, first), (agent, second) = converse(world, "first"), converse(world, "second")
    assert b"of first" in dump(world.ledger.database)
    result = CliRunner().invoke(main, ["forget", first.conversation, "--state", state])
    assert result.output == f"Forgot {first.conversation} and its 2 requests.\n"
    assert not any(
        text in dump(world.ledger.database) for text in (b"of first", b"of_first", first.conversation.encode())
    )
    world.restart()
    assert agent.turn().hits(second)
    again = CliRunner().invoke(main, ["forget", first.conversation, "--state", state])
    assert (again.exit_code, "There is no conversation" in again.output) == (1, True)
    retention.forget(world.ledger.database, second.conversation)
    assert counts(world.ledger.database) == EMPTY


def test_a_reply_that_ends_after_forget_stores_nothing(world):
    ledger, row = world.ledger, Row(conversation="c", started=0)
    ledger.begin(row, None, [(1, 1)])
    retention.forget(ledger.database, "c")
    ledger.add_clues(row, [(2, 2)])
    ledger.finish(row, [(3, 3)])
    with pytest.raises(StoreError, match="forgotten"):
        ledger.begin(Row(conversation="c", parent=row.id, started=1), None, [(4, 4)])
    assert counts(ledger.database) == EMPTY


def test_retention_goes_by_the_last_request(world):
    (_, idle), (agent, active) = converse(world, "idle"), converse(world, "active")
    world.advance(100)
    agent.turn()
    database = world.ledger.database
    assert retention.expire(database, world.now - 50) == 1
    assert [len(world.ledger.conversation(r.conversation)) for r in (idle, active)] == [0, 3]
    assert not versions.history(database, conversation=idle.conversation)
    assert retention.expire(database, max(world.now, time.time()) + 1) == 1
    assert counts(database) == EMPTY


def test_retention_spares_a_conversation_that_wakes_while_it_runs(world, monkeypatch):
    agent, before = converse(world)
    world.advance(100)
    delete = retention._delete
    monkeypatch.setattr(retention, "_delete", lambda *arguments: agent.turn() and delete(*arguments))
    assert retention.expire(world.ledger.database, world.now - 50) == 0
    assert len(world.ledger.conversation(before.conversation)) == 3


def test_retention_reads_only_the_old_end_of_the_ledger(world, monkeypatch):
    monkeypatch.setattr(retention, "_ROWS_AT_ONCE", 5)
    for n in range(60):
        world.ledger.begin(Row(conversation=f"c{n}", started=n), None, ())
    database, read = world.ledger.database, []
    rows = database.rows
    monkeypatch.setattr(database, "rows", lambda *query: read.extend(found := rows(*query)) or found)
    assert retention.expire(database, 7) == 7
    assert len(read) == 7


def test_retention_goes_on_past_rows_with_a_wrong_date(world, monkeypatch):
    monkeypatch.setattr(retention, "_ROWS_AT_ONCE", 5)
    for n, started in enumerate([time.time() + 365 * 86400] * 12 + [50] * 12 + [1] * 12):
        world.ledger.begin(Row(conversation=f"c{n}", started=started), None, ())
    assert retention.expire(world.ledger.database, 7) == 12


def test_the_longest_retention_applies_until_a_chosen_one_has_outlasted_it(state):
    with closing(open_database(state)) as database:

        def agreed(days, on_day):
            return retention.agree(database, days * 86400, on_day * 86400, is_default=days == 90) / 86400

        assert [agreed(365, 0), agreed(90, 1), agreed(30, 6)] == [365] * 3
        assert [agreed(90, 100), agreed(90, 101)] == [365] * 2
        agreed(30, 102)
        assert agreed(30, 102) == 90
        agreed(30, 110)
        assert agreed(30, 110) == 30


def test_one_process_runs_retention_in_each_period(state):
    with closing(open_database(state)) as database, ThreadPoolExecutor(4) as pool:
        for now, winners in ((10_000, 1), (10_500, 0), (14_000, 1)):
            assert sum(pool.map(retention.claim, [database] * 4, [now] * 4, [3600] * 4)) == winners


def test_forgetting_never_takes_a_piece_that_a_new_conversation_shares(world):
    with ThreadPoolExecutor(1) as pool:
        _, last = converse(world)
        for _ in range(8):
            forgetting = pool.submit(retention.forget, world.ledger.database, last.conversation)
            agent, last = converse(world)
            assert (forgetting.result(), last.action) == (2, "carried")
    world.restart()
    assert agent.turn().hits(last)


def test_patient_history_is_shared_by_replicas_and_expires(state, make_world):
    first = make_world(state=state, history="patient")
    agent = Editor(first, window(3), from_a_database)
    agent.chat(4)
    before = agent.turn()
    agent.world = second = make_world(state=state, history="patient", emulator=first.emulator)
    second.now = first.now
    assert agent.turn().hits(before)
    second.engine.histories.sweep(second.now + 330)
    assert first.engine.histories.keys(before.conversation) == []


def test_replicas_refresh_a_shared_head_once_and_share_the_daily_cap(state, make_world):
    first = make_world(state=state, keep_alive=True, keep_alive_daily_cap_usd=0.003)
    second = make_world(state=state, keep_alive=True, keep_alive_daily_cap_usd=0.003, emulator=first.emulator)
    for number in range(6):
        agent = Agent((first, second)[number % 2], markers="system last")
        agent.messages = [{"role": "user", "content": f"Question {number}"}]
        agent.turn()
    sent = []
    for _ in range(2):
        first.advance(275)
        second.now = first.now
        sent.append(sum(each.engine.keep_alive.refresh_due() for each in (first, second)))
    assert sent == [1, 0]
