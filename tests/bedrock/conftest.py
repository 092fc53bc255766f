import pytest

from tests.bedrock.support import Site


@pytest.fixture
def site(tmp_path, monkeypatch):
    with Site(tmp_path, monkeypatch) as site:
        yield site
