from tests.support.fixtures import agent, world, worlds  # noqa: F401
