from contextlib import ExitStack

import pytest

from tests.gateway.support import Gateway, Upstream
from tests.store.conftest import cluster, make_world, state  # noqa: F401


@pytest.fixture
def upstream():
    with Upstream() as server:
        yield server


@pytest.fixture
def make_gateway(upstream, tmp_path):
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Gateway(upstream, tmp_path, **settings))


@pytest.fixture
def gateway(make_gateway):
    return make_gateway()


@pytest.fixture(autouse=True)
def _nothing_went_wrong_unseen(caplog):
    yield
    assert [record.exc_text or record.exc_info for record in caplog.get_records("call") if record.exc_info] == []
