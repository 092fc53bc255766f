"""`ca_file` adds to the system's authorities in the two commands that call an upstream themselves."""

import ssl

import pytest
import trustme

from tests.gateway.support import Upstream
from tests.support.site import Agent, Site, keepwarm


@pytest.mark.parametrize("signer", ["system", "own"])
@pytest.mark.parametrize("command", ["doctor", "replay"])
def test_either_authority_is_trusted(tmp_path, monkeypatch, command, signer):
    authorities = {"system": trustme.CA(), "own": trustme.CA()}
    for name, authority in authorities.items():
        authority.cert_pem.write_to_path(tmp_path / f"{name}.pem")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system.pem"))
    monkeypatch.setenv("KEEPWARM_CA_FILE", str(tmp_path / "own.pem"))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authorities[signer].issue_cert("127.0.0.1").configure_cert(context)
    site = Site(tmp_path / "state.db", record=True)
    arguments = [Agent(site).answer().conversation, "--state", site.state] if command == "replay" else []
    site.close()

    with Upstream(context) as upstream:
        result = keepwarm(command, *arguments, "--upstream", upstream.url, "--yes")
        assert result.exit_code == 0, result.output
        assert upstream.seen
        monkeypatch.setenv("KEEPWARM_CA_FILE", "missing.pem")
        assert "ca_file" in keepwarm(command, *arguments, "--upstream", upstream.url, "--yes").output
