"""`sign = "aws"`, a signed request without it, and the doctor with IAM."""

import json
import logging
import os
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx2
import pytest
from botocore.exceptions import ClientError
from click.testing import CliRunner

from keepwarm.cli import main
from keepwarm.emulator import Reply
from keepwarm.errors import KeepwarmError
from tests.bedrock.support import KEY_ID, MODEL, SECRET, SESSION_TOKEN, Agent, with_headers

SECRETS = (KEY_ID, SECRET, SESSION_TOKEN, "AKIADUMMYCALLER")


def test_the_emulator_refuses_a_wrong_signature(site):
    Agent(site.boto(site.upstream)).say()
    with pytest.raises(ClientError, match="InvalidSignatureException"):
        Agent(site.boto(site.upstream, secret="wrong")).say()


def test_an_arn_is_signed_as_aws_reads_it(site):
    Agent(site.client("signed"), model=f"arn:aws:bedrock:us-east-1:123456789012:inference-profile/{MODEL}").say()
    assert f"Credential={KEY_ID}/" in site.emulator.requests[0].headers["authorization"]
    assert site.rows("cost_usd")[0][0] > 0


def test_no_credential_reaches_the_store_a_log_or_a_reply(site, caplog):
    caplog.set_level(logging.DEBUG, "keepwarm")
    agent = Agent(site.client("signed", record=True))
    agent.say()
    site.emulator.rules.aws_secrets[KEY_ID] = "another"
    with pytest.raises(ClientError, match=r"(?s)InvalidSignatureException.*x-amz-security-token:\[hidden\]") as refusal:
        agent.say()
    stored = b"".join(path.read_bytes() for path in Path(site.state).parent.glob("state.db*")).decode("latin-1")
    assert [secret for secret in SECRETS if secret in stored + caplog.text + str(refusal.value.response)] == []
    assert "AKIADUMMYCALLER" not in str(site.emulator.requests[0].headers)


def test_it_follows_keys_that_are_rotated_in_their_file(site, tmp_path, monkeypatch):
    def rotate(key_id):
        site.emulator.rules.aws_secrets.clear()
        site.emulator.rules.aws_secrets[key_id] = SECRET
        (tmp_path / "keys").write_text(f"[default]\naws_access_key_id={key_id}\naws_secret_access_key={SECRET}\n")

    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    rotate("AKIAFIRST")
    agent = Agent(site.client("signed"))
    first = agent.say()
    rotate("AKIASECOND")
    assert agent.say()["keepwarm-conversation"] == first["keepwarm-conversation"]
    assert site.rows("status") == [(200,), (200,)]


def test_it_follows_credentials_that_expire(site, tmp_path, monkeypatch):
    def rotate(key_id):
        site.emulator.rules.aws_secrets[key_id] = SECRET
        keys = {"AccessKeyId": key_id, "SecretAccessKey": SECRET, "Expiration": soon.isoformat()}
        (tmp_path / "keys").write_text(json.dumps({"Version": 1, **keys}))

    soon = datetime.now(UTC) + timedelta(minutes=2)
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
        monkeypatch.delenv(f"AWS_{name}")
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path / 'keys'}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    rotate("ASIAFIRST")
    agent = Agent(site.client("signed"))
    agent.say()
    rotate("ASIASECOND")
    agent.say()
    assert ["ASIASECOND" in entry.headers["authorization"] for entry in site.emulator.requests] == [False, True]


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("POST", "/guardrail/g/version/1/apply"),
        ("POST", "/async-invoke"),
        ("GET", f"/model/{MODEL}/converse"),
        ("POST", f"/other/model/{MODEL}/converse"),
        ("POST", "/model/a/b/converse"),
        ("POST", "/other/v1/messages"),
        ("POST", "/v1/messages/batches"),
    ],
)
def test_it_signs_only_model_calls(site, method, path):
    reply = httpx2.request(method, site.gateway(sign="aws") + path, json={})
    assert (reply.status_code, "signs only calls to a model" in reply.text) == (403, True)
    assert site.emulator.requests == []


def test_callers_are_told_apart_by_their_key_ids(site):
    url = site.gateway(sign="aws")
    for key_id in ("AKIAONE", "AKIATWO", "AKIAONE"):
        Agent(site.boto(url, key_id)).say()
    one, two, one_again = site.rows("credential")
    assert one == one_again != two


def test_a_token_is_required_where_one_is_set_and_outlasts_the_callers_keys(site):
    url = site.gateway(sign="aws", token="dummy-token")
    with pytest.raises(ClientError, match=r"AccessDeniedException.*needs.*token"):
        Agent(site.boto(url)).say()
    for key_id in ("ASIAONE", "ASIATWO"):
        Agent(with_headers(site.boto(url, key_id), {"keepwarm-token": "dummy-token"})).say()
    assert len(set(site.rows("credential"))) == 1
    assert "dummy-token" not in str([entry.headers for entry in site.emulator.requests])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"allow_unauthenticated": True}, "spends its AWS account"),
        ({"host": "0.0.0.0"}, "spends its AWS account"),
        ({"platform": "anthropic"}, "is for AWS"),
    ],
)
def test_an_unsafe_gateway_does_not_start(site, options, words):
    with pytest.raises(KeepwarmError, match=words):
        site.gateway(sign="aws", **options)


def test_a_gateway_without_credentials_does_not_start(site, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(KeepwarmError, match="no AWS credentials"):
        site.gateway(sign="aws")


@pytest.mark.parametrize("checks_signatures", [True, False])
def test_without_sign_a_signed_request_is_not_called_healthy(site, caplog, checks_signatures):
    agent = Agent(site.boto(site.gateway()))
    if not checks_signatures:
        site.emulator.rules.aws_secrets.clear()
    for _ in range(2):
        with suppress(ClientError):
            agent.say()
    assert caplog.text.count("--sign aws") == 1
    for name in ("explain", "advise"):
        said = CliRunner().invoke(main, [name, "--state", site.state]).output
        assert "--sign aws" in said and "No cache misses." not in said, said


def test_run_points_boto3_at_the_gateway(site):
    program = f"""import boto3
messages = [{{"role": "user", "content": [{{"text": "Hi"}}]}}]
boto3.client("bedrock-runtime", "us-east-1").converse(modelId="{MODEL}", messages=messages)"""
    options = ["--sign", "aws", "--upstream", site.upstream, "--state", site.state]
    # If the variable were not set by keepwarm, the call would go to a closed port.
    environment = os.environ | {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
    arguments = [sys.executable, "-m", "keepwarm", "run", *options, "--", sys.executable, "-c", program]
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert (done.returncode, "1 request" in done.stderr) == (0, True), done.stderr


@pytest.mark.parametrize("options", [["--sign", "aws"], ["--platform", "bedrock-invoke"]])
def test_the_doctor_signs(site, monkeypatch, options):
    if "--sign" not in options:
        monkeypatch.delenv("ANTHROPIC_API_KEY")
    arguments = ["doctor", "--upstream", site.upstream, "--model", MODEL, "--yes", "--json", *options]
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    assert all(f"Credential={KEY_ID}/" in entry.headers["authorization"] for entry in site.emulator.requests)
    assert any(entry.usage and entry.usage.read for entry in site.emulator.requests)

    site.emulator.script(Reply.error(403, f"Wrong: {SESSION_TOKEN}"))
    assert "Wrong: [hidden]" in CliRunner().invoke(main, arguments).output
