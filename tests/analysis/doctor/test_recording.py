"""`--record` and `--replay`."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from keepwarm.cli import main
from keepwarm.emulator import Emulator, Reply
from keepwarm.settings import load_profiles
from tests.analysis.doctor.support import KNOWN, doctor, report
from tests.emulator.talk import INLINE

FILE = Path("run.jsonl")
RECORD = ("--record", str(FILE))


def replay(*arguments):
    return CliRunner().invoke(main, ["doctor", "--replay", str(FILE), *arguments], env={"ANTHROPIC_API_KEY": None})


def differing():
    found = json.loads(replay("--json").stdout)["differences"]
    return {(each["form"], each["step"], each["kind"]) for each in found}


@pytest.mark.parametrize("platform", ["anthropic", "bedrock-invoke"])
def test_a_recording_of_the_emulator_replays_without_a_difference(platform):
    emulator = Emulator(platform)
    report(emulator, "--platform", platform, *RECORD)
    assert f"differs in none of the {len(emulator.requests)} exchanges" in replay().stdout
    FILE.write_bytes(b"\xef\xbb\xbf" + FILE.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert differing() == set()


def test_a_replay_lists_what_the_upstream_did_otherwise():
    report(Emulator(tool_order_binds_thinking=True, honours_1h=False, later_system_overrides=False), *KNOWN, *RECORD)
    assert {(form, step) for form, step, _ in differing()} == {
        ("thinking", "reordered tools"),
        ("one hour", "first request"),
        ("after a question", "replaced"),
        ("after tool results", "replaced"),
    }
    shown = replay().stdout
    assert "thinking: reordered tools\n  recorded: refused: " in shown and "\n  emulated: accepted" in shown


def test_a_replay_lists_sizes_that_are_far_out():
    report(Emulator(profiles=load_profiles({"claude-opus-5-6": {"tool_prompt_tokens": 600}})), *KNOWN, *RECORD)
    assert ("after tool results", "no change", "size") in differing()
    assert {kind for _, _, kind in differing()} == {"size"}


def test_no_credential_or_account_is_recorded():
    arn = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/x7k2"
    secrets = [
        "hunter2-key",
        "123456789012",
        "x7k2",
        "acme-shop",
        "127.0.0.1",
        "0b8f4c1e-52aa-4d0e-9c55-7e1d2f3a4b5c",
        "wrkspc_01AbCdEfGh",
        "ann@example.com",
    ]
    leak = f"{arn} {' '.join(secret for secret in secrets if secret != 'x7k2')}"
    Path("keepwarm.toml").write_text(f'[models."{arn}"]\nlike = "claude-opus-5-6"\n')
    emulator = Emulator("vertex", load_profiles({arn: {"like": "claude-opus-5-6"}}))

    def respond(request):
        if request.get("stream"):
            return Reply.error(400, f"Not for {leak}")
        reply = Reply.text(leak, thinking=leak if "thinking" in request else None)
        reply.headers = {"anthropic-organization-id": secrets[5]}
        return reply

    emulator.responder = respond
    where = {"path": "/v1/projects/acme-shop/locations/global", "env": {"ANTHROPIC_API_KEY": secrets[0]}}
    report(emulator, "--platform", "vertex", "--model", arn, *RECORD, **where)
    written = FILE.read_text()
    signatures = [b["signature"] for e in emulator.requests if e.reply for b in e.reply["content"] if "signature" in b]
    assert signatures and "Not for [hidden]" in written
    assert [secret for secret in (*secrets, *signatures, "req_", "msg_") if secret in written] == []
    assert json.loads(replay("--json").stdout)["model"] == "claude-opus-5-6"


def test_a_run_that_breaks_off_keeps_what_was_paid_for():
    emulator = Emulator()
    emulator.responder = lambda _: Reply.error(403, "No.") if len(emulator.requests) == 10 else None
    assert doctor(emulator, "--yes", *KNOWN, *RECORD).exit_code == 1
    assert "none of the 10 exchanges" in replay().stdout


def test_nothing_is_spent_if_the_file_cannot_be_written_and_nothing_is_written_without_consent():
    emulator = Emulator()
    assert "Cannot write" in doctor(emulator, "--yes", "--record", "absent/run.jsonl").stderr
    FILE.write_text("earlier")
    doctor(emulator, *RECORD, input="n\n")
    assert (emulator.requests, FILE.read_text()) == ([], "earlier")


def test_what_is_no_recording_is_refused_by_name():
    assert "Cannot read run.jsonl" in replay().stderr
    report(Emulator(rejected_betas=(INLINE,)), *KNOWN, *RECORD)
    heading, *lines = FILE.read_text().splitlines()
    for damaged, cause in [
        ([""], "Line 1"),
        (['{"a": 1}'], "Line 1"),
        ([heading], "holds no exchange"),
        ([heading, lines[0], lines[1][:50]], "Line 3"),
        ([heading, *lines[3:]], "first request of its conversation is missing"),
        ([heading.replace('"anthropic"', '"elsewhere"'), *lines], "Unknown platform"),
    ]:
        FILE.write_text("\n".join(damaged))
        result = replay()
        assert (result.exit_code, cause in result.stderr) == (1, True), result.output
    assert replay(*RECORD).exit_code == 2
