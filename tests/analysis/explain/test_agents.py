"""One session, as each coding agent logs it."""

import json
import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest

from tests.analysis.explain.samples import EPOCH, MODEL, Session, lines

# When each call began, what it read and what it wrote. The third comes after the cache has expired.
CALLS = [(0, 0, 5000), (10, 5000, 200), (500, 0, 5400)]


def iso(offset):
    return datetime.fromtimestamp(EPOCH + offset, UTC).isoformat()


def claude_code():
    session = Session()
    for offset, read, written in CALLS:
        session.now = EPOCH + offset
        session.call(read, written)
    return session.rows


class Pi:
    def __init__(self, calls=CALLS):
        self.entries, self.parent = [{"type": "session", "version": 3, "id": "s", "cwd": "/"}], None
        for call in calls:
            self.call(*call)

    def add(self, kind, offset=20, **fields):
        links = {"id": f"{len(self.entries):08x}", "parentId": self.parent, "timestamp": iso(offset)}
        self.entries.append({"type": kind, **links, **fields})
        self.parent = links["id"]
        return self

    def call(self, offset, read, written, model=MODEL, **usage):
        usage = {"input": 3, "output": 10, "cacheRead": read, "cacheWrite": written} | usage
        self.add("message", offset, message={"role": "user", "content": "Go."})
        return self.add("message", offset + 1, message={"role": "assistant", "model": model, "usage": usage})


def opencode(calls=CALLS, agents=("build",) * 3):
    for number, ((offset, read, written), agent) in enumerate(zip(calls, agents, strict=True)):
        common = {"sessionID": "ses_1", "time": {"created": (EPOCH + offset) * 1000}, "agent": agent}
        tokens = {"input": 3, "output": 6, "reasoning": 4, "cache": {"read": read, "write": written}}
        yield common | {"id": f"msg_{number}a", "role": "user"}
        yield common | {"id": f"msg_{number}b", "role": "assistant", "modelID": MODEL, "tokens": tokens}


def exported(messages):
    return json.dumps({"info": {"id": "ses_1"}, "messages": [{"info": each, "parts": []} for each in messages]})


def as_files(folder):
    for message in opencode():
        (folder / f"{message['id']}.json").write_text(json.dumps(message, indent=2))


def as_database(folder):
    with closing(sqlite3.connect(folder / "opencode.db")) as database, database:
        database.execute("CREATE TABLE message (id, session_id, time_created, data)")
        rows = [(m.pop("id"), m.pop("sessionID"), m["time"]["created"], json.dumps(m)) for m in opencode()]
        database.executemany("INSERT INTO message VALUES (?, ?, ?, ?)", rows[::-1])


def saved(text):
    return lambda folder: (folder / "session.json").write_text(text)


def counts_as(spelling, rows):
    return re.sub(r'((?:tokens|put|Read|Write)": )(\d+)', rf"\1{spelling}", lines(rows))


WRITERS = {
    "pi": saved(lines(Pi().entries)),
    "pi, version 1": saved(lines({k: v for k, v in e.items() if k not in ("id", "parentId")} for e in Pi().entries)),
    "pi, counts as text": saved(counts_as(r'"\2"', Pi().entries)),
    "opencode export": saved(exported(opencode())),
    "opencode files": as_files,
    "opencode database": as_database,
    "counts as floats": saved(counts_as(r"\2.0", claude_code())),
    "counts as text": saved(counts_as(r'"\2"', claude_code())),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_gives_the_same_bill_and_miss(explain, cli, tmp_path, name):
    (tmp_path / "sessions").mkdir()
    WRITERS[name](tmp_path / "sessions")
    plain, report = explain(lines(claude_code())), json.loads(cli("sessions", "--json").stdout)
    assert (report["requests"], len(report["conversations"]), report["damaged_lines"]) == (3, 1, 0)
    assert (report["cost_usd"], report["causes"]) == (plain["cost_usd"], plain["causes"])
    assert [miss["cause"] for miss in report["misses"]] == ["expired"]


@pytest.mark.parametrize(
    ("entry", "cause"), [("compaction", "compaction"), ("thinking_level_change", "parameter_changed")]
)
def test_what_pi_did_before_a_miss(explain, entry, cause):
    [miss] = explain(lines(Pi(CALLS[:2]).add(entry).call(30, 1000, 4400).entries))["misses"]
    assert (miss["cause"], miss["request"]) == (cause, 2)


def test_pi_has_no_miss_after_a_branch_another_model_a_failure_or_a_long_lifetime(explain):
    session = Pi([]).call(0, 0, 5000, cacheWrite1h=5000)
    fork = session.parent
    session.call(10, 5000, 9000, cacheWrite1h=9000).call(20, 0, 0, model="gpt-5", input=9000).call(30, 0, 0, input=0)
    session.call(900, 14_000, 10).parent = fork
    report = explain(lines(session.call(910, 5000, 2000).entries) + '{"type": "message"}\n')
    assert (report["requests"], report["misses"], report["unpriced"]) == (4, [], {})
    assert report["damaged"][0]["first_line"] == len(session.entries) + 1


def test_a_switch_of_opencodes_agent(explain):
    [miss] = explain(exported(opencode([(0, 0, 5000), (10, 0, 5200)], ["plan", "build"])))["misses"]
    assert (miss["cause"], miss["detail"]) == ("system_changed", "the agent changed from plan to build")


def test_subagents_in_stream_json_are_conversations_of_their_own(explain):
    rows = [{"type": "system", "subtype": "init", "session_id": "s", "uuid": "0"}]
    calls = [(None, 0, 9000), ("t1", 0, 4000), ("t2", 0, 6000), ("t1", 4000, 100), (None, 9000, 100), ("t2", 0, 6100)]
    for number, (task, read, written) in enumerate(calls):
        for row in Session(f"call{number}").call(read, written).rows:
            rows.append({"type": row["type"], "message": row["message"], "uuid": row["uuid"]})
            rows[-1] |= {"session_id": "s", "parent_tool_use_id": task}
    report = explain(lines([*rows, {"type": "result", "subtype": "success", "session_id": "s", "uuid": "1"}]))
    assert sorted(each["id"] for each in report["conversations"]) == ["s", "s/t1", "s/t2"]
    assert [(miss["conversation"], miss["lost_tokens"]) for miss in report["misses"]] == [("s/t2", 6000)]


GEMINI = {"sessionId": "s", "projectHash": "0f", "startTime": iso(0)}
ANSWER = {"id": "1", "type": "gemini", "model": "gemini-3-pro", "tokens": {"input": 9, "cached": 0}}


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (json.dumps(GEMINI | {"messages": [ANSWER]}, indent=2), "Gemini CLI"),
        (lines([GEMINI, ANSWER]), "Gemini CLI"),
        (lines([{"type": "session_meta", "payload": {"id": "s"}}]), "Codex"),
    ],
    ids=range(3),
)
@pytest.mark.parametrize("path", ["session.json", "."])
def test_other_makers_sessions_are_refused_by_name(cli, tmp_path, text, name, path):
    (tmp_path / "session.json").write_text(text)
    result = cli(path)
    assert result.exit_code == 1 and f"session.json is a {name} session" in result.stderr


def test_the_output_of_opencode_run_is_refused_with_what_to_use_instead(cli, tmp_path):
    (tmp_path / "run.json").write_text(lines([{"type": "step_start", "sessionID": "ses_1", "part": {}}]))
    assert "`opencode export`" in cli("run.json").stderr
