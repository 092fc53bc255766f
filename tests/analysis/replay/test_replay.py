import json
import re
import sqlite3
import zlib
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import pytest

from keepwarm.emulator import Emulator, Reply
from keepwarm.store import versions
from keepwarm.store.database import open_database
from keepwarm.store.ledger import Row
from tests.support.site import KEY, Agent, keepwarm, tool

THINKING = {"thinking": {"type": "adaptive"}}


def record(site, settings=None, **request):
    site.restart(record=True, **settings or {})
    agent = Agent(site, metadata={"user_id": "ada"}, **request).call()
    agent.tools["refund"] = tool("refund")
    agent.call().call()
    agent.tools["search"] = tool("search", 2)
    agent.call()
    agent.system = agent.system.replace("a receipt", "approval")
    return agent.call().answer()


def replay(site, agent, *arguments):
    result = keepwarm("replay", agent.conversation[:8], "--state", site.state, "--json", *arguments)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("request_fields", [{}, THINKING, THINKING | {"stream": True}])
def test_every_wire_request_is_rebuilt_byte_for_byte(site, tmp_path, request_fields):
    agent = record(site, **request_fields)
    accepted = [entry for entry in site.emulator.requests if entry.status == 200]
    report = replay(site, agent, "--out", tmp_path / "wire")
    assert [path.read_bytes() for path in sorted((tmp_path / "wire").iterdir())] == [entry.raw for entry in accepted]
    assert [each["sha256"] for each in report["requests"]] == [sha256(entry.raw).hexdigest() for entry in accepted]
    assert report["identical"] == report["rebuilt"] == 6
    assert [each["as_recorded"]["usage"]["read"] for each in report["requests"]] == [e.usage.read for e in accepted]
    assert report["as_recorded_usd"] == pytest.approx(sum(row.cost_usd for row in site.ledger.rows()))
    assert len([*site.ledger.rows()]) == 6


def test_a_long_history_is_rebuilt_byte_for_byte(site):
    site.restart(record=True)
    agent = Agent(site)
    for _ in range(20):
        agent.call(words=2000)
    report = replay(site, agent.answer())
    assert report["identical"] == report["rebuilt"] == 21


def test_signatures_of_the_real_api_pass(site):
    site.restart(record=True)
    agent = Agent(site, **THINKING)
    site.emulator = Emulator(accepts_foreign_signatures=True)
    agent.call().messages[1]["content"][0]["signature"] = "EqQBCkYIBxgCKkDfromTheRealApi"
    report = replay(site, agent.call().answer())
    assert [each["as_recorded"]["status"] for each in report["requests"]] == [200] * 3


def test_other_settings_show_the_difference(site):
    agent = record(site, **THINKING)
    report = replay(site, agent, "--instructions", "supersede")
    edit = report["requests"][4]
    assert (edit["action"], edit["new_action"], report["identical"]) == ("rebased", "carried", 4)
    assert edit["as_changed"]["usage"]["read"] > edit["as_recorded"]["usage"]["read"]
    untouched = replay(site, agent, "--observe")
    assert untouched["as_changed_usd"] > untouched["as_recorded_usd"]
    text = keepwarm("replay", agent.conversation, "--state", site.state, "--instructions", "supersede").output
    assert "rebased > carried" in text and "Emulated cost, as changed" in text and "+Refunds need a receipt" in text


def test_another_tool_version_shows_the_difference(site, tmp_path):
    report = replay(site, record(site, **THINKING), "--tool", "search=2", "--out", tmp_path / "wire")
    assert {line[0] for line in report["requests"][0]["diff"] if "Version" in line} == {"-", "+"}
    assert report["requests"][3]["new_action"] == "unchanged"
    first = json.loads((tmp_path / "wire" / "0000.changed.json").read_text())
    assert first["tools"][0] == tool("search", 2)


def test_the_versions_are_those_of_the_time(site):
    site.restart(record=True, policy={"rules": [{"change": ["description"], "action": "hold"}]})
    agent = Agent(site).call()
    agent.tools["search"] = tool("search", 2)
    agent.call()
    versions.approve(site.database, "search", by="test")
    agent.call().answer()
    site.database.rows("UPDATE tool_log SET at = 0")
    assert [b"Version 2" in entry.raw for entry in site.emulator.requests] == [False, False, True, True]
    assert replay(site, agent)["identical"] == 4


def test_a_holdout_replays_as_it_ran_or_as_keepwarm_would_have_run_it(site):
    site.restart(record=True, holdout=100)
    agent = Agent(site).call()
    agent.tools["refund"] = tool("refund")
    agent.call().call().answer()
    assert replay(site, agent)["identical"] == 4
    report = replay(site, agent, "--no-observe")
    assert report["as_changed_usd"] < report["as_recorded_usd"]


def test_pauses_refreshes_outages_and_gaps_are_kept(site):
    site.restart(record=True, ttl="5m")
    agent = Agent(site).call(seconds=400).call(seconds=280)
    refresh = Row(conversation=agent.conversation, parent=2, started=site.now, kind="refresh", status=200)
    site.ledger.begin(refresh, None, ())
    site.ledger.finish(refresh)
    site.now += 280
    agent.ask(Reply.error(529, "Overloaded"))
    agent.call()
    site.restart()
    report = replay(site, agent.answer())
    sent = [each["as_recorded"] and each["as_recorded"]["usage"]["read"] > 0 for each in report["requests"]]
    assert sent == [False, False, None, True, None] and report["rebuilt"] == 4


def test_what_a_refresh_kept_warm_is_warm_under_other_settings_too(site):
    site.restart(record=True, ttl="5m")
    agent = Agent(site, words=4000).call()
    agent.tools |= {f"new{n}": tool(f"new{n}") for n in range(30)}
    agent.call(seconds=280)
    refresh = Row(conversation=agent.conversation, parent=2, started=site.now, kind="refresh", status=200)
    refresh.read_tokens = 5000
    site.ledger.begin(refresh, None, ())
    site.ledger.finish(refresh)
    site.now += 280
    report = replay(site, agent.answer(), "--instructions", "supersede")
    assert [each["new_action"] for each in report["requests"]][1:] == ["carried", "unchanged"]


def test_a_thread_goes_on_under_the_emulators_own_ids(site):
    site.restart(record=True)
    site.betas = "message-threads-2026-08-12"
    agent = Agent(site, thread={"type": "create"})
    first = agent.ask(Reply.tool_use("search"))
    result = {"type": "tool_result", "tool_use_id": first["content"][0]["id"], "content": "Found."}
    thread = {"type": "continue", "previous_message_id": first["id"]}
    request = agent.request | {"thread": thread, "messages": [{"role": "user", "content": [result]}]}
    assert site.complete(site.open(request), None)
    assert [each["as_recorded"]["status"] for each in replay(site, agent)["requests"]] == [200, 200]


def test_a_named_upstream_is_asked_about_first(site, monkeypatch):
    agent, upstream = record(site, **THINKING), Emulator()
    with upstream.serve() as url:
        command = ["replay", agent.conversation, "--state", site.state]
        monkeypatch.setenv("KEEPWARM_UPSTREAM", url)
        assert keepwarm(*command).exit_code == 0
        command += ["--upstream", url]
        assert keepwarm(*command, input="n\n").exit_code == keepwarm(*command).exit_code == 1
        assert not upstream.requests
        assert keepwarm(*command, input="y\n").exit_code == 0
        assert [entry.raw for entry in upstream.requests] == [e.raw for e in site.emulator.requests if e.status == 200]
        assert upstream.requests[0].headers["x-api-key"] == "dummy"
        changed = keepwarm(*command, "--yes", "--tool", "search=2")
        assert changed.exit_code == 0 and "left out from here on" in re.sub(r"\s+", " ", changed.output)
        upstream.script(Reply.error(500, "Broken"))
        assert "1 requests that were accepted" in keepwarm(*command, "--yes").output
        monkeypatch.delenv("ANTHROPIC_API_KEY")
        assert "Set ANTHROPIC_API_KEY" in keepwarm(*command, "--yes").output


def test_a_recording_holds_each_message_once_and_no_key(site):
    record(site)
    stored = b"".join(
        zlib.decompress(data) for (data,) in site.database.rows("SELECT data FROM blobs WHERE NOT is_branch")
    )
    assert 1 <= stored.count(b"My secret order") <= 3 and KEY.encode() not in stored


def test_bad_input_says_what_to_do(site):
    plain, agent = Agent(site).answer(), record(site)

    def error(*arguments):
        result = keepwarm("replay", "--state", site.state, *arguments)
        assert result.exit_code == 1
        return result.output

    assert "--record" in error(plain.conversation)
    assert "No conversation" in error("%") and "More than one" in error("")
    assert "NAME=VERSION" in error(agent.conversation, "--tool", "search")
    assert "has no version 9" in error(agent.conversation, "--tool", "search=9")
    for digest, data in site.database.rows("SELECT digest, data FROM blobs WHERE NOT is_branch"):
        altered = zlib.compress(zlib.decompress(data).replace(b"is late", b"is lost"))
        site.database.rows("UPDATE blobs SET data = ? WHERE digest = ?", (altered, digest))
    assert "does not match its digest" in error(agent.conversation)


@pytest.mark.parametrize(
    "settings",
    [
        {"instructions": "supersede"},
        {"volatile": ("Refunds need .*",), "ttl": "1h"},
        {"platforms": {"anthropic": {"inline_tool_definitions": False}}},
        {"policy": {"rules": [{"name": ["refund"], "action": "deny"}]}},
    ],
)
def test_it_goes_as_it_went_under_the_settings_of_the_time(site, settings):
    carries_edits = bool(settings.keys() & {"instructions", "volatile"})
    agent = record(
        site, settings | {"token": "gateway-secret"}, cache_control=None, **THINKING if carries_edits else {}
    )
    report = replay(site, agent)
    assert (report["requests"][4]["action"] == "carried") == carries_edits
    assert report["identical"] == report["rebuilt"] == 6
    assert not any(b"gateway-secret" in site.ledger.recording(row).headers for row in site.ledger.rows())


def test_settings_that_changed_in_the_middle_of_a_conversation(site):
    agent = record(site, {"instructions": "off"})
    site.restart(record=True, volatile=("Refunds need .*",))
    agent.messages.append({"role": "user", "content": "And now?"})
    agent.call().system = agent.system.replace("approval", "nothing")
    report = replay(site, agent.answer())
    assert report["requests"][-1]["action"] == "carried"
    assert report["identical"] == report["rebuilt"] == 8


def test_what_the_call_said_outside_its_body_is_replayed(site):
    site.restart(record=True)
    opened = site.engine.open

    def from_an_sdk(call):
        call.headers |= {"user-agent": "pydantic-ai/2"}
        call.fallbacks = ("claude-sonnet-5",) if b'"refund"' in call.body else ()
        return opened(call)

    site.engine.open = from_an_sdk
    agent = Agent(site).call()
    agent.tools["refund"] = tool("refund")
    report = replay(site, agent.call())
    assert report["identical"] == report["rebuilt"] == 2


def test_a_route_that_the_upstream_refused_is_not_tried_again(site):
    site.emulator = Emulator(rejected_betas=("inline-tools-2026-09-15",))
    report = replay(site, record(site))
    assert 400 in [entry.status for entry in site.emulator.requests]
    assert report["identical"] == report["rebuilt"] == 6


def test_recordings_of_an_earlier_release_replay(tmp_path):
    """The dump is of a store that e8b75a5 wrote. It split three of these prompts, which is no longer the default."""
    state = tmp_path / "old.db"
    with closing(sqlite3.connect(state)) as old:
        old.executescript(Path(__file__).with_name("recorded-by-format-10.sql").read_text())
        ids = [name for (name,) in old.execute("SELECT conversation FROM requests GROUP BY 1 ORDER BY MIN(id)")]
    open_database(str(state)).close()
    reports = [json.loads(keepwarm("replay", name, "--state", state, "--json").stdout) for name in ids]
    counts = [(report["rebuilt"], report["identical"]) for report in reports]
    assert counts == [(1, 1), (1, 0), (1, 0), (3, 0), (3, 3), (2, 2)]
    for request in (request for report in reports for request in report["requests"]):
        assert request["as_recorded"]["status"] == request["as_changed"]["status"] == 200
