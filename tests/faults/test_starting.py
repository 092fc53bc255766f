"""Starting while the database is away."""

from contextlib import closing

import pytest
from click.testing import CliRunner

from keepwarm.cli import main
from keepwarm.errors import StoreError, StoreUnreachable
from keepwarm.store.database import open_database
from tests.faults.operations import PHASES, outage
from tests.gateway.support import Served, until
from tests.store.cluster import PASSWORD, free_port


def test_an_outage_is_told_from_a_wrong_setting(cluster, tmp_path):
    def is_outage(url):
        with pytest.raises(StoreError) as caught:
            open_database(url)
        return isinstance(caught.value, StoreUnreachable)

    right, closed = cluster.url(), free_port()
    wrong_password = right.replace(PASSWORD, "wrong")
    assert is_outage(cluster.url(port=closed))
    assert is_outage(f"postgresql:///keepwarm?host={tmp_path}")
    assert not is_outage(wrong_password)
    assert not is_outage(wrong_password.replace("/postgres", f",127.0.0.1:{closed}/postgres"))
    assert not is_outage(right.replace(f":{PASSWORD}", ""))
    assert not is_outage(cluster.url("absent"))
    assert not is_outage(f"{right}?sslmode=require")
    assert not is_outage(f"{right}?sslmode=maybe")
    assert not is_outage(f"{right}?connect_timeout=soon")


def test_the_outage_drill(cluster, upstream, tmp_path):
    counts = outage(cluster, upstream, tmp_path)
    assert all(counts[phase]["unaltered"] for phase in PHASES)
    assert counts["replica added"]["altered: told to retry"] and counts["database back"]["altered"]


def test_a_wrong_setting_stops_it_whether_or_not_the_database_is_there(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("keepwarm.gateway.workers.configure_logging", lambda _: None)
    (tmp_path / "bad.toml").write_text('[[policy.rules]]\naction = "forbid"')
    for options, named in [
        (["--state", cluster.url().replace(PASSWORD, "wrong")], "password authentication failed"),
        (["--state", cluster.url(port=free_port()), "--config", str(tmp_path / "bad.toml")], "forbid"),
    ]:
        result = CliRunner().invoke(main, ["serve", "--port", "0", *options])
        assert (result.exit_code, named in result.output) == (1, True)


def test_a_policy_holds_until_the_store_is_reached_and_a_foreign_one_is_left_alone(cluster, upstream, tmp_path):
    state = cluster.new_store()
    with closing(open_database(state)) as database:
        with database.transaction() as connection:
            connection.execute("INSERT INTO keepwarm_schema VALUES (999)")
        (tmp_path / "policy.toml").write_text('[[policy.rules]]\nname = "wipe"\naction = "deny"')
        cluster.crash()
        try:
            gateway = Served(upstream, state, "--config", str(tmp_path / "policy.toml"))
        finally:
            cluster.start()
        with gateway:
            until(lambda: any("newer keepwarm" in line for line in gateway.log))
            assert (gateway.ask().status, gateway.get("/healthz").status, upstream.seen) == (503, 503, [])
            with pytest.raises(AssertionError, match="newer keepwarm"):
                Served(upstream, state)
            with database.transaction(checked=False) as connection:
                connection.execute("DELETE FROM keepwarm_schema WHERE version = 999")
            until(lambda: gateway.get("/healthz").status == 200)
            assert gateway.ask().headers["keepwarm-action"] == "new"
