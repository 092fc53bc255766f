import json
import logging
import socket
import sys
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count
from select import select

import pytest

from keepwarm.errors import StoreError
from keepwarm.store.database import open_database
from tests.store.cluster import PASSWORD
from tests.support.world import Agent, prose, tool

BURSTS = 6


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://keepwarm:hush@127.0.0.1:{port}/postgres",
        "postgres://keepwarm@127.0.0.1:{port}/postgres?password=hush",
        "postgresql://keepwarm:hush@127.0.0.1:{port}/postgres?nonsense=1",
        "postgresql://keepwarm:a@hush@127.0.0.1:{port}/postgres",
        "postgresql://localhost:{port}/hush@127.0.0.1/postgres",
        "postgresql://keepwarm:hush%zz@127.0.0.1:{port}/postgres",
        "postgresql://keepwarm:hush@[::1/postgres",
        "postgresql+psycopg://keepwarm:hush@127.0.0.1:{port}/postgres",
        "host=127.0.0.1 password=hush",
    ],
)
def test_no_error_shows_the_password(cluster, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError) as caught:
        open_database(url.format(port=cluster.port))
    assert "hush" not in "".join(traceback.format_exception(caught.value))
    assert not [*tmp_path.iterdir()]


def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "keepwarm.store.postgres", raising=False)
    with pytest.raises(StoreError, match=r"pip install 'keepwarm\[postgres\]'"):
        open_database("postgresql://127.0.0.1/keepwarm")


def test_commits_are_durable_whatever_the_servers_default(cluster):
    with closing(open_database(cluster.new_store() + "%20-csynchronous_commit%3Doff")) as database:
        assert database.rows("SHOW synchronous_commit") == [("on",)]
        assert PASSWORD not in database.name


def test_an_unchanged_request_takes_few_round_trips(cluster, make_world):
    trips, counting = [], threading.Event()

    def relay(listener):
        """Holds the server's answers until the client has fallen silent, so each delivery is one wait."""
        client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", cluster.port))
        for each in (client, server):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with client, server, suppress(OSError):
            while data := client.recv(2**20):
                server.sendall(data)
                while not select([client], [], [], 0.1 * counting.is_set() + 0.001)[0]:
                    if select([server], [], [], 0)[0]:
                        trips.append(1)
                        client.sendall(server.recv(2**20))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=(listener,), daemon=True).start()
        state = cluster.new_store().replace(f":{cluster.port}/", f":{listener.getsockname()[1]}/")
        agent = Agent(make_world(state=state))
        for _ in range(41):  # until the driver has prepared its statements, and counts are stored in batches
            agent.turn()
        counting.set()
        trips.clear()
        assert agent.turn().action == "unchanged"
    assert 2 < len(trips) <= 10  # Three ask what was sent before, and what is cached in each world.


def test_bursts_on_one_cold_prefix_never_deadlock_two_replicas(cluster, make_world, caplog):
    """Three in ten are answered with a 529, so claims are taken, given up and taken again in every order."""
    state, upstream_lock, sent = cluster.new_store(), threading.Lock(), count()
    first = make_world(state=state)
    replicas = first, make_world(state=state, emulator=first.emulator)
    handle, overloaded = first.emulator.handle, b'{"type":"error","error":{"type":"overloaded_error","message":"Busy"}}'

    def upstream(path, headers, raw):
        with upstream_lock:
            if next(sent) % 10 in (0, 1, 5):
                return 529, {}, overloaded
            response = handle("POST", path, headers, raw)
            return response.status, response.headers, response.body

    def ask(burst, number):
        agent = Agent(replicas[number % 2], [tool(f"b{burst}", words=2500)], prose(burst, 2500), markers="tools system")
        agent.messages = [{"role": "user", "content": f"Question {number}"}]
        body = json.dumps(agent.request() | {"stream": True}).encode()
        return agent.world.send("/v1/messages", {"x-api-key": "key", "anthropic-version": "2023-06-01"}, body)[0]

    for replica in replicas:
        replica._direct = upstream
    with ThreadPoolExecutor(10) as pool:
        statuses = [status for burst in range(BURSTS) for status in pool.map(ask, [burst] * 10, range(10))]
    assert Counter(statuses) == {200: 7 * BURSTS, 529: 3 * BURSTS}
    assert Counter(row.status for row in first.ledger.rows()) == Counter(statuses)
    assert [record.message for record in caplog.records if record.levelno >= logging.ERROR] == []
    assert "deadlock detected" not in (cluster.folder / "log").read_text()  # The store would have tried again.
    assert sum(entry.usage.read == 0 for entry in first.emulator.requests) == BURSTS
