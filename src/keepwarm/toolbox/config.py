"""The usual `mcpServers` JSON, read into checked settings."""

import json
import os
import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import msgspec

from keepwarm.errors import SettingsError
from keepwarm.toolbox.entries import ToolboxError

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")


class ServerConfig(msgspec.Struct, frozen=True):
    """Other programs share the file, so keys that are not listed here are theirs and are ignored."""

    type: Literal["stdio", "http", "streamable-http", "streamable_http", "streamableHttp", "sse"] | None = None
    command: str = ""
    args: tuple[str | int, ...] = ()
    env: dict[str, str | int | float | bool] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}


def require_mcp() -> None:
    """Say what to install, where importing the `mcp` package would fail with some missing name."""
    install = "pip install 'keepwarm[mcp]'"
    try:
        version = metadata.version("mcp")
    except metadata.PackageNotFoundError:
        raise ToolboxError(f"MCP servers need an extra: {install}") from None
    if not version.startswith("2."):
        raise ToolboxError(
            f"MCP servers need mcp 2.x, but mcp {version} is installed, perhaps for another package: {install}"
        )


def read_servers(source: str | os.PathLike[str] | Mapping[str, Any]) -> dict[str, ServerConfig]:
    """`source` is a JSON file, its content, or just the table of servers."""
    where = "the MCP servers" if isinstance(source, Mapping) else os.fspath(source)
    content: Any = source
    if not isinstance(source, Mapping):
        try:
            content = json.loads(Path(source).expanduser().read_bytes())
        except (OSError, ValueError) as error:
            raise SettingsError(f"Cannot read {where}: {error}. It must be a JSON file with `mcpServers`.") from error
    table = content.get("mcpServers", content.get("servers", content)) if isinstance(content, Mapping) else None
    if not isinstance(table, Mapping) or not all(isinstance(entry, Mapping) for entry in table.values()):
        raise SettingsError(f'Expected {{"mcpServers": {{"NAME": {{"command" or "url": ...}}}}}} in {where}.')
    return {
        name: _server(entry, f"server {name!r} in {where}")
        for name, entry in table.items()
        if not entry.get("disabled")
    }


def _server(entry: Mapping[str, Any], where: str) -> ServerConfig:
    ours = {key: value for key, value in entry.items() if key in ServerConfig.__struct_fields__ and value is not None}
    try:
        config = msgspec.convert(_expanded(ours, where), ServerConfig)
    except msgspec.ValidationError as error:
        raise SettingsError(f"Bad value for {where}: {error}.") from error
    if bool(config.command) == bool(config.url):
        raise SettingsError(f"The {where} needs either `command` or `url`.")
    if config.url and not config.url.startswith(("http://", "https://")):
        raise SettingsError(f"The url of {where} must start with http:// or https://.")
    return config


def _expanded(value: Any, where: str) -> Any:
    def variable(match: re.Match[str]) -> str:
        if (text := os.environ.get(match[1], match[2])) is None:
            raise SettingsError(f"The {where} uses ${{{match[1]}}}, which is not set. Set it, or give a :-default.")
        return text

    if isinstance(value, Mapping):
        return {key: _expanded(item, where) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_expanded(item, where) for item in value]
    return _VARIABLE.sub(variable, os.fspath(value)) if isinstance(value, str | os.PathLike) else value
