import pytest

from keepwarm import Toolbox


@pytest.fixture
def make_box(tmp_path, monkeypatch):
    """Toolboxes that share the test's default store, as two runs of one program would."""
    monkeypatch.chdir(tmp_path)
    boxes = []

    def make(*servers, policy=None, **options):
        if policy is not None:
            (tmp_path / "keepwarm.toml").write_text(policy)
        boxes.append(box := Toolbox(**{"startup_timeout": 60, **options}))
        for server in servers:
            box.add_mcp(server.config)
        return box

    yield make
    for box in boxes:
        box.close()


@pytest.fixture
def box(make_box):
    return make_box()
