import ssl

import pytest
import trustme

from keepwarm.errors import SettingsError
from keepwarm.gateway.guard import check_exposure
from keepwarm.settings import Settings
from tests.gateway.support import HEADERS, HELLO, Upstream, error_of


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "gateway.test"])
def test_listening_beyond_loopback_takes_a_token_or_the_flag(host):
    with pytest.raises(SettingsError, match="KEEPWARM_TOKEN"):
        check_exposure(Settings(host=host))
    check_exposure(Settings(host=host, token="t"))
    check_exposure(Settings(host=host, allow_unauthenticated=True))


def test_the_token(make_gateway, upstream):
    gateway = make_gateway(token="sesame")
    for wrong in ({}, {"keepwarm-token": "s\xe9same"}, {"authorization": "Bearer sesame"}):
        assert error_of(gateway.ask(HELLO, HEADERS | wrong)) == (401, "authentication_error")
    assert [gateway.get(path).status for path in ("/v1/models", "/metrics", "/healthz")] == [401, 401, 200]
    assert gateway.get("/metrics", {"authorization": "Bearer sesame"}).status == 200
    assert not upstream.seen
    assert gateway.ask(HELLO, HEADERS | {"keepwarm-token": "sesame"}).status == 200
    assert "sesame" not in str(upstream.seen[0].headers)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "https://page.test"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost:3000"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "page.test:8787"}, 403),
        ({"host": "localhost.page.test"}, 403),
        ({"host": "[::1]:8787"}, 200),
        ({"host": "Ours.test:8787"}, 200),
        ({"origin": "https://ours.test"}, 200),
        ({"sec-fetch-mode": "cors"}, 200),  # as Node's fetch sends
    ],
)
def test_web_pages_are_refused(make_gateway, upstream, headers, status):
    assert make_gateway(allowed_hosts=("OURS.test",)).ask(HELLO, HEADERS | headers).status == status
    assert len(upstream.seen) == (status == 200)


def test_no_request_leaves_the_upstream(make_gateway, upstream):
    gateway = make_gateway(upstream=f"{upstream.url}/base")
    with Upstream() as other:
        authority = other.url.removeprefix("http://")
        for target in (f"{other.url}/v1/messages", "/../v1/messages", "/a/%2e%2E/%2e%2e/b"):
            assert error_of(gateway.ask(path=target)) == (400, "invalid_request_error")
        gateway.get(f"//{authority}/x", {"host": authority, "x-forwarded-host": authority})
        upstream.script.append(lambda h: h.reply(b"", 307, {"location": other.url}))
        assert gateway.ask().status == 307
    assert [seen.path for seen in upstream.seen] == [f"/base//{authority}/x", "/base/v1/messages"]
    assert not other.seen


def test_tls_is_verified_and_a_custom_authority_works(make_gateway, tmp_path):
    authority, context, pem = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(pem)
    with Upstream(context) as secure:
        refused = make_gateway(upstream=secure.url).ask()
        assert (refused.status, b"certificate verify failed" in refused.body, secure.seen) == (502, True, [])
        assert make_gateway(upstream=secure.url, ca_file=str(pem)).ask().status == 200
    with pytest.raises(SettingsError, match="ca_file"):
        make_gateway(ca_file=str(tmp_path / "missing.pem"))


@pytest.mark.parametrize("variable", ["http_proxy", "all_proxy"])
def test_proxy_variables(make_gateway, upstream, monkeypatch, variable):
    for name in ("http_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with Upstream() as proxy:
        proxy.script.append(lambda h: h.reply())
        monkeypatch.setenv(variable, proxy.url.replace("http://", "me:hush@"))
        make_gateway().ask()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        make_gateway().ask()
    assert [(s.path, s.headers["proxy-authorization"]) for s in proxy.seen] == [
        (f"{upstream.url}/v1/messages", "Basic bWU6aHVzaA==")
    ]
    assert len(upstream.seen) == 1
