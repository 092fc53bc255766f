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
from keepwarm.toolbox.errors import ToolboxError

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_EDITOR_VARIABLE = re.compile(r"\$\{(?:input|command|config):[^}]*\}")
# Other programs' names for the same keys.
_ALIASES = {"transport": "type", "transportType": "type", "serverUrl": "url", "httpUrl": "url"}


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
    folder = Path()
    if not isinstance(source, Mapping):
        import json5  # Editors allow comments and trailing commas in this file.

        path = Path(source).expanduser()
        folder = path.parent
        try:
            data = path.read_bytes()
            content = json5.loads(data.decode(json.detect_encoding(data)))
        except (OSError, ValueError) as error:
            raise SettingsError(f"Cannot read {where}: {error}. It must be a JSON file with `mcpServers`.") from error
    table = content.get("mcpServers", content.get("servers", content)) if isinstance(content, Mapping) else None
    if not isinstance(table, Mapping) or not all(isinstance(entry, Mapping) for entry in table.values()):
        raise SettingsError(f'Expected {{"mcpServers": {{"NAME": {{"command" or "url": ...}}}}}} in {where}.')
    return {
        name: _server(entry, f"server {name!r} in {where}", folder)
        for name, entry in table.items()
        if not entry.get("disabled") and entry.get("enabled") is not False
    }


def _server(entry: Mapping[str, Any], where: str, folder: Path) -> ServerConfig:
    entry = {_ALIASES[key]: value for key, value in entry.items() if key in _ALIASES} | dict(entry)
    ours = {key: value for key, value in entry.items() if key in ServerConfig.__struct_fields__ and value is not None}
    try:
        config = msgspec.convert(_expanded(ours, where), ServerConfig)
    except msgspec.ValidationError as error:
        raise SettingsError(f"Bad value for {where}: {error}.") from error
    if bool(config.command) == bool(config.url):
        raise SettingsError(f"The {where} needs either `command` or `url`.")
    if config.url and not config.url.startswith(("http://", "https://")):
        raise SettingsError(f"The url of {where} must start with http:// or https://.")
    if env_file := entry.get("envFile"):
        return msgspec.structs.replace(config, env={**_read_env(str(env_file), where, folder), **config.env})
    return config


def _read_env(name: str, where: str, folder: Path) -> dict[str, str]:
    """A relative path starts at the folder of the JSON file."""
    from dotenv import dotenv_values

    path = folder / Path(_expanded(name, where)).expanduser()
    try:
        with path.open(encoding="utf-8-sig") as file:
            return {key: value for key, value in dotenv_values(stream=file).items() if value is not None}
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot read the envFile of {where}: {error}.") from error


def _expanded(value: Any, where: str) -> Any:
    def variable(match: re.Match[str]) -> str:
        if (text := os.environ.get(match[1], match[2])) is None:
            raise SettingsError(f"The {where} uses ${{{match[1]}}}, which is not set. Set it, or give a :-default.")
        return text

    if isinstance(value, Mapping):
        return {key: _expanded(item, where) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_expanded(item, where) for item in value]
    if not isinstance(value, str | os.PathLike):
        return value
    if asked := _EDITOR_VARIABLE.search(os.fspath(value)):
        raise SettingsError(f"The {where} uses {asked[0]}, which only an editor can fill in. Use ${{env:NAME}} there.")
    return _VARIABLE.sub(variable, os.fspath(value))
