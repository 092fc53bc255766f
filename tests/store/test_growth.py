"""No request's work in the store, and no hold of the shared lock, grows with the users, the tools or the rows."""

import logging
import sqlite3
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from itertools import count

import pytest

from keepwarm.policy.governor import Governor
from keepwarm.settings import Settings
from keepwarm.store import base, sqlite, versions
from keepwarm.store.database import open_database
from keepwarm.store.versions import pruning
from tests.policy.test_review import V1, V2, Client, tool
from tests.store.support import counts
from tests.store.test_released import RELEASED, restore
from tests.support.formats import as_release_with_format
from tests.support.world import Agent, World

TOOLS = [tool(f"t{n}") for n in range(50)]
HOLD_REDEFINITIONS = {"rules": [{"change": "description", "action": "hold"}]}


@pytest.fixture
def database(state):
    with closing(open_database(state)) as opened:
        yield opened


class Counted:
    """A connection that counts its statements, and the times that an answer is awaited after some were sent."""

    def __init__(self, connection, work):
        self._connection, self._work = connection, work

    def execute(self, sql, parameters=()):
        self._work["statements"] += 1
        self._work["unanswered"] = 1
        return CountedCursor(self._connection.execute(sql, parameters), self._work)

    def executemany(self, sql, rows):
        for row in rows:
            self.execute(sql, row)


class CountedCursor:
    def __init__(self, cursor, work):
        self._cursor, self._work = cursor, work

    def __getattr__(self, name):
        self._work["round trips"] += self._work.pop("unanswered", 0)
        return getattr(self._cursor, name)


@contextmanager
def counting(database):
    """Gives all the work, and a list with that of each exclusive transaction."""
    total, locked, transaction, rows = Counter(), [], database.transaction, database.rows

    @contextmanager
    def counted_transaction(**options):
        with transaction(**options) as connection:
            yield Counted(connection, work := Counter())
        total.update(work)
        if options.get("exclusive"):
            locked.append(work)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(database, "transaction", counted_transaction)
        patch.setattr(database, "rows", lambda *query: total.update(["statements"]) or rows(*query))
        yield total, locked


@pytest.mark.parametrize("app", ["", "shop"])
@pytest.mark.parametrize("size", [3, 50])
def test_known_tools_cost_a_new_user_a_few_statements_and_one_row(database, size, app):
    governor = Governor(database, Settings(policy=HOLD_REDEFINITIONS))
    for user in range(1, 5):
        before = counts(database)
        with counting(database) as (total, locked):
            Client(governor, f"a-{user}", f"c{user}").send(*TOOLS[:size], app=app)
        assert user == 1 or (total["statements"] <= 6 and not locked)
    assert counts(database) == before | {"tool_set_members": before["tool_set_members"] + 1}


def test_a_tool_of_ones_own_leaves_the_others_shared(database):
    governor = Governor(database, Settings())
    for user in (1, 2, 3, 3, 3):
        Client(governor, f"a-{user}").send(*TOOLS, tool("pay", f"For user {user}."))
    assert (counts(database)["tool_owners"], counts(database)["tool_set_members"]) == (2 * len(TOOLS) + 3, 2)


def test_a_client_that_keeps_picking_other_tools_makes_few_sets(database):
    governor = Governor(database, Settings())
    Client(governor, "a-1").send(*TOOLS)
    for each in TOOLS:
        Client(governor, "a-2").send(each)
    assert counts(database)["tool_set_members"] == 16


def test_a_member_of_a_set_has_had_its_tools(database):
    governor = Governor(database, Settings())
    first, member, stranger = (Client(governor, owner, owner) for owner in ("a-1", "b-2", "b-3"))
    first.send(V1), member.send(V1), first.send(V2)
    versions.rollback(database, "t", by="operator")
    versions.prune(database, [], time.time() + 1)
    assert (Client(governor, member.owner, "later").send(V2), stranger.send(V2)) == ([V1.digest], [])


@pytest.mark.parametrize("state", ["postgres"], indirect=True)
def test_new_and_changed_tools_take_a_few_round_trips_under_the_lock(database):
    client = Client(Governor(database, Settings()), "a-1")
    with counting(database) as (_, locked):
        client.send(*TOOLS, app="shop")
        client.send(*(tool(each.name, "two") for each in TOOLS), app="shop")
    assert [work["round trips"] for work in locked] == [1, 2]


def test_pruning_holds_the_lock_for_short_batches(database, monkeypatch):
    monkeypatch.setattr(pruning, "_AT_ONCE", 5)
    monkeypatch.setattr(base, "_TURN_SECONDS", 0)
    governor = Governor(database, Settings())
    for user in range(1, 40):
        Client(governor, f"a-{user}", f"c{user}").send(V1, tool("pay", f"For user {user}."))
    with counting(database) as (_, locked):
        versions.prune(database, ["c1"], time.time() + 1)
    assert max(work["statements"] for work in locked) <= 10
    assert not any(counts(database).values())


@pytest.fixture
def steps(monkeypatch):
    """Reads a count of the instructions that SQLite has run, in tens, which takes in every row that it looks at."""
    ticks, connect = count(), sqlite.SQLite._connect

    def counted(*arguments):
        connection = connect(*arguments)
        connection.set_progress_handler(lambda: next(ticks) < 0, 10)
        return connection

    monkeypatch.setattr(sqlite.SQLite, "_connect", counted)
    return lambda: next(ticks)


@pytest.mark.parametrize("app", ["", "shop"])
def test_no_request_reads_the_rows_of_other_users(tmp_path, steps, app):
    """The crowd has rows of its own, as a store of format 10 has, and members, and refusals on other keys."""

    def work_beside(crowd):
        with closing(open_database(str(tmp_path / f"{crowd}.db"))) as database:
            governor = Governor(database, Settings(policy=HOLD_REDEFINITIONS))
            for owner in ("a-1", "a-2"):
                Client(governor, owner).send(V1, app=app)
            [(tool_set,)] = database.rows("SELECT tool_set FROM tool_set_members")
            with database.transaction() as connection:
                owner = "INSERT INTO tool_owners VALUES (?, ?, ?, ?, ?, '', 0, 0, '')"
                for n in range(16, 16 + crowd):
                    connection.execute(owner, (V1.digest, f"a-{n:x}", app, 1, ""))
                    connection.execute(owner, (V2.digest, f"{n:x}-1", "other", 0, "hold"))
                    connection.execute("INSERT INTO tool_set_members VALUES (?, ?, ?, 0)", (f"a-f{n}", app, tool_set))
            began = steps()
            changing = Client(governor, "a-3", "changing")
            assert changing.send(V1, app=app) == changing.send(V2, app=app) == [V1.digest]
            assert Client(governor, "a-4", "fresh").send(V2, app=app) == [V1.digest]
            Client(governor, "b-5", "deployed").send(tool(description="three"), app=app)
            return steps() - began

    assert work_beside(2000) <= 1.1 * work_beside(20)


def format_2_with_redefinitions(state, users):
    """Half the users went from a common definition to one of their own, and half the other way."""
    with as_release_with_format(2):
        old = open_database(state)
    with closing(old), old.patiently(60), old.transaction() as connection:
        ids = count(1)
        for user in range(users + 1):
            connection.execute("INSERT INTO tool_versions VALUES (?, 't', ?, '{}', 0)", (f"d{user}", user + 1))
        for user in range(1, users + 1):
            digests = ["d0", f"d{user}"][:: 1 if user % 2 else -1]
            for digest, kinds in zip(digests, ["declare", "description"], strict=True):
                connection.execute("INSERT INTO tool_owners VALUES (?, ?, 1, '', '', 0)", (digest, f"a-{user:x}"))
                entry = "INSERT INTO tool_log VALUES (?, 0, 't', ?, ?, 'allowed', 'client', '', ?)"
                connection.execute(entry, (next(ids), digest, kinds, f"c{user}"))


def test_an_upgrade_is_linear_and_logged(tmp_path, steps, caplog):
    def work_for(users):
        format_2_with_redefinitions(state := str(tmp_path / f"{users}.db"), users)
        began = steps()
        with closing(open_database(state)) as database:
            assert database.rows("SELECT COUNT(*) FROM tool_log WHERE replaces <> ''") == [(users,)]
            return steps() - began

    assert work_for(1000) <= 11 * work_for(100)
    assert "from format 2 to" in caplog.text and "Upgraded the store" in caplog.text


def test_an_upgrade_waits_for_one_that_was_cut_short(state, monkeypatch, caplog):
    format_2_with_redefinitions(state, 2)
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 0.05)
    if state.startswith("postgresql:"):
        monkeypatch.setattr(
            "keepwarm.store.postgres._SETTINGS", "SELECT set_config('lock_timeout', '50', ? = ''), ?, ?, ?"
        )
    with as_release_with_format(2):
        other = open_database(state)
    restart = threading.Thread(target=lambda: open_database(state).close())
    with closing(other), caplog.at_level(logging.WARNING), other.transaction(exclusive=True) as connection:
        connection.execute("SELECT 1").fetchall()
        restart.start()
        while restart.is_alive() and "waiting for a lock" not in caplog.text:
            time.sleep(0.01)
    restart.join()
    assert "waiting for a lock" in caplog.text and "Upgraded the store" in caplog.text


def test_no_request_reads_the_recent_rows_of_an_earlier_release(tmp_path, steps):
    """Those of format 2 name no application, so a query for an application's rows could take in every one."""

    def work_beside(rows):
        folder, dump = tmp_path / str(rows), RELEASED / "format-2.sql"
        folder.mkdir()
        restore(dump, state := str(folder / "state.db"))
        with closing(sqlite3.connect(state)) as old, old:
            columns = ", ".join(name for _, name, *_ in old.execute("PRAGMA table_info(requests)") if name != "id")
            copies = columns.replace("conversation", "'old' || ?", 1)
            copy = f"INSERT INTO requests ({columns}) SELECT {copies} FROM requests ORDER BY id LIMIT 1"
            old.executemany(copy, [(number // 10,) for number in range(rows)])
            old.execute("UPDATE requests SET started = ?, warm_at = ?", [1_800_000_000 - 60] * 2)
        with World(folder, keep_alive=True) as world:
            agent, began = Agent(world, key="dummy"), steps()
            for pause in (5, 400, 5):
                agent.turn()
                world.advance(pause)
            return steps() - began

    assert work_beside(3000) <= 1.1 * work_beside(30)
