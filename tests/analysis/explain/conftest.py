import json

import pytest
from click.testing import CliRunner

from keepwarm.cli import main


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
