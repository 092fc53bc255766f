"""mcp.json, as editors and other programs write it."""

import pytest

from keepwarm.errors import SettingsError
from keepwarm.toolbox.config import ServerConfig, read_servers


def test_an_editors_file_is_read_as_meant(tmp_path):
    (tmp_path / ".env").write_text('# Secrets\r\nexport KEY="a b"\r\nMODE=file\r\n', encoding="utf-8-sig")
    text = """{
      // Ours
      "servers": {
        "local": {"command": "run", "envFile": ".env", "env": {"MODE": "own"},},
        "old": {"url": "http://127.0.0.1/sse", "transport": "sse"}, /* still needed */
        "off": {"command": "run", "enabled": false, "args": ["${input:key}"]},
      },
    }"""
    (tmp_path / "mcp.json").write_text(text, encoding="utf-16")
    assert read_servers(tmp_path / "mcp.json") == {
        "local": ServerConfig(command="run", env={"KEY": "a b", "MODE": "own"}),
        "old": ServerConfig("sse", url="http://127.0.0.1/sse"),
    }


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"env": {"KEY": "${input:api-key}"}}, "input:api-key}, which only an editor"),
        ({"envFile": "absent.env"}, "envFile of server 'a'.*absent.env"),
        ({"transport": "websocket"}, "websocket"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(entry, words):
    with pytest.raises(SettingsError, match=words):
        read_servers({"a": {"command": "run", **entry}})
