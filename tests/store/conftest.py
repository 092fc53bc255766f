import os
from contextlib import ExitStack

import pytest

from tests.store.cluster import Cluster, binaries
from tests.support.world import World


@pytest.fixture(scope="session")
def cluster():
    if not os.environ.get("REQUIRE_POSTGRES"):
        pytest.importorskip("psycopg", reason="the postgres extra is not installed")
        if not binaries():
            pytest.skip("PostgreSQL is not installed")
    with Cluster() as running:
        yield running


@pytest.fixture(params=["sqlite", "postgres"])
def state(request, tmp_path):
    """An empty store of each kind."""
    return str(tmp_path / "state.db") if request.param == "sqlite" else request.getfixturevalue("cluster").new_store()


@pytest.fixture
def make_world(tmp_path):
    with ExitStack() as stack:
        yield lambda via="engine", **settings: stack.enter_context(World(tmp_path, via, **settings))
