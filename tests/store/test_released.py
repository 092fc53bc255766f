"""Stores written by earlier releases. The files in released/ are never written again: a new format adds its own."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from keepwarm.api.tools import PLACEHOLDER
from keepwarm.engine import Call, Engine
from keepwarm.settings import Settings
from keepwarm.store import versions
from keepwarm.store.database import open_database
from tests.support.formats import as_release_with_format
from tests.support.paused import Paused
from tests.support.world import without_markers

RELEASED = Path(__file__).with_name("released")


def restore(dump, state):
    """The dump is SQLite's. For PostgreSQL, its rows are copied into the tables of that release."""
    is_postgres = state.startswith("postgresql:")
    version = int(dump.stem.removeprefix("format-"))
    with closing(sqlite3.connect(":memory:" if is_postgres else state)) as source, as_release_with_format(version):
        source.executescript(dump.read_text())
        if not is_postgres:
            return
        tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%' ORDER BY rowid"
        with closing(open_database(state)) as database, database.transaction(checked=False) as target:
            for (table,) in source.execute(tables).fetchall():
                target.execute(f"DELETE FROM {table}")
                for row in source.execute(f"SELECT * FROM {table}"):
                    target.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", row)
            target.execute("SELECT setval(pg_get_serial_sequence('requests', 'id'), MAX(id)) FROM requests")


def test_a_conversation_of_format_2_goes_on_as_it_would_have(state):
    dump = RELEASED / "format-2.sql"
    expected = json.loads(dump.with_suffix(".json").read_text())
    restore(dump, state)
    with closing(open_database(state)) as database:
        engine = Engine(Settings(), database, lambda: expected["now"])
        rows = [*engine.ledger.rows()]
        assert [[tool.name for tool in engine.ledger.tools_in_force(row)] for row in rows] == expected["tools"]
        assert json.loads(engine.ledger.recording(rows[-1]).request)["messages"] == expected["next"]["messages"][:-2]
        assert [version.version for version in versions.versions(database, "search")] == [1, 2]

        body = json.dumps(expected["next"]).encode()
        exchange = Paused(engine, Call(body, {"x-api-key": "dummy"}, "upstream", "anthropic"))
        assert exchange.action in ("unchanged", "marked") and exchange.row.conversation == rows[0].conversation
        assert without_markers(json.loads(exchange.body)) == without_markers(expected["wire"])
        assert [*exchange.betas] == expected["betas"]


def signed_parts(wire):
    """What thinking is signed over. Markers, the placeholder and the order of tools are no part of that."""

    def blocks(content):
        listed = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return [{key: value for key, value in block.items() if key != "cache_control"} for block in listed]

    tools = {each["name"]: each for each in blocks(wire["tools"]) if each["name"] != PLACEHOLDER.name}
    messages = [message | {"content": blocks(message["content"])} for message in wire["messages"]]
    return [tools, blocks(wire["system"]), *messages]


def thoughts(request):
    replies = [message["content"] for message in request["messages"] if message["role"] == "assistant"]
    return [block for content in replies for block in content if block["type"] == "thinking"]


@pytest.mark.parametrize("later", ["at once", "with a cold cache", "with another tool"])
def test_conversations_of_format_10_go_on_with_their_thinking(state, monkeypatch, later):
    """Each has the wire that was last `sent`, over which its newest thought was signed, and its `next` request."""
    dump = RELEASED / "format-10.sql"
    stored = json.loads(dump.with_suffix(".json").read_text())
    restore(dump, state)
    now = stored["now"] + (86400 if later == "with a cold cache" else 1)
    with closing(open_database(state)) as database:
        engine = Engine(Settings(), database, lambda: now)
        for name, conversation in stored["conversations"].items():
            request, before = conversation["next"], signed_parts(conversation["sent"])
            if later == "with another tool":
                request["tools"].append({"name": "track", "input_schema": {"type": "object"}})
            call = Call(json.dumps(request).encode(), {"x-api-key": "dummy"}, "upstream", "anthropic")
            exchange = Paused(engine, call)
            wire = json.loads(exchange.body)
            assert exchange.row.conversation == conversation["id"], name
            assert signed_parts(wire)[: len(before)] == before, name
            assert thoughts(wire) == thoughts(request) != [], name
            assert set(conversation["betas"]) <= set(exchange.betas), name
            assert (b'"track"' in exchange.body) == (later == "with another tool"), name
