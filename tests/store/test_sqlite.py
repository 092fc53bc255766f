import math
import random
import re
import sqlite3
import stat
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from keepwarm.engine import background
from keepwarm.errors import StoreError
from keepwarm.store import retention, sqlite, strays
from keepwarm.store.database import open_database
from keepwarm.store.histories import Histories
from keepwarm.store.ledger import Ledger, Row
from tests.gateway.support import until
from tests.support.world import Agent, tool


def files(folder):
    return b"".join(path.read_bytes() for path in folder.glob("state.db*"))


def canaries(folder):
    return {int(n) for n in re.findall(rb"canary(\d+)_", files(folder))}


@pytest.mark.parametrize("made_by_the_user", [False, True])
def test_files_are_their_owners_alone(tmp_path, made_by_the_user):
    path = tmp_path / "new" / "state.db"
    if made_by_the_user:
        path.parent.mkdir(0o700)
        path.touch(0o644)
    with closing(open_database(str(path))):
        modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in (path.parent, *path.parent.iterdir())}
    assert modes == {"new": 0o700, "state.db": 0o600, "state.db-wal": 0o600, "state.db-shm": 0o600}


@pytest.mark.parametrize("kind", ["text", "truncated", "foreign", "newer"])
def test_a_file_that_cannot_be_used_is_reported_and_left_alone(tmp_path, kind):
    path = tmp_path / "state.db"
    if kind in ("truncated", "newer"):
        open_database(str(path)).close()
    if kind in ("text", "truncated"):
        path.write_bytes(b"my notes " * 100 if kind == "text" else path.read_bytes()[:9000])
    else:
        with closing(sqlite3.connect(path, isolation_level=None)) as connection:
            connection.execute("CREATE TABLE t (x)" if kind == "foreign" else "INSERT INTO keepwarm_schema VALUES (99)")
    before = path.read_bytes()
    with pytest.raises(StoreError, match=str(path)):
        open_database(str(path))
    assert path.read_bytes() == before


def test_a_folder_is_not_a_store(tmp_path):
    with pytest.raises(StoreError, match="not a regular file"):
        open_database(str(tmp_path))


def test_damage_found_later_shows_in_the_health_check(make_world):
    world = make_world()
    agent = Agent(world)
    agent.turn()
    ((page,),) = world.ledger.database.rows("SELECT rootpage FROM sqlite_master WHERE name = 'marks'")
    ((size,),) = world.ledger.database.rows("PRAGMA page_size")
    world.ledger.database.close()
    with Path(world.settings.state).open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
    world.restart()
    result = agent.send()
    assert (result.status, result.action) == (200, "passed") and "the store is unavailable" in result.reason
    assert world.engine.store_problem()


def test_forgotten_text_leaves_the_files(make_world, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "_sync", lambda _: None)
    world, chance = make_world(), random.Random(1)
    database, conversations = world.ledger.database, []
    for n in range(12):
        agent = Agent(world, [tool("t0"), tool(f"canary_{n}_", words=chance.randrange(90))], f"Rule canary_{n}_ ")
        agent.turn()
        agent.system += f"\n\nAlso canary_{n}_ ."
        conversations.append((f"canary_{n}_".encode(), agent.turn().conversation))
    chance.shuffle(conversations)
    leaves = "SELECT data FROM blobs WHERE is_branch = 0"
    before = set(database.rows(leaves))
    assert all(canary in files(tmp_path) for canary, _ in conversations[:3])
    for _, conversation in conversations[:10]:
        retention.forget(database, conversation)
    assert database.scrub()
    left, compressed = files(tmp_path), before - set(database.rows(leaves))
    assert [canary for canary, _ in conversations[:10] if canary in left] == []
    assert len(compressed) > 10
    assert not any(data in left for (data,) in compressed)


@pytest.mark.parametrize("small_bytes", [2**30, 0], ids=["small", "large"])
def test_no_copy_stays_behind_where_a_row_used_to_be(tmp_path, monkeypatch, small_bytes):
    """Rows that grow, and then go out of order, make SQLite move their neighbours between pages."""
    monkeypatch.setattr(sqlite, "_SMALL_BYTES", small_bytes)
    with closing(open_database(str(tmp_path / "state.db"))) as database:
        ledger, chance = Ledger(database), random.Random(1)
        rows = [Row(conversation=f"c{n}", started=0) for n in range(4000)]
        for n, row in enumerate(rows):
            row.changes = "x" * chance.randrange(300) + f"canary{n}_"
            ledger.begin(row, None, ())
            if n > 5:
                rows[n - 5].error = "e" * chance.randrange(80)
                ledger.finish(rows[n - 5])
        chance.shuffle(order := [*range(4000)])
        for start in range(0, 3000, 20):
            retention._delete(database, [f"c{n}" for n in order[start : start + 20]], 1)
        assert database.scrub(thorough=False) and canaries(tmp_path) > set(order[3000:])
        assert retention.scrub(database)
        assert canaries(tmp_path) == set(order[3000:])


def test_no_copy_of_a_patient_history_stays_behind(tmp_path):
    with closing(open_database(str(tmp_path / "state.db"))) as database:
        histories, chance = Histories(database), random.Random(3)
        expiries = [chance.randrange(1, 11) for _ in range(3000)]
        for n, expires in enumerate(expiries):
            conversation, source = f"c{chance.random()}", b"x" * chance.randrange(300) + b"canary%d_" % n
            histories.keep(conversation, 0, [(b"key", source)], expires)
        for now in range(1, 6):
            histories.sweep(now)
            kept = {n for n, expires in enumerate(expiries) if expires > now}
            assert canaries(tmp_path) == kept
        assert database.rows("SELECT COUNT(*) FROM history_messages") == [(len(kept),)]


def test_a_busy_store_is_scrubbed_once_even_if_the_process_that_deleted_was_killed(make_world, monkeypatch):
    world, scrubs = make_world(retention_days=1), []
    for age in (2 * 86400, 0):
        world.now = time.time() - age
        Agent(world).turn()
    assert retention.expire(world.ledger.database, time.time() - 86400) == 1
    monkeypatch.setattr(world.ledger.database, "file_bytes", lambda: 2**30)
    monkeypatch.setattr(world.ledger.database, "scrub", lambda thorough: scrubs.append(thorough) or True)
    monkeypatch.setattr(retention, "claim", lambda *_: True)
    for _ in range(2):
        background.Housekeeping(world.engine, lambda: math.inf).run_due()
    assert scrubs == [True, False]


WRITER = """
import os, random, sys, time
from keepwarm.store.database import open_database
from keepwarm.store.ledger import Ledger, Row
ledger, chance = Ledger(open_database(sys.argv[1])), random.Random(1)
rows = []
while not os.path.exists(sys.argv[2]):
    rows.append(Row(conversation=f"c{chance.random()}", started=0, reason="r" * chance.randrange(6000)))
    ledger.begin(rows[-1], None, [(chance.getrandbits(60), 0)])
    earlier = rows[len(rows) // 2]
    earlier.error = "e" * chance.randrange(300)
    ledger.finish(earlier)
    time.sleep(0.001)
print(sum(len(row.reason) + len(row.error or "") for row in rows))
"""


def test_scrubbing_beside_another_process_that_writes_harms_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "_SMALL_BYTES", 2**20)
    monkeypatch.setattr(sqlite, "_PAGES_AT_ONCE", 20)
    cleared, clear = [], strays.Pages.clear
    monkeypatch.setattr(strays.Pages, "clear", lambda pages, numbers: cleared.append(clear(pages, numbers)))
    with closing(open_database(path := str(tmp_path / "state.db"))) as database:
        stop, deadline = tmp_path / "stop", time.monotonic() + 30
        with subprocess.Popen([sys.executable, "-c", WRITER, path, stop], stdout=subprocess.PIPE) as writer:
            try:
                while len(cleared) < 5 and time.monotonic() < deadline:
                    database.scrub()
                    time.sleep(0.02)
            finally:
                stop.touch()
            written = int(writer.stdout.read())
        assert cleared and database.rows("PRAGMA integrity_check") == [("ok",)]
        assert sum(len(row.reason) + len(row.error or "") for row in Ledger(database).rows()) == written


def test_scrubbing_says_when_a_reader_is_in_the_way(make_world, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 0)
    world = make_world()
    Agent(world).turn()
    with closing(sqlite3.connect(world.settings.state)) as reader:
        reader.executescript("BEGIN; SELECT * FROM requests")
        assert not world.ledger.database.scrub()
    assert world.ledger.database.scrub()


def test_retention_runs_in_the_background(make_world, tmp_path):
    world = make_world(retention_days=1e-6)
    world.now = time.time()
    Agent(world, [tool("t0"), tool("canary")]).turn()
    world.now += 60
    stop, deadline = background.start(world.engine).stop, time.monotonic() + 20
    while b"canary" in files(tmp_path) and time.monotonic() < deadline:
        time.sleep(0.05)
    stop.set()
    assert b"canary" not in files(tmp_path)
    assert not [*world.ledger.rows()]


def test_a_default_process_keeps_what_another_keeps_for_longer(make_world):
    world = make_world()
    for age_in_days in (400, 200):
        world.now = time.time() - age_in_days * 86400
        Agent(world).turn()
    world.now = time.time()
    retention.agree(world.ledger.database, 365 * 86400, time.time(), is_default=False)
    stop, deadline = background.start(world.engine).stop, time.monotonic() + 20
    while len([*world.ledger.rows()]) == 2 and time.monotonic() < deadline:
        time.sleep(0.05)
    stop.set()
    assert [round((time.time() - row.started) / 86400) for row in world.ledger.rows()] == [200]


@pytest.mark.parametrize("via", ["engine", "gateway"])
def test_new_state_is_on_the_disk_before_the_reply(make_world, monkeypatch, via):
    monkeypatch.setattr(sqlite, "_FLUSH_SECONDS", 1000)
    agent, flushes = Agent(make_world(via)), []

    def slow_sync(_):
        if not isinstance(threading.current_thread(), threading.Timer):  # an earlier test's store may still flush
            time.sleep(0.2)
            flushes.append(1)

    monkeypatch.setattr(sqlite, "_sync", slow_sync)
    agent.turn()
    assert len(flushes) == 1
    agent.tools.append(tool("new"))
    agent.turn()
    assert len(flushes) == 2


def test_a_closed_store_is_not_opened_again_for_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "_FLUSH_SECONDS", 1000)
    monkeypatch.setattr(sqlite, "_LOG_BYTES", 0)
    with closing(open_database(str(tmp_path / "state.db"))) as other:
        database = open_database(str(tmp_path / "state.db"))
        database.close()
        database._settle()
        other.rows("SELECT 1")
    assert [path.name for path in tmp_path.iterdir()] == ["state.db"]


def test_checkpoints_hold_the_writers_lock(tmp_path, monkeypatch):
    path, locked, connect = tmp_path / "state.db", [], sqlite.SQLite._connect

    def on_statement(sql):
        if "wal_checkpoint(PASSIVE)" in sql:
            with closing(sqlite3.connect(path, timeout=0)) as writer:
                try:
                    writer.execute("BEGIN IMMEDIATE")
                    locked.append(False)
                except sqlite3.OperationalError:
                    locked.append(True)

    def traced(*arguments):
        connection = connect(*arguments)
        connection.set_trace_callback(on_statement)
        return connection

    monkeypatch.setattr(sqlite.SQLite, "_connect", traced)
    with closing(open_database(str(path))) as database:
        assert database.rows("PRAGMA wal_autocheckpoint") == [(0,)]  # SQLite's own would not hold it
        with database.transaction() as connection:
            connection.execute("INSERT INTO secrets VALUES ('filler', zeroblob(17000000))")
        until(lambda: path.stat().st_size > 17_000_000)
        assert set(locked) == {True}
