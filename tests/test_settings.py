import hashlib
import socket
import sys
import tomllib

import pytest

from keepwarm.errors import SettingsError
from keepwarm.settings import Settings, load_settings
from tests.test_docs import ROOT, fenced

PAY, ALICE = (hashlib.sha256(token).hexdigest() for token in (b"pay-token", b"alice-token"))


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "keepwarm.toml"


def test_flags_then_variables_then_the_file(file, monkeypatch):
    file.write_text('port = 1\nworkers = 1\nttl = "1h"')
    monkeypatch.setenv("KEEPWARM_PORT", "2")
    monkeypatch.setenv("KEEPWARM_WORKERS", "2")
    monkeypatch.setenv("KEEPWARM_VOLATILE", '["a,b"]')
    monkeypatch.setenv("KEEPWARM_RECORD", "true")
    settings = load_settings(port=3, workers=None)
    assert (settings.port, settings.workers, settings.ttl, settings.volatile, settings.record) == (
        3,
        2,
        "1h",
        ("a,b",),
        True,
    )


def test_a_file_as_windows_saves_it(file):
    file.write_bytes(b'\xef\xbb\xbf\r\n# caf\xc3\xa9\r\nttl = "1h"\r\n\r\n')
    assert load_settings().ttl == "1h"


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ('instructons = "off"', "'instructons'.*Did you mean 'instructions'"),
        ('ttl = "2h"', "'2h'.*ttl"),
        ("holdout = 101", "holdout"),
        ('volatile = ["("]', "not a regular expression"),
        ('platform = "azure"', "'azure'"),
        ("[models.claude-opus-5]\nthread = false", "'thread'.*models.claude-opus-5"),
        ('[models.mine]\nlike = "gpt"', "'gpt'"),
        ('webhook = "hooks.example.com"', "webhook must be a URL"),
        ('webhook = "http://[::1"', "webhook must be a URL"),
        ('[tokens.pay]\nsha256 = "pay-token"', r"tokens.pay.*64 hex digits"),
        (f'[tokens.pay]\nsha256 = "{hashlib.sha256().hexdigest()}"', "not empty"),
        ("[tokens.pay]\noperator = true", "tokens.pay.*sha256"),
        (f'[tokens.pay]\nsha256 = "{PAY}"\nlabel = "a=b"', "tokens.pay.*Did you mean 'labels'"),
        (f'[tokens.pay]\nsha256 = "{PAY}"\nlabels = "team"', "tokens.pay.*needs a value"),
        (f'[tokens.a]\nsha256 = "{PAY}"\n[tokens.b]\nsha256 = "{PAY.upper()}"', "tokens.a.*tokens.b.*same token"),
        (f'token = "pay-token"\n[tokens.pay]\nsha256 = "{PAY}"', "same as the shared token"),
        ("[apps.pay]\nport = 1", "apps.pay.*port cannot differ by application"),
        ('[[apps.pay.policy.rules]]\naction = "allow"', "apps.pay.*policy cannot differ"),
        ('[apps.pay]\nttl = "2h"', "apps.pay.*'2h'"),
        ("[apps.pay]\nholdot = 5", "apps.pay.*Did you mean 'holdout'"),
        ('[apps.pay]\nvolatile = ["("]', "apps.pay.*not a regular expression"),
        ('[apps.pay]\nvolatile = ["\\bid"]', "in single quotes"),
        ('[apps.pay]\nlabels = "app=other"', "apps.pay.*exactly the `app` label"),
        ('[apps." pay"]', "exactly the `app` label"),
        ("[apps]\nholdout = 5", "apps"),
        ("port = ", "keepwarm.toml.*line 1|keepwarm.toml.*end of document"),
    ],
)
def test_a_mistake_is_named(file, content, named):
    file.write_text(content)
    with pytest.raises(SettingsError, match=named):
        load_settings()


def test_an_unknown_variable_and_a_missing_file_are_named(file, monkeypatch):
    with pytest.raises(SettingsError, match=r"other\.toml"):
        load_settings("other.toml")
    monkeypatch.setenv("KEEPWARM_PROT", "1")
    with pytest.raises(SettingsError, match="KEEPWARM_PROT"):
        load_settings()


def test_overrides_keep_the_rest_of_an_entry(file):
    file.write_text(
        '[models.mine]\nlike = "claude-haiku-4-5"\nprices = { input = 9 }\n[platforms.vertex]\nsystem_messages = false'
    )
    profiles = load_settings().profiles
    mine = profiles.get("mine").model
    assert (mine.prices.input, mine.prices.output, mine.min_cacheable_tokens) == (9, 5, 4096)
    assert not profiles.get("claude-opus-5", "vertex").can.system_messages


@pytest.mark.parametrize(
    ("upstream", "platform"),
    [
        ("https://api.anthropic.com", "anthropic"),
        ("https://bedrock-mantle.us-east-1.api.aws/anthropic", "bedrock"),
        ("https://us-east5-aiplatform.googleapis.com/v1", "vertex"),
        ("https://acme.services.ai.azure.com/anthropic/", "foundry"),
        ("https://api.anthropic.com.example.org", "unknown"),
    ],
)
def test_a_known_host_implies_its_platform(upstream, platform):
    assert load_settings(upstream=upstream).platform_name == platform


@pytest.mark.parametrize(
    "name",
    [
        "claude-sonnet-4-5",
        "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
        "claude-sonnet-4-5@20250929",
        "anthropic/claude-sonnet-4-5",
    ],
)
def test_a_model_is_known_by_its_cloud_names(name):
    assert load_settings().profiles.get(name).model_id == "claude-sonnet-4-5-20250929"


def test_tests_cannot_look_up_an_outside_host():
    with pytest.raises(RuntimeError, match="loopback"):
        sys.audit("socket.getaddrinfo", "example.invalid", 443, socket.AF_INET, socket.SOCK_STREAM, 0)


@pytest.mark.parametrize("line", [r'state = "D:\temp\new.db"', r'state = "C:\Users\a.db"', r'volatile = ["\bid\b"]'])
def test_backslashes_in_double_quotes_are_refused_with_the_remedy(tmp_path, line):
    (tmp_path / "keepwarm.toml").write_text(line)
    with pytest.raises(SettingsError, match="in single quotes"):
        load_settings(tmp_path / "keepwarm.toml")


def test_a_token_names_its_holder(file):
    file.write_text(
        f'token = "shared"\n[tokens.pay]\nsha256 = "{PAY}"\nlabels = {{ team = "pay" }}\n'
        f'[tokens.alice]\nsha256 = "{ALICE.upper()}"\noperator = true'
    )
    holder_of = load_settings().holder_of
    assert holder_of("pay-token") == ("pay", {"team": "pay"}, False)
    assert holder_of("alice-token") == ("alice", {}, True)
    assert holder_of("shared") == ("", {}, False)
    assert [holder_of(wrong) for wrong in ("", "other", PAY, "caf\udce9")] == [None] * 4


def test_the_manual_has_an_example_of_every_setting():
    examples = fenced(ROOT / "docs" / "settings.md", "toml")
    assert {key for example in examples for key in tomllib.loads(example)} == set(Settings.__struct_fields__)
