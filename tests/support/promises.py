"""The five promises, each as a check on what the emulator saw. None of them asks keepwarm what it did."""

import json
import re
from itertools import zip_longest
from pathlib import Path

import pytest

from keepwarm.api.usage import read_usage
from tests.support.scenarios import STALE, TOOL_STEPS, play, playing
from tests.support.world import World, unmarked


def _plain(tools):
    return {
        name: {k: v for k, v in t.items() if k not in ("defer_loading", "cache_control")} for name, t in tools.items()
    }


def _without_thinking(message):
    return message | {"content": [block for block in message["content"] if block["type"] != "thinking"]}


def _system_text(wire):
    said = [wire.get("system", ""), *(m["content"] for m in wire["messages"] if m["role"] == "system")]
    return "\n".join(part if isinstance(part, str) else "\n".join(b.get("text", "") for b in part) for part in said)


def faithful(world, scenario):
    stripped = False
    for record in play(world, scenario):
        result = record.result
        stripped |= "keepwarm-recovery" in result.headers
        if result.status != 200:
            continue
        offered = {n: t for n, t in result.seen.offered.items() if "no longer available" not in t["description"]}
        offered, wanted = _plain(offered), _plain(record.wanted)
        if record.paused:  # an addition may wait, but nothing else may
            wanted = {name: definition for name, definition in wanted.items() if name in offered}
        assert offered == wanted, (record.step, result.reason)
        assert record.effort in (None, result.seen.effort)

        theirs = [unmarked(m) for m in result.wire["messages"] if m not in result.inserted]
        sent = [unmarked(message) for message in result.sent["messages"]]
        if stripped:
            theirs, sent = ([*map(_without_thinking, messages)] for messages in (theirs, sent))
        assert theirs == sent

        shown = _system_text(result.wire)
        assert not any(rule in shown for rule in record.taken_back)
        lines = [line for line in _system_text(result.sent).split("\n") if "BOUNDARY" not in line]
        assert all(line in shown or (record.paused and line.startswith("Today")) for line in lines)


def append_only(world, scenario):
    for record in play(world, scenario):
        result, parent = record.result, record.parent and record.parent.result
        if not (parent and record.history_kept and result.status == 200):
            continue
        if result.action == "rebased" or "keepwarm-recovery" in result.headers:
            assert result.reason
            continue

        def head(wire):
            tools = [t for t in wire.get("tools", []) if not t.get("defer_loading")]
            return json.dumps([unmarked({"content": part}) for part in (tools, wire["system"])])

        assert head(result.wire) == head(parent.wire), (record.step, result.reason)
        before, after = ([*map(unmarked, r.wire["messages"])] for r in (parent, result))
        assert after[: len(before)] == before, (record.step, result.reason)
        terms = [(r.wire["model"], r.wire.get("output_config"), r.seen.betas) for r in (parent, result)]
        marks_the_end = "last" in scenario.markers or "top" in scenario.markers
        if record.step in TOOL_STEPS[:7] and terms[0] == terms[1] and marks_the_end and not record.paused:
            assert result.usage.read >= parent.usage.cached, (record.step, result.reason)


def _direct_twin(world, scenario):
    with World(Path(world.settings.state).parent, "direct", scenario.profile[0]) as direct:
        return play(direct, scenario), direct.cost()


def never_worse(world, scenario):
    """A request is judged by the emulator alone: the same body, with its thinking left out, must pass there too."""
    records = play(world, scenario)
    direct, _ = _direct_twin(world, scenario)
    for record in records:
        result = record.result
        if result.status != 200 and STALE not in str(result.reply):
            body = result.sent | {"messages": [_without_thinking(unmarked(m)) for m in result.sent["messages"]]}
            with World(Path(world.settings.state).parent, "direct", scenario.profile[0]) as plain:
                assert plain.post(body, betas=result.seen.betas).status != 200, result.reply
    refused = [[r.result.status != 200 for r in run] for run in (records, direct)]
    if not any(refused[1]):
        assert not any(refused[0])
    if not any(STALE in str(r.result.reply) for r in direct):
        assert not any(STALE in str(r.result.reply) for r in records)


def costs_no_more(world, scenario):
    """For a scenario without changes."""
    records = play(world, scenario)
    direct, direct_cost = _direct_twin(world, scenario)
    prices = world.settings.profiles.get(scenario.profile[1]).model.prices
    placeholder = max(a.result.usage.prompt - b.result.usage.prompt for a, b in zip(records, direct, strict=True))
    assert placeholder < 150
    allowed = max(placeholder, 0) * len(records) * prices.cache_write_1h
    if not scenario.markers:
        allowed += max(r.result.usage.written for r in records) * (prices.cache_write_5m - prices.input)
    assert world.cost() <= direct_cost + allowed / 1e6 + 1e-9


def private(world, scenarios):
    """The conversations open with the same message. The first two share a key, and the third has its own."""
    canaries = [f"_canary{n}" for n in range(len(scenarios))]
    keys = ["sk-secret-a", "sk-secret-a", "sk-secret-b"]
    records = [[] for _ in scenarios]
    runs = [
        playing(world, *arguments, key=key) for *arguments, key in zip(scenarios, records, canaries, keys, strict=False)
    ]
    for _ in zip_longest(*runs):
        pass
    for canary, conversation in zip(canaries, records, strict=True):
        for record in conversation:
            seen = [attempt.raw.decode() for attempt in record.result.attempts]
            assert set(re.findall(r"_canary\d", " ".join([*seen, record.result.reason]))) <= {canary}
    stored = b"".join(path.read_bytes() for path in Path(world.settings.state).parent.glob("state.db*"))
    assert not re.search(b"sk-secret|thought \\d|hi again|Summary", stored)


def accounted(world, scenario):
    records = play(world, scenario)
    rows = list(world.ledger.rows())
    assert len(rows) == len(records)
    for row, record in zip(rows, records, strict=True):
        result = record.result
        assert (row.status, row.action) == (result.status, result.action)
        assert row.usage == (read_usage(result.reply["usage"]) if result.status == 200 else None)
        assert row.reason
        assert {tool.name for tool in world.ledger.tools_in_force(row)} == set(record.wanted)
        assert (row.saved_usd or 0) <= 0 or row.read_tokens
        logged = {(change.kind, change.name) for change in row.change_list}
        assert ("keepwarm-recovery" in result.headers) == (("thinking_stripped", "") in logged)
        if record.parent and row.parent and record.history_kept:
            before, after = _plain(record.parent.wanted), _plain(record.wanted)
            expected = {("tool_added", name) for name in after.keys() - before.keys()}
            expected |= {("tool_removed", name) for name in before.keys() - after.keys()}
            expected |= {("tool_changed", name) for name in after.keys() & before.keys() if after[name] != before[name]}
            assert expected <= logged, (record.step, row.reason)
    assert sum(row.cost_usd or 0 for row in rows) == pytest.approx(world.cost())
