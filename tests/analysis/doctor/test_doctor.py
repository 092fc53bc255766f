"""The command against emulators with different rules. What it offers is loaded, and then put to work."""

import pytest
from click.testing import CliRunner

import keepwarm
from keepwarm.analysis.doctor.examination import plan_trials
from keepwarm.analysis.doctor.trials import HEAD_WORD, LATE_WORD, Subject, tool
from keepwarm.cli import main
from keepwarm.emulator import Emulator, Reply
from keepwarm.settings import load_profiles, load_settings
from tests.analysis.doctor.support import KNOWN, doctor, report, results, with_result
from tests.clients.support import gateway
from tests.emulator.talk import BY_REFERENCE, INLINE, without_search
from tests.middleware.agent import MODEL, TOOLS, Agent, assert_kept_warm, connect
from tests.support import world as worlds

TURN_SCOPED = "mid-conversation-system-clear-at-2026-08-21"
CHANGES = ("plain", "inline", "by reference", "turn-scoped")


def loaded(data, tmp_path, **flags):
    """System messages, tool changes and inline definitions, as the offered file leaves them."""
    (tmp_path / "keepwarm.toml").write_text(data["overrides"])
    settings = load_settings(upstream=data["upstream"], **flags)
    can = settings.profiles.get(data["model"], settings.platform_name).can
    return can.system_messages, can.tool_changes_by_reference, can.inline_tool_definitions, settings.instructions


@pytest.mark.parametrize("answer", ["n\n", "\n", ""])
def test_nothing_is_sent_without_consent(answer):
    emulator = Emulator()
    result = doctor(emulator, "--json", input=answer)
    assert (result.exit_code, emulator.requests) == (1, [])
    assert "cost about $0." in result.stderr


def test_a_sound_upstream_needs_no_overrides_and_costs_less_than_was_said():
    emulator = Emulator()
    result = doctor(emulator, *KNOWN, input="y\n")
    assert f"This sends {len(emulator.requests)} requests" in result.stderr
    assert "No change of settings follows." in result.stdout
    assert float(result.stdout.split("This cost $")[1][:6]) < float(result.stderr.split("about $")[1][:4])


@pytest.mark.parametrize(
    ("platform", "model"), [("anthropic", MODEL), ("bedrock-invoke", f"us.anthropic.{MODEL}"), ("vertex", MODEL)]
)
def test_the_price_on_the_default_model_is_under_a_dollar(platform, model):
    result = doctor(Emulator(platform), "--platform", platform, "--model", model, "--wait", input="n\n")
    assert 0 < float(result.stderr.split("about $")[1][:4]) < 1


def test_each_failure_is_printed_with_its_setting():
    shown = " ".join(doctor(Emulator(honours_1h=False), *KNOWN, "--yes").stdout.split())
    assert 'fails A one-hour marker writes a one-hour entry. To be safe here, set: ttl = "5m"' in shown


def test_a_model_that_says_nothing_to_the_point_proves_nothing():
    emulator = Emulator()
    emulator.responder = lambda _: Reply.text("Hello.")
    data = report(emulator, *KNOWN)
    assert {"later_text_overrides", "text_after_results", "thinking_and_placeholder"} <= with_result(data, "unclear")
    assert data["overrides"] == ""


def test_each_route_is_tried_as_keepwarm_sends_it_with_the_real_usage():
    emulator = Emulator()
    data = report(emulator, *KNOWN)
    assert [(t["cache_read_tokens"], t["cache_write_tokens"]) for t in data["trials"]] == [
        (entry.usage.read, entry.usage.written) if entry.usage else (0, 0) for entry in emulator.requests
    ]
    changes = ["add", "redefine", "remove", "deferred load", "system text"]
    assert [results(data, "inline", True)[step] for step in changes] == ["kept"] * 5
    assert [results(data, "inline", False)[step] for step in changes] == ["missed"] * 4 + ["kept"]
    for trial, entry in zip(data["trials"], emulator.requests, strict=True):
        if trial["form"] not in CHANGES:
            continue
        betas = {"plain": set(), "inline": {INLINE}, "by reference": {BY_REFERENCE}, "turn-scoped": {TURN_SCOPED}}
        assert entry.betas == betas[trial["form"]]
        assert (b"keepwarm_placeholder" in entry.raw) == trial["placeholder"]
        carried = trial["step"] in ("add", "redefine", "remove", "system text")
        assert (entry.body["messages"][-1]["role"] == "system") == carried


@pytest.mark.parametrize(("platform", "form"), [("anthropic", "inline"), ("vertex", "by reference")])
def test_the_trials_of_tool_changes_are_written_as_keepwarm_writes_them(platform, form, tmp_path):
    profile = load_profiles().get(MODEL, platform)
    planned = plan_trials(Subject(MODEL, profile, "nonce"))
    trials = {t.step: t for t in planned if t.conversation == (form, True)}
    find, spare = tool("find"), tool("spare")
    wanted = {"add": [find, spare, tool("extra")], "redefine": [find, tool("spare", "a refund")], "remove": [find]}
    with worlds.World(tmp_path, platform=platform) as world:
        for step in wanted.keys() & trials.keys():
            agent = worlds.Agent(world, [find, spare], key=step)
            agent.turn(worlds.text("OK."))
            agent.tools = wanted[step]
            sent, trial = agent.send(worlds.text("OK.")), trials[step]
            assert [*map(worlds.unmarked, sent.inserted)] == trial.body["messages"][-1:]
            assert worlds.unmarked({"content": sent.wire["tools"]})["content"] == trial.body["tools"]
            assert sent.seen.betas >= set(trial.betas)


def test_where_no_placeholder_is_needed_every_route_keeps_the_cache():
    data = report(Emulator(deferred_preamble=False), *KNOWN)
    assert {trial["result"] for trial in data["trials"] if trial["form"] in CHANGES} == {"written", "kept"}


@pytest.mark.parametrize(
    ("rules", "step", "result", "expected"),
    [
        ({"ignores_system_messages": True}, "system text", "ignored", (False, False, False, "safe")),
        ({"ignores_system_messages": True}, "remove", "ignored", (False, False, False, "safe")),
        ({"tool_changes_keep_cache": False}, "add", "missed", (True, False, False, "safe")),
        ({"system_messages_keep_cache": False}, "system text", "missed", (True, True, True, "off")),
        ({"rejected_betas": (INLINE,)}, "first request", "refused", (True, True, False, "safe")),
        ({"rejected_betas": (INLINE, BY_REFERENCE)}, "first request", "refused", (True, False, False, "safe")),
    ],
)
def test_what_fails_is_turned_off(rules, step, result, expected, tmp_path):
    data = report(Emulator(**rules), *KNOWN)
    assert results(data, "inline", True)[step] == result
    assert loaded(data, tmp_path, platform="anthropic") == expected
    assert report(Emulator(**rules), *KNOWN)["overrides"] == ('instructions = "off"\n' if "off" in expected else "")


@pytest.mark.parametrize(("words", "result"), [([HEAD_WORD], "ignored"), ([HEAD_WORD, LATE_WORD], "kept")])
def test_text_that_is_billed_and_not_heard_is_ignored(words, result):
    emulator = Emulator()
    emulator.responder = lambda _: Reply.text(", ".join(words).title())
    assert results(report(emulator, *KNOWN), "plain", False)["system text"] == result


@pytest.mark.parametrize("model", ["claude-sonnet-5", "claude-haiku-4-5"])
def test_a_model_without_system_messages_is_left_as_it_is(model):
    data = report(Emulator(), *KNOWN, "--model", model)
    assert results(data, "plain", False)["no change"] == "kept"
    assert results(data, "plain", False)["system text"] in ("ignored", "refused")
    assert data["overrides"] == ""


def test_turn_scoped_text_is_tried_and_turned_off_where_it_is_refused():
    sound = results(report(Emulator(), *KNOWN), "turn-scoped", False)
    assert (sound["system text"], sound["cleared"]) == ("kept", "kept")
    data = report(Emulator(rejected_betas=(TURN_SCOPED,)), *KNOWN)
    assert data["overrides"] == '[platforms."anthropic"]\nturn_scoped_system = false\n'


def test_the_workarounds_are_tried_and_turned_off_where_they_fail():
    emulator, model = Emulator(), ("--model", "claude-sonnet-4-6")
    data = report(emulator, *KNOWN, *model)
    assert results(data, "invented result", True)["add"] == results(data, "tagged text", False)["system text"] == "kept"
    assert any("extra" in entry.offered and b"load_doctor" in entry.raw for entry in emulator.requests)
    deaf = without_search()
    deaf.responder = lambda _: Reply.text(HEAD_WORD)
    offered = report(deaf, *KNOWN, *model)["overrides"]
    assert "invented_tool_results = false\ntagged_system_text = false" in offered


def test_an_unknown_upstream_that_ignores_system_messages_is_granted_nothing():
    assert report(Emulator(ignores_system_messages=True))["overrides"] == ""


def test_with_the_overrides_an_unknown_model_on_an_unknown_upstream_keeps_its_cache(tmp_path):
    name = 'team/"next".1'
    emulator = Emulator(profiles=load_profiles({name: {"like": MODEL}}))
    data = report(emulator, "--model", name)
    assert data["cost_usd"] is None
    assert loaded(data, tmp_path) == (True, True, True, "safe")
    assert 'prefix_check = "enforced"' in data["overrides"]
    emulator.reset()
    emulator.responder = lambda _: Reply.tool_use("a", thinking="Hm.")
    client = connect(emulator, keepwarm.Middleware(state=tmp_path / "state.db"), base_url=data["upstream"])
    Agent(model=name).run(client.messages.create)
    assert_kept_warm(emulator.requests, TOOLS)


def test_an_upstream_that_caches_nothing_proves_nothing():
    data = report(Emulator(profiles=load_profiles({MODEL: {"min_cacheable_tokens": 10**6}})), *KNOWN)
    assert ({trial["result"] for trial in data["trials"] if trial["form"] in CHANGES}, data["overrides"]) == (
        {"uncached"},
        "",
    )


@pytest.mark.parametrize(
    ("platform", "path"), [("bedrock", ""), ("bedrock-invoke", ""), ("vertex", "/v1/projects/p/locations/global")]
)
def test_clouds_but_invoke_model_take_changes_by_reference(platform, path):
    expected = "refused" if platform == "bedrock-invoke" else "kept"
    emulator = Emulator(platform)
    data = report(emulator, "--platform", platform, path=path)
    assert (results(data, "by reference", True)["add"], data["overrides"]) == (expected, "")
    assert (MODEL in emulator.requests[0].path) == (platform != "bedrock")


@pytest.mark.parametrize(
    ("key", "token", "sent"), [("k", None, ("k", None)), (None, "t", (None, "Bearer t")), ("k", "t", ("k", None))]
)
def test_the_key_comes_from_either_variable_and_is_never_printed(key, token, sent):
    emulator, secret = Emulator(), f"{key or token}-secret"
    emulator.script(Reply.error(401, f"\x1b[2Jbad key {secret}"))
    env = {"ANTHROPIC_API_KEY": key and f"{key}-secret", "ANTHROPIC_AUTH_TOKEN": token and f"{token}-secret"}
    result = doctor(emulator, "--yes", env=env, color=True)
    [entry] = emulator.requests
    assert [entry.headers.get(name) for name in ("x-api-key", "authorization")] == [s and f"{s}-secret" for s in sent]
    assert (result.exit_code, "bad key" in result.stderr) == (1, True)
    assert secret not in result.output
    assert "\x1b" not in result.output


def test_errors_say_what_to_do(tmp_path):
    emulator = Emulator()
    assert "Set ANTHROPIC_API_KEY" in doctor(emulator, "--yes", env={"ANTHROPIC_API_KEY": None}).stderr
    assert emulator.requests == []
    emulator.script(Reply.error(400, "no such model"))
    assert "even an ordinary request" in doctor(emulator, "--yes").stderr
    with gateway(emulator, tmp_path) as url:
        assert "a keepwarm gateway" in CliRunner().invoke(main, ["doctor", "--yes", "--upstream", url]).stderr
