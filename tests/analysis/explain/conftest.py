import json
from contextlib import closing

import pytest
from click.testing import CliRunner

from keepwarm.cli import main
from keepwarm.emulator import Emulator
from keepwarm.engine import Engine
from keepwarm.settings import Settings
from keepwarm.store.database import open_database


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(main, ["explain", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def explain(cli, tmp_path):
    """Writes each text to a file, and gives what `explain --json` prints for them."""

    def run(*contents, options=()):
        paths = [tmp_path / f"log{index}.jsonl" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        result = cli(*paths, *options, "--json")
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return run


@pytest.fixture
def through(tmp_path):
    def start(**settings):
        emulator = Emulator()
        engine = Engine(Settings(**settings), database, lambda: emulator.now)
        return {"emulator": emulator, "engine": engine}

    with closing(open_database(str(tmp_path / "state.db"))) as database:
        yield start
