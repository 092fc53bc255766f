from tests.support.fixtures import worlds  # noqa: F401
