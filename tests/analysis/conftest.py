from contextlib import closing

import pytest

from tests.support.site import Site


@pytest.fixture
def site(tmp_path):
    with closing(Site(tmp_path / "state.db")) as site:
        yield site
