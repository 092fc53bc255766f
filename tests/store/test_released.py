"""Stores written by earlier releases. The files in released/ are never written again: a new format adds its own."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from keepwarm.engine import Call, Engine
from keepwarm.settings import Settings
from keepwarm.store import versions
from keepwarm.store.database import open_database
from tests.support.paused import Paused

RELEASED = Path(__file__).with_name("released")


@pytest.mark.parametrize("dump", sorted(RELEASED.glob("*.sql")), ids=lambda path: path.stem)
def test_a_stored_conversation_goes_on_as_it_would_have(tmp_path, dump):
    expected = json.loads(dump.with_suffix(".json").read_text())
    with closing(sqlite3.connect(tmp_path / "state.db")) as connection:
        connection.executescript(dump.read_text())
    with closing(open_database(str(tmp_path / "state.db"))) as database:
        engine = Engine(Settings(), database, lambda: expected["now"])
        rows = [*engine.ledger.rows()]
        assert [[tool.name for tool in engine.ledger.tools_in_force(row)] for row in rows] == expected["tools"]
        assert json.loads(engine.ledger.recording(rows[-1]).request)["messages"] == expected["next"]["messages"][:-2]
        assert [version.version for version in versions.versions(database, "search")] == [1, 2]

        body = json.dumps(expected["next"]).encode()
        exchange = Paused(engine, Call(body, {"x-api-key": "dummy"}, "upstream", "anthropic"))
        assert (exchange.action, exchange.row.conversation) == ("unchanged", rows[0].conversation)
        assert (json.loads(exchange.body), [*exchange.betas]) == (expected["wire"], expected["betas"])
