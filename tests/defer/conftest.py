from tests.planner.conftest import worlds  # noqa: F401
