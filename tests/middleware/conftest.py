import pytest

import keepwarm
from tests.middleware.agent import upstream


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state.db"


@pytest.fixture
def ours(state):
    middleware = keepwarm.Middleware(state=state)
    yield middleware
    middleware.close()


@pytest.fixture
def emulator():
    return upstream()
