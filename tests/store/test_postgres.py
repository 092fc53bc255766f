import socket
import sys
import threading
import traceback
from contextlib import closing, suppress
from select import select

import pytest

from keepwarm.errors import StoreError
from keepwarm.store.database import open_database
from tests.store.cluster import PASSWORD
from tests.support.world import Agent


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
        for _ in range(8):  # until the driver has prepared its statements
            agent.turn()
        counting.set()
        trips.clear()
        assert agent.turn().action == "unchanged"
    assert 2 < len(trips) <= 9  # Four ask what a young application does, and what is cached in each world.
