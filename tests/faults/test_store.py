"""The store fails under a running gateway, and comes back."""

import json
import os
import resource
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from keepwarm.errors import StoreError
from keepwarm.store import base, sqlite
from keepwarm.store.database import open_database
from tests.faults.drills import FULL_REPLY
from tests.gateway.support import Served, until
from tests.store.cluster import PASSWORD, pgbouncer
from tests.support.world import Agent, tool


def under_way(gateway, **options):
    agent = Agent(gateway, **options)
    agent.turn()
    agent.tools.append(tool("new"))
    return agent, agent.turn()


def rides_out(gateway, outage):
    """Thinking over a carried change waits for the store. The rest goes on. Afterwards nothing is missing."""
    (thinker, before), (plain, _) = under_way(gateway), under_way(gateway, thinking=False, key="other")
    with outage:
        refused, passed = thinker.send(), plain.send()
        assert (refused.status, refused.headers["x-should-retry"]) == (503, "true")
        assert (passed.status, passed.action, passed.inserted) == (200, "passed", [])
        assert gateway.get("/healthz").status == 503
    assert thinker.turn().hits(before)
    assert gateway.get("/healthz").status == 200


@pytest.fixture
def short_waits(monkeypatch, state):
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 0.05)
    if state.startswith("postgres"):
        from keepwarm.store.postgres import _Session

        monkeypatch.setattr(_Session, "apply_settings", lambda session: session.execute("SET lock_timeout = '50ms'"))


@contextmanager
def locked(state):
    with closing(open_database(state)) as other, other.transaction() as connection:
        if state.startswith("postgres"):
            connection.execute("LOCK requests, secrets IN EXCLUSIVE MODE")
            connection.execute("SELECT 1").fetchall()
        yield


@contextmanager
def stopped(cluster):
    cluster.crash()
    try:
        yield
    finally:
        cluster.start()


def test_the_store_is_locked(short_waits, make_gateway, state):
    rides_out(make_gateway(state=state), locked(state))


def test_postgres_is_restarted(make_gateway, cluster, caplog):
    gateway = make_gateway(state=cluster.new_store())
    rides_out(gateway, stopped(cluster))
    agent, before = under_way(gateway)
    with stopped(cluster):
        pass
    assert agent.turn().hits(before)  # on connections that died while idle
    assert "The store postgresql://127.0.0.1" in caplog.text
    assert PASSWORD not in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's file size")
def test_the_disk_is_full(upstream, tmp_path):
    @contextmanager
    def full(pid):
        before = resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        yield
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)

    with Served(upstream, tmp_path / "state.db", PYTHONDONTWRITEBYTECODE="1") as gateway:
        rides_out(gateway, full(gateway.process.pid))
    with closing(open_database(str(tmp_path / "state.db"))) as store:
        assert store.rows("PRAGMA integrity_check") == [("ok",)]


def test_a_policy_lets_nothing_through_without_the_store(short_waits, make_gateway, upstream):
    gateway = make_gateway(policy={"rules": [{"name": "rm", "action": "deny"}]})
    assert gateway.engine.enforcing
    with locked(gateway.settings.state):
        assert (Agent(gateway).send().status, upstream.seen) == (503, [])


def test_thinking_goes_as_it_came_to_a_model_that_does_not_check(short_waits, gateway):
    agent, _ = under_way(gateway, model="claude-opus-5")
    with locked(gateway.settings.state):
        assert (agent.send().status, agent.send().action) == (200, "passed")


def test_the_store_fails_while_a_reply_is_on_its_way(short_waits, make_gateway, upstream, state):
    gateway = make_gateway(state=state)
    (agent, _), lock = under_way(gateway), locked(state)
    agent.tools.append(tool("newer"))
    upstream.script.append(lambda h: (lock.__enter__(), h.emulate()))
    unsaved = agent.turn(*FULL_REPLY[1:])
    lock.__exit__(None, None, None)
    after = agent.turn()
    assert (after.hits(unsaved), after.action) == (True, "unchanged")


def test_callers_do_not_queue_up_behind_a_store_that_hangs(short_waits, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "BUSY_SECONDS", 0.05)
    monkeypatch.setattr(base, "_SHED_SECONDS", 1000)
    with closing(open_database(state := str(tmp_path / "state.db"))) as store, locked(state):
        for why in ("database is locked", "is not answering"):
            with pytest.raises(StoreError, match=why), store.transaction():
                pass


@pytest.mark.parametrize("outage", ["frozen", "without_its_standby"])
def test_postgres_stops_answering(make_gateway, cluster, monkeypatch, outage):
    gateway = make_gateway(state=cluster.new_store())
    (thinker, before), (plain, _) = under_way(gateway), under_way(gateway, thinking=False, key="other")
    with getattr(cluster, outage)(), monkeypatch.context() as patch:
        patch.setattr("keepwarm.store.postgres.BUSY_SECONDS", 0.2)
        patch.setattr(gateway.engine.ledger.database, "patience", 0.2)
        assert (thinker.send().status, plain.send().action, gateway.get("/healthz").status) == (503, "passed", 503)
        if outage == "without_its_standby":  # no abandoned commit keeps its server process
            until(lambda: not cluster.execute("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'"))
    assert thinker.turn().hits(before)
    assert gateway.get("/healthz").status == 200


def keeps_conversations_apart(gateway):
    def converse(n):
        agent = Agent(gateway, key=f"key{n}")
        results = [agent.turn()]
        for turn in range(4):
            agent.tools.append(tool(f"new{turn}", description="Größe 日本語"))
            results.append(agent.turn())
        assert [result.action for result in results] == ["new"] + ["carried"] * 4
        return {result.conversation for result in results}

    with ThreadPoolExecutor(3) as pool:
        ids = [conversation for found in pool.map(converse, range(3)) for conversation in found]
    assert sorted(row.conversation for row in gateway.engine.ledger.rows("status = 200")) == sorted(ids * 5)
    assert len(set(ids)) == 3


def test_a_database_without_an_encoding(make_gateway, cluster):
    keeps_conversations_apart(make_gateway(state=cluster.url(cluster.new_database("SQL_ASCII"))))


def test_a_database_that_cannot_hold_all_text_is_refused(cluster):
    with pytest.raises(StoreError, match="encoding LATIN1"):
        open_database(cluster.url(cluster.new_database("LATIN1")))


@pytest.mark.skipif(not (pgbouncer() or os.environ.get("REQUIRE_POSTGRES")), reason="pgbouncer is not installed")
def test_a_pooler_in_transaction_mode(make_gateway, cluster):
    with cluster.pooler() as port:
        gateway = make_gateway(state=cluster.url(cluster.new_database(), port))
        keeps_conversations_apart(gateway)
        store = gateway.engine.ledger.database
        with store.transaction() as connection:
            assert connection.execute("SHOW lock_timeout").fetchall() == [("4s",)]
        assert store.rows("SHOW lock_timeout") == [("0",)]  # nothing is left for the pooler's other clients


def is_refused_as(gateway, agent, cause):
    assert agent.send().status == 503
    assert Agent(gateway, thinking=False).send().action == "passed"
    health = gateway.get("/healthz")
    assert (health.status, json.loads(health.body)) == (503, {"status": f"the store {cause}"})


@pytest.mark.parametrize("loss", ["folder", "replaced", "log"])
def test_the_files_go_while_it_runs(make_gateway, tmp_path, loss):
    state = tmp_path / "folder" / "state.db"
    agent, _ = under_way(gateway := make_gateway(state=str(state)))
    os.remove(f"{state}-wal") if loss == "log" else shutil.rmtree(state.parent)
    if loss == "replaced":
        open_database(str(state)).close()
    is_refused_as(gateway, agent, "was deleted or replaced while in use")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("INSERT INTO keepwarm_schema VALUES (999)", "was upgraded by a newer keepwarm"),
        ("DELETE FROM secrets", "was deleted or replaced while in use"),
    ],
)
def test_another_process_makes_it_another_store(make_gateway, state, change, cause):
    agent, _ = under_way(gateway := make_gateway(state=state))
    with closing(open_database(state)) as other, other.transaction() as connection:
        connection.execute(change)
    is_refused_as(gateway, agent, cause)
    assert len([*gateway.engine.ledger.rows()]) == 2
