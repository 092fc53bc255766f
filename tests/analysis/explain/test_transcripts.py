import json

import pytest

from keepwarm.analysis.explain import sessions
from tests.analysis.explain.samples import Session, lines, tool

FOUND = [{"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "a"}]}]


def causes(report):
    return [(miss["cause"], miss["request"], miss["inferred"]) for miss in report["misses"]]


def test_a_call_counts_once_with_its_final_output(explain):
    session = Session().call(0, 5000, ttl="1h").call(5000, 100, ttl="1h").call(0, 0, model="<synthetic>")
    report = explain(lines(session.rows))
    totals = [report[key] for key in ("requests", "input_tokens", "cache_read_tokens", "cache_write_tokens")]
    assert (totals, report["output_tokens"], report["misses"]) == ([2, 6, 5000, 5100], 20, [])
    assert report["cost_usd"] == pytest.approx((6 * 5 + 5000 * 0.5 + 5100 * 10 + 20 * 25) / 1e6)


@pytest.mark.parametrize(
    ("ttl", "idle", "cause"), [("5m", 400, "expired"), ("1h", 400, "system_changed"), ("1h", 4000, "expired")]
)
def test_the_lifetime_comes_from_usage(explain, ttl, idle, cause):
    session = Session().call(0, 5000, ttl=ttl).call(5000, 0)
    session.now += idle
    assert causes(explain(lines(session.call(0, 5200, ttl=ttl).rows))) == [(cause, 2, True)]


def test_the_reason_from_the_api_is_no_guess(explain):
    session = Session().call(0, 5000).call(0, 5100, reason="system_changed").call(5100, 50, reason="tools_changed")
    assert causes(explain(lines(session.rows))) == [("system_changed", 1, False)]


def test_only_the_first_search_that_finds_a_tool_is_blamed(explain):
    session = Session().call(0, 5000, uses="ToolSearch").call(5000, 100, uses="ToolSearch")
    session.call(0, 5200, asked=FOUND, uses="ToolSearch").call(0, 5100 + 200, asked=FOUND)
    assert sorted(causes(explain(lines(session.rows)))) == [("first_deferred_tool", 2, True), ("unknown", 3, True)]


def test_a_fork_counts_its_copied_rows_once_and_follows_them(explain):
    original = Session("first").call(0, 5000).call(0, 5100)
    fork = Session("fork")
    fork.rows, fork.parent, fork.now = (
        [row | {"sessionId": "fork"} for row in original.rows],
        original.parent,
        original.now,
    )
    report = explain(lines(original.rows), lines(fork.call(0, 5200, model="claude-opus-5").rows))
    assert report["requests"] == 3
    assert [(m["conversation"], m["request"], m["cause"]) for m in report["misses"]] == [
        ("fork", 0, "model_changed"),
        ("first", 1, "system_changed"),
    ]


def test_subagents_sessions_and_rewinds_are_not_misses(explain):
    main = Session().call(0, 9000)
    branch = main.parent
    main.call(9000, 3000).parent = branch
    inline = [
        Session(f"side{n}", sessionId="s", isSidechain=True).call(0, 4000 - n * 1000).call(4000 - n * 1000, 9)
        for n in (0, 1)
    ]
    mixed = [row for pair in zip(inline[0].rows, inline[1].rows, strict=True) for row in pair]
    agent = Session("agent", sessionId="s", isSidechain=True, agentId="a1").call(0, 2000)
    report = explain(
        lines([*main.call(9000, 500).rows, *mixed, *Session("next").call(0, 2000).rows]), lines(agent.rows)
    )
    assert report["misses"] == []
    assert sorted((c["kind"], c["requests"]) for c in report["conversations"]) == [
        ("main", 1),
        ("main", 3),
        ("subagent", 1),
        ("subagent", 2),
        ("subagent", 2),
    ]


def test_logged_shapes_give_the_exact_place(explain):
    session = Session().shaped_call(0, 9000, [tool("a")]).shaped_call(0, 9100, [tool("a", "New.")])
    session.shaped_call(2000, 7200, [tool("a", "New.")], "Be kind.").shaped_call(
        5000, 4300, [tool("a", "New.")], "Be kind.", keep=1
    )
    assert [(miss["detail"], miss["inferred"]) for miss in explain(lines(session.rows))["misses"]] == [
        ("tool a changed at input_schema.properties.query.description", False),
        ("system line 1 changed: Be kind.", False),
        ("the history changed at messages.1", False),
    ]


def test_repeated_compaction_is_named_and_warned_of(explain):
    session = Session().call(0, 9000)
    for _ in range(3):
        session.row("system", subtype="compact_boundary", logicalParentUuid=session.parent, parentUuid=None)
        session.call(4000, 5000)
    report = explain(lines(session.rows))
    assert causes(report) == [("compaction", n, True) for n in (1, 2, 3)]
    assert [warning["kind"] for warning in report["warnings"]] == ["repeated_compaction"]


PASSES = [{"input_tokens": 1_000_000, "model": "claude-haiku-4-5"}, {"input_tokens": 1_000_000}]


@pytest.mark.parametrize(
    ("model", "written", "usage", "dollars"),
    [
        ("claude-opus-4-1-20250805", 100_000, {}, 1.875),
        ("claude-sonnet-4-20250514", 100_000, {"service_tier": "batch"}, 0.1875),
        ("claude-haiku-5-5", 90_000, {}, 0.01125),
        ("claude-haiku-5-5", 200_000, {}, 0.125),
        ("claude-opus-5", 0, {"iterations": PASSES}, 6),
    ],
)
def test_prices(explain, model, written, usage, dollars):
    report = explain(lines(Session().call(0, written, model=model, usage=usage).rows))
    assert report["cost_usd"] == pytest.approx(dollars, rel=0.001)


def test_an_unknown_model_is_unpriced_and_never_free(explain, cli):
    report = explain(lines(Session().call(0, 5000, model="next").call(0, 5100, model="next").rows))
    assert (report["cost_usd"], report["misses"][0]["cost_usd"], report["unpriced"]) == (None, None, {"next": 2})
    assert "$" not in cli("log0.jsonl").stdout


def test_worker_processes_give_the_same_report(explain, monkeypatch):
    files = [
        lines(Session(name).shaped_call(0, 5000, []).shaped_call(0, 5100, [tool(name)]).rows) + "{" for name in "abc"
    ]
    alone = explain(*files)
    monkeypatch.setattr(sessions, "_PARALLEL_FROM_BYTES", 0)
    monkeypatch.setattr(sessions, "_BATCH_BYTES", 1)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    assert explain(*files) == alone
    assert len(alone["misses"]) == alone["damaged_lines"] == 3


@pytest.fixture
def real(shared_data, cli):
    return json.loads(cli(shared_data / "transcripts", "--json").stdout)


def test_real_totals_equal_an_independent_count(shared_data, real):
    rows = [json.loads(line) for path in (shared_data / "transcripts").rglob("*.jsonl") for line in path.open("rb")]
    messages = [row["message"] for row in rows if row["type"] == "assistant"]
    usages = {message["id"]: message["usage"] for message in messages if message["model"] != "<synthetic>"}.values()
    assert real["requests"] == len(usages) == 706
    names = {"cache_read_tokens": "cache_read_input_tokens", "cache_write_tokens": "cache_creation_input_tokens"}
    for key in ("input_tokens", "output_tokens", *names):
        assert real[key] == sum(usage[names.get(key, key)] for usage in usages)
    assert (real["damaged_lines"], real["unpriced"]) == (0, {})


def test_real_cases(real):
    files = {c["id"]: c["source"].rpartition("/")[2] for c in real["conversations"]}
    known = {
        (files[m["conversation"]][:6], m["cause"], m["lost_tokens"], m["inferred"])
        for m in real["misses"]
        if m["cause"] != "unknown"
    }
    assert known == {
        ("08-iss", "first_deferred_tool", 56_518 - 16_294, True),
        ("09-iss", "first_deferred_tool", 67_760 - 16_294, True),
        ("10-ful", "first_deferred_tool", 31_998 - 16_995, True),
        ("2-18_u", "first_deferred_tool", 31_273 - 17_890, False),
        ("2-3_ta", "first_deferred_tool", 17_606, False),
        ("3-3_ba", "first_deferred_tool", 20_721 - 9_842, False),
        ("5-4_ar", "first_deferred_tool", 22_745 - 16_830, False),
        ("1-4_se", "system_changed", 31_226, False),
        ("5-3_mo", "model_changed", 22_291 - 17_728, False),
        ("16-ask", "expired", 29_046 - 12_543, True),
        ("1-cont", "system_changed", 17_755, True),
        ("task_s", "system_changed", 23_019, True),
        ("duplic", "history_changed", 2_520, True),
        ("2-12_c", "compaction", 6_816, True),
    }
    assert sum(files[miss["conversation"]].startswith("2-18") for miss in real["misses"]) == 1


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sdk-plain", {2: "tool_added", 3: "tool_changed", 4: "tool_removed", 5: "system_changed"}),
        ("langchain-selector", {2: "tool_added", 4: "tool_removed"}),
        ("cc2.1.358-mcp-nosearch", {5: "tool_added"}),
        ("cc2.1.358-agent-hints", {4: "compaction"}),
        ("cc2.1.358-resume-search", {}),
        ("sdk-runner", {}),
    ],
)
def test_real_clients(shared_data, cli, name, expected):
    report = json.loads(cli(shared_data / f"captures/{name}.jsonl", "--json").stdout)
    assert {miss["request"]: miss["cause"] for miss in report["misses"]} == expected
