from tests.store.conftest import cluster, state  # noqa: F401
from tests.support.fixtures import worlds  # noqa: F401
