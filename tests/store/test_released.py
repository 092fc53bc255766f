"""Stores written by earlier releases. The files in released/ are never written again: a new format adds its own."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from keepwarm.engine import Call, Engine
from keepwarm.settings import Settings
from keepwarm.store import database as databases
from keepwarm.store import versions
from keepwarm.store.database import open_database
from tests.support.paused import Paused

RELEASED = Path(__file__).with_name("released")


def restore(dump, state, monkeypatch):
    """The dump is SQLite's. For PostgreSQL, its rows are copied into the tables of that release."""
    is_postgres = state.startswith("postgresql:")
    with closing(sqlite3.connect(":memory:" if is_postgres else state)) as source, monkeypatch.context() as patch:
        source.executescript(dump.read_text())
        if not is_postgres:
            return
        patch.setattr(databases, "MIGRATIONS", databases.MIGRATIONS[: int(dump.stem.removeprefix("format-"))])
        tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%' ORDER BY rowid"
        with closing(open_database(state)) as database, database.transaction(checked=False) as target:
            for (table,) in source.execute(tables).fetchall():
                target.execute(f"DELETE FROM {table}")
                for row in source.execute(f"SELECT * FROM {table}"):
                    target.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)
            target.execute("SELECT setval(pg_get_serial_sequence('requests', 'id'), MAX(id)) FROM requests")


@pytest.mark.parametrize("dump", sorted(RELEASED.glob("*.sql")), ids=lambda path: path.stem)
def test_a_stored_conversation_goes_on_as_it_would_have(state, dump, monkeypatch):
    expected = json.loads(dump.with_suffix(".json").read_text())
    restore(dump, state, monkeypatch)
    with closing(open_database(state)) as database:
        engine = Engine(Settings(), database, lambda: expected["now"])
        rows = [*engine.ledger.rows()]
        assert [[tool.name for tool in engine.ledger.tools_in_force(row)] for row in rows] == expected["tools"]
        assert json.loads(engine.ledger.recording(rows[-1]).request)["messages"] == expected["next"]["messages"][:-2]
        assert [version.version for version in versions.versions(database, "search")] == [1, 2]

        body = json.dumps(expected["next"]).encode()
        exchange = Paused(engine, Call(body, {"x-api-key": "dummy"}, "upstream", "anthropic"))
        assert (exchange.action, exchange.row.conversation) == ("unchanged", rows[0].conversation)
        assert (json.loads(exchange.body), [*exchange.betas]) == (expected["wire"], expected["betas"])
