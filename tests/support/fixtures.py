import logging

import pytest

from tests.support.world import Agent, World


@pytest.fixture
def worlds(tmp_path_factory, caplog):
    """Makes worlds. A fault inside keepwarm fails the test, though the engine would forward the request."""
    made = []

    def make(**options):
        made.append(World(tmp_path_factory.mktemp("world"), **options))
        return made[-1]

    yield make
    for world in made:
        world.close()
    assert not [record.exc_text for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


@pytest.fixture
def world(worlds):
    return worlds()


@pytest.fixture
def agent(world):
    return Agent(world)
