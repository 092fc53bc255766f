from tests.planner.conftest import worlds  # noqa: F401
from tests.store.conftest import cluster, state  # noqa: F401
