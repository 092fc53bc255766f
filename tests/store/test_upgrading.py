"""Who may change a store's format, and what that does to the processes that use it."""

import re
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

from keepwarm.cli import main
from keepwarm.errors import StoreError
from keepwarm.store import base, retention, upgrading
from keepwarm.store.base import MIGRATIONS
from keepwarm.store.database import connect_to, open_database
from tests.support.formats import as_release_with_format
from tests.support.world import Agent, tool

RELEASED_FORMAT = 10
NEWER_RELEASE = """
import pathlib, sys
from keepwarm.cli import main
from keepwarm.store.base import MIGRATIONS
MIGRATIONS.append(pathlib.Path(sys.argv.pop(1)))
main()
"""


@pytest.fixture(autouse=True)
def _quick_looks(monkeypatch):
    monkeypatch.setattr(upgrading, "_LOOKS", 3)
    monkeypatch.setattr(upgrading, "_MOST_SECONDS_BETWEEN_LOOKS", 0.05)


@pytest.fixture
def old_state(request, state):
    if state.startswith("postgresql:"):  # A session of 0.1.0 counts for every schema of its database.
        cluster = request.getfixturevalue("cluster")
        state = cluster.url(cluster.new_database())
    with as_release_with_format(RELEASED_FORMAT):
        open_database(state).close()
    return state


def keepwarm(*arguments):
    return CliRunner().invoke(main, arguments)


def format_of(state):
    with closing(connect_to(state)) as database:
        return database.stored_version()


@contextmanager
def used_as_by_0_1_0(state, name="keepwarm"):
    """An idle connection that has done that release's housekeeping, and announces nothing."""
    if state.startswith("postgresql:"):
        import psycopg

        connection = psycopg.connect(state, application_name=name, autocommit=True)
    else:
        connection = sqlite3.connect(state)
    with closing(connection):
        connection.execute("SELECT 1 FROM secrets" if name == "keepwarm" else "SELECT 1 FROM bookmark").fetchall()
        yield


def newer_release(tmp_path, migration, *arguments):
    (path := tmp_path / "next.sql").write_text(migration)
    command = [sys.executable, "-c", NEWER_RELEASE, path, *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("name", ["keepwarm", "billing"])
def test_only_migrate_upgrades_a_store_that_is_in_use(old_state, name):
    with used_as_by_0_1_0(old_state, name):
        for command in (["usage"], ["tools", "list"], ["forget", "c"]):
            refused = keepwarm(*command, "--state", old_state)
            assert (refused.exit_code, "run `keepwarm migrate`" in refused.stderr) == (1, True)
        with pytest.raises(StoreError, match="another process is using it"):
            open_database(old_state)
        assert format_of(old_state) == RELEASED_FORMAT
        migrated = keepwarm("migrate", "--state", old_state)
    assert (migrated.exit_code, format_of(old_state)) == (0, len(MIGRATIONS))
    assert "step 1 of" in migrated.stderr and "0.1.0 cannot use it" in migrated.stderr
    assert "nothing to do" in keepwarm("migrate", "--state", old_state).stdout


def test_a_process_of_this_release_is_seen_in_its_own_store_alone(cluster):
    first, second = cluster.new_store(), cluster.new_store()
    with closing(open_database(first)), closing(connect_to(first)) as same, closing(open_database(second)) as other:
        assert (same.is_used_by_others(), other.is_used_by_others()) == (True, False)


def test_workers_that_start_together_upgrade_a_store_that_nobody_else_uses(old_state, monkeypatch):
    monkeypatch.setattr(upgrading, "_LOOKS", 40)
    barrier = threading.Barrier(6)

    def start(_):
        barrier.wait()
        return open_database(old_state)

    with ThreadPoolExecutor(6) as pool:
        opened = [*pool.map(start, range(6))]
    assert {database.stored_version() for database in opened} == {len(MIGRATIONS)}
    for database in opened:
        database.close()


def test_a_connection_that_failed_to_open_is_not_taken_for_another_process(tmp_path, monkeypatch):
    failed = []  # This keeps the garbage collector from closing it.

    def read_and_fail(connection, _):
        failed.append(connection)
        sqlite3.Connection.execute(connection, "SELECT * FROM sqlite_master").fetchall()
        raise sqlite3.OperationalError("database is locked")

    path = str(tmp_path / "state.db")
    open_database(path).close()
    with monkeypatch.context() as patched, pytest.raises(StoreError, match="database is locked"):
        patched.setattr("keepwarm.store.sqlite._Connection.execute", read_and_fail)
        connect_to(path)
    with closing(connect_to(path)) as database:
        assert not database.is_used_by_others()


def test_migrate_creates_a_store(state):
    assert "Created the store" in keepwarm("migrate", "--state", state).stdout
    assert format_of(state) == len(MIGRATIONS)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_long_statement_can_be_interrupted_and_leaves_nothing(state, tmp_path, how):
    open_database(state).close()
    endless = """CREATE TABLE begun (x INTEGER);
CREATE TABLE slow AS WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT COUNT(*) AS c FROM n;
"""
    with newer_release(tmp_path, endless, "migrate", "--state", state) as process:
        try:
            next(line for line in process.stderr if "step 2 of 2" in line)
            time.sleep(0.1)
            process.send_signal(how)
            assert process.wait(20) == 130
        finally:
            process.kill()
        assert f"Interrupted. The store has format {len(MIGRATIONS)}." in process.stderr.read()
    with closing(open_database(state)) as database, database.transaction(exclusive=True) as connection:
        assert not database.has_table(connection, "begun")


def test_this_release_keeps_running_while_the_next_one_migrates(make_world, state, tmp_path):
    world = make_world(state=state, record=True, history="patient")
    agent, database = Agent(world), world.ledger.database
    agent.turn()
    agent.tools.append(tool("new"))
    before = agent.turn()
    tables = [name for name in schema(tmp_path / "now.db", len(MIGRATIONS)) if not name.startswith("keepwarm_")]
    additions = "".join(f"ALTER TABLE {table} ADD COLUMN later TEXT NOT NULL DEFAULT '';\n" for table in tables)
    additions += "CREATE TABLE later (x INTEGER);\nCREATE INDEX requests_later ON requests (later);\n"

    with newer_release(tmp_path, additions, "migrate", "--state", state) as process:
        while process.poll() is None:
            assert Agent(world, key="other").turn().status == 200
            time.sleep(0.05)
    assert (process.returncode, format_of(state)) == (0, len(MIGRATIONS) + 1)

    for restart in (False, True):
        if restart:
            world.restart()
        agent.tools.append(tool(f"after_{restart}"))
        after = agent.turn()
        assert (after.action, after.hits(before), world.engine.store_problem()) == ("carried", True, None)
        before = after
    assert keepwarm("usage", "--state", state).exit_code == 0
    assert retention.forget(database, after.conversation) == 4


def test_a_release_that_is_too_old_for_the_format_stops(state):
    with closing(open_database(state)) as database:
        with database.transaction() as connection:
            connection.execute("INSERT INTO keepwarm_schema VALUES (99)")
            connection.execute("INSERT INTO keepwarm_compatibility VALUES (99, ?)", (len(MIGRATIONS) + 1,))
        with pytest.raises(StoreError, match="upgraded by a newer keepwarm"):
            database.verify()


def schema(path, version):
    """By table: its columns, and its unique indexes."""
    with as_release_with_format(version), closing(open_database(str(path))) as database:
        tables = database.rows("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'")
        columns = 'SELECT name, type, "notnull" AND dflt_value IS NULL FROM pragma_table_info(?)'
        unique = 'SELECT name FROM pragma_index_list(?) WHERE "unique"'
        return {table[0]: (set(database.rows(columns, table)), set(database.rows(unique, table))) for table in tables}


@pytest.mark.parametrize("version", range(upgrading.OLDEST_COMPATIBLE_FORMAT, len(MIGRATIONS)))
def test_later_migrations_only_add_what_an_older_release_can_ignore(tmp_path, version):
    now = schema(tmp_path / "now.db", len(MIGRATIONS))
    for table, (columns, unique) in schema(tmp_path / "then.db", version).items():
        assert (columns <= now[table][0], unique) == (True, now[table][1]), table
        assert [name for name, _, is_required in now[table][0] - columns if is_required] == [], table


def test_every_insert_names_its_columns_so_that_a_later_release_can_add_one():
    sources = Path(base.__file__).parent.rglob("*.py")
    unnamed = re.compile(r"INSERT INTO (?!\{table\} SELECT \* FROM rebuilding)\S+\s+(?:VALUES|SELECT)")
    assert [found for path in sources for found in unnamed.findall(path.read_text(encoding="utf-8"))] == []
