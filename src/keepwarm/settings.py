"""Settings: flags, then KEEPWARM_* variables, then keepwarm.toml."""

import hashlib
import hmac
import os
import re
import tomllib
from difflib import get_close_matches
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar
from urllib.parse import urlsplit

import msgspec
import platformdirs
from msgspec import Meta

from keepwarm.api.profiles import UNKNOWN_PLATFORM, Model, Platform, Profiles
from keepwarm.errors import SettingsError
from keepwarm.labels import BadLabels, read_labels

_PREFIX = "KEEPWARM_"
_BACKSLASHES = r"Put a value with backslashes in single quotes, as in 'D:\temp\new.db'."
# What `[apps.NAME]` may hold. The other keys describe the process, its store, or who may do what.
_BY_REQUEST = (
    "labels",
    "instructions",
    "volatile",
    "ttl",
    "history",
    "stale_thinking",
    "defer",
    "markers",
    "reversible",
    "fan_out_wait_seconds",
    "workarounds",
    "observe",
    "holdout",
    "record",
    "keep_alive",
    "keep_alive_cap_usd",
)
_Positive = Annotated[float, Meta(gt=0)]
_T = TypeVar("_T")


def _default_state() -> str:
    try:
        return str(platformdirs.user_data_path("keepwarm") / "state.db")
    except RuntimeError:  # There is no home folder. That is an error only if this store is opened.
        return "~/.local/share/keepwarm/state.db"


class Token(msgspec.Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """One `[tokens.NAME]`. The file holds only the token's hash, so it need not be kept secret."""

    sha256: str
    labels: dict[str, str] | str = ""
    operator: bool = False


class Holder(NamedTuple):
    """Whoever presented a valid token. The shared `token` has no name."""

    name: str
    labels: dict[str, str]
    operator: bool


class Settings(msgspec.Struct, kw_only=True, dict=True):
    """docs/settings.md describes each key."""

    upstream: str = "https://api.anthropic.com"
    platform: str | None = None
    state: str = msgspec.field(default_factory=_default_state)
    retention_days: _Positive = 90
    labels: dict[str, str] | str = ""

    instructions: Literal["safe", "supersede", "off"] = "safe"
    volatile: tuple[str, ...] = ()
    ttl: Literal["auto", "5m", "1h"] = "auto"
    history: Literal["exact", "patient"] = "exact"
    stale_thinking: Literal["error", "strip"] = "error"
    defer: Literal["auto"] | tuple[str, ...] = ()
    markers: Literal["auto", "keep", "off"] = "auto"
    reversible: bool = True
    fan_out_wait_seconds: Annotated[float, Meta(ge=0, le=60)] = 3
    workarounds: bool = False
    observe: bool = False
    holdout: Annotated[float, Meta(ge=0, le=100)] = 0
    record: bool = False
    webhook: str | None = None
    keep_alive: bool = False
    keep_alive_cap_usd: _Positive = 1.0
    keep_alive_daily_cap_usd: _Positive = 500

    host: str = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8787
    workers: Annotated[int, Meta(ge=1)] = 1
    token: str | None = None
    allow_unauthenticated: bool = False
    allowed_hosts: tuple[str, ...] = ()
    sign: Literal["aws"] | None = None
    ca_file: str | None = None
    log_format: Literal["text", "json"] = "text"
    max_in_flight_mb: _Positive = 1024
    client_timeout_seconds: _Positive = 60
    upstream_timeout_seconds: _Positive = 3600
    drain_seconds: _Positive = 600

    models: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict)
    platforms: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict)
    policy: dict[str, Any] = msgspec.field(default_factory=dict)
    tokens: dict[str, Token] = msgspec.field(default_factory=dict)
    apps: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict)

    @cached_property
    def profiles(self) -> Profiles:
        return load_profiles(self.models, self.platforms)

    @cached_property
    def default_labels(self) -> dict[str, str]:
        return read_labels(self.labels)

    @property
    def platform_name(self) -> str:
        by_host = self.profiles.platform_of(urlsplit(self.upstream).hostname or "")
        # Only AWS takes its own signatures, so an unknown host is then a private endpoint of Bedrock's.
        return self.platform or ("bedrock-invoke" if self.sign and by_host == UNKNOWN_PLATFORM else by_host)

    @property
    def keeps_alive(self) -> bool:
        return self.keep_alive and not self.observe

    def for_app(self, name: str | None) -> "Settings":
        """As they apply to requests with this `app` label."""
        return self._by_app.get(name, self)

    @cached_property
    def _by_app(self) -> dict[str | None, "Settings"]:
        return {name: self._overridden_by(name, table) for name, table in self.apps.items()}

    def _overridden_by(self, name: str, table: dict[str, Any]) -> "Settings":
        checked = convert(table, Settings, f"[apps.{name}]")
        labels = self.default_labels | checked.default_labels | {"app": name}
        overrides = {key: getattr(checked, key) for key in table}
        settings = msgspec.structs.replace(self, **overrides | {"apps": {}})
        settings.profiles, settings.default_labels = self.profiles, labels
        return settings

    def holder_of(self, presented: str) -> Holder | None:
        """Whose token this is, or None if it is nobody's."""
        given = presented.encode(errors="surrogateescape")
        if not given:
            return None
        # The time that a look-up takes can give away only part of a hash, which is of no use in finding the token.
        if self.tokens and (holder := self._holders.get(hashlib.sha256(given).hexdigest())):
            return holder
        is_shared_token = self.token and hmac.compare_digest(given, self.token.encode(errors="surrogateescape"))
        return Holder("", {}, operator=False) if is_shared_token else None

    @cached_property
    def _holders(self) -> dict[str, Holder]:
        return {
            token.sha256.lower(): Holder(name, read_labels(token.labels), token.operator)
            for name, token in self.tokens.items()
        }


def load_settings(config: str | Path | None = None, defaults: dict[str, Any] | None = None, **flags: Any) -> Settings:
    """Flags that are None count as not given."""
    variables = {k.removeprefix(_PREFIX).lower(): v for k, v in os.environ.items() if k.startswith(_PREFIX) and v}
    variables.pop("config", None)
    path = settings_file(config)
    layers = {
        str(path): _read_settings(path) if path else {},
        f"the {_PREFIX}* variables": {key: _from_variable(key, value) for key, value in variables.items()},
        "the options": {k: os.fspath(v) if isinstance(v, Path) else v for k, v in flags.items() if v is not None},
    }
    merged = dict(defaults or {})
    for source, layer in layers.items():
        _check_tables(layer, source)
        convert(layer, Settings, source)
        merged |= layer
    settings = convert(merged, Settings, "the settings")
    _check(settings)
    return settings


def settings_file(config: str | Path | None) -> Path | None:
    """The one that was named, or else ./keepwarm.toml if it exists."""
    named, usual = config or os.environ.get(f"{_PREFIX}CONFIG"), Path("keepwarm.toml")
    return Path(named) if named else usual if usual.exists() else None


def load_profiles(
    models: dict[str, dict[str, Any]] | None = None, platforms: dict[str, dict[str, Any]] | None = None
) -> Profiles:
    """The shipped facts, with overrides. `like = "MODEL"` starts a new entry from an existing one."""
    facts = msgspec.json.decode(_shipped_facts())
    for name, entry in (models or {}).items():
        _list_beside_its_like(name, entry.get("like"), facts)
    return Profiles(
        _overridden(facts["models"], models or {}, Model, "models"),
        _overridden(facts["platforms"], platforms or {}, Platform, "platforms"),
    )


@cache
def _shipped_facts() -> bytes:
    """As JSON, from which each caller quickly gets a copy of its own."""
    return msgspec.json.encode(_read_toml(Path(__file__).with_name("profiles.toml")))


def _list_beside_its_like(name: str, like: object, facts: dict[str, Any]) -> None:
    """What a platform says of some models only holds for an entry that is like one, such as a Bedrock ARN."""
    ids = [each for each, entry in facts["models"].items() if like in (each, *entry.get("aliases", ()))]
    for platform in facts["platforms"].values():
        for listed in platform.values():
            if isinstance(listed, list) and any(each in listed for each in ids):
                listed.append(name)


def convert(values: dict[str, Any], kind: type[_T], source: str) -> _T:
    """Check a table of settings against its Struct, naming any unknown key."""
    known = kind.__struct_fields__  # type: ignore[attr-defined]
    for key in values.keys() - set(known):
        advice = "".join(f" Did you mean {near!r}?" for near in get_close_matches(key, known, n=1))
        name = f"{key!r} ({_PREFIX}{key.upper()})" if _PREFIX in source else repr(key)
        raise SettingsError(f"Unknown key {name} in {source}.{advice or ' The keys are: ' + ', '.join(known)}")
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SettingsError(f"Bad value in {source}: {error}. docs/settings.md lists the allowed values.") from error


def _overridden(shipped: dict[str, Any], overrides: dict[str, Any], kind: type[_T], table: str) -> dict[str, _T]:
    entries = dict(shipped)
    ids = {alias: name for name, entry in shipped.items() for alias in entry.get("aliases", ())}
    for name, override in overrides.items():
        name, override = ids.get(name, name), dict(override)
        base = entries.get(name, {})
        if like := override.pop("like", None):
            if ids.get(like, like) not in entries:
                raise SettingsError(f"[{table}.{name}] is like {like!r}, but only these exist: {', '.join(entries)}")
            base = {k: v for k, v in entries[ids.get(like, like)].items() if k not in ("aliases", "hosts")}
        entries[name] = base | {k: base.get(k, {}) | v if isinstance(v, dict) else v for k, v in override.items()}
    return {name: convert(entry, kind, f"[{table}.{name}]") for name, entry in entries.items()}


def _from_variable(key: str, value: str) -> Any:
    if key not in ("volatile", "allowed_hosts", "defer") or (key, value) == ("defer", "auto"):
        return value
    try:
        return msgspec.json.decode(value, type=list[str])
    except msgspec.DecodeError as error:
        raise SettingsError(f'{_PREFIX}{key.upper()} must be a JSON list such as ["a", "b"]: {error}') from error


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot read {path}: {error}. It must be a TOML file in UTF-8. {_BACKSLASHES}") from error


def _read_settings(path: Path) -> dict[str, Any]:
    """In double quotes, "D:\\temp\\new.db" is valid TOML for a name with a tab and a line break in it."""
    table = _read_toml(path)
    for key, value in [pair for each in (table, *_tables_in(table, "apps").values()) for pair in each.items()]:
        # A pattern may well hold a tab or a line break, but a backspace there was meant as a word boundary.
        mistakes = "\b\f" if key == "volatile" else "\b\f\t\n\r"
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and any(character in text for character in mistakes):
                raise SettingsError(f"In {path}, {key} holds a control character. {_BACKSLASHES}")
    return table


def _check_tables(layer: dict[str, Any], source: str) -> None:
    """msgspec's errors do not say which entry of a table is at fault."""
    for name, entry in _tables_in(layer, "tokens").items():
        convert(entry, Token, f"[tokens.{name}] of {source}")
    for name, entry in _tables_in(layer, "apps").items():
        if fixed := [key for key in entry if key in Settings.__struct_fields__ and key not in _BY_REQUEST]:
            raise SettingsError(
                f"In [apps.{name}] of {source}, {fixed[0]} cannot differ by application. Move it out of that table, "
                f"above the first one if it is a plain key. An application may set: {', '.join(_BY_REQUEST)}"
            )
        _check_app(name, convert(entry, Settings, f"[apps.{name}] of {source}"))


def _tables_in(layer: dict[str, Any], key: str) -> dict[str, dict[str, Any]]:
    """Anything of another shape is left for `convert` to report."""
    tables = layer.get(key)
    return {name: each for name, each in tables.items() if isinstance(each, dict)} if isinstance(tables, dict) else {}


def _check_app(name: str, own: Settings) -> None:
    try:
        _check_labels_and_patterns(own)
        if read_labels({"app": name}) != {"app": name} or own.default_labels.get("app", name) != name:
            raise SettingsError("the table's name must be exactly the `app` label of its requests.")
    except (SettingsError, BadLabels) as error:
        raise SettingsError(f"In [apps.{name}]: {error}") from error


def _check_tokens(settings: Settings) -> None:
    names: dict[str, str] = {}
    for name, token in settings.tokens.items():
        digest = token.sha256.lower()
        if not (name.strip() and name.isprintable()):
            raise SettingsError(f"The token name {name!r} must be printable text, such as pay or alice.")
        if not re.fullmatch("[0-9a-f]{64}", digest) or digest == hashlib.sha256().hexdigest():
            raise SettingsError(
                f"In [tokens.{name}], sha256 must be the 64 hex digits of the hash of a token that is not empty. "
                'Get them from: printf %s "$TOKEN" | sha256sum'
            )
        if names.setdefault(digest, name) != name:
            raise SettingsError(f"[tokens.{names[digest]}] and [tokens.{name}] are the same token. Give each its own.")
        try:
            read_labels(token.labels)
        except BadLabels as error:
            raise SettingsError(f"Bad labels in [tokens.{name}]: {error}.") from error
    if settings.token and (holder := settings.holder_of(settings.token)) and holder.name:
        raise SettingsError(f"[tokens.{holder.name}] is the same as the shared token. Give it its own.")


def _is_http_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False


def _check(settings: Settings) -> None:
    _check_tokens(settings)
    if settings.webhook and not _is_http_url(settings.webhook):
        raise SettingsError("webhook must be a URL such as https://hooks.example.com/keepwarm.")
    if not _is_http_url(settings.upstream) or (url := urlsplit(settings.upstream)).query or url.username:
        raise SettingsError("upstream must be a URL such as https://api.anthropic.com, with no query or password.")
    known = [*settings.profiles.platforms]
    if settings.platform not in (None, *known):
        raise SettingsError(f"Unknown platform {settings.platform!r}. Choose one of: {', '.join(known)}")
    _check_labels_and_patterns(settings)


def _check_labels_and_patterns(settings: Settings) -> None:
    try:
        read_labels(settings.labels)
    except BadLabels as error:
        raise SettingsError(f"Bad labels: {error}. Write them as team=pay,app=support.") from error
    for pattern in settings.volatile:
        try:
            re.compile(pattern)
        except re.error as error:
            raise SettingsError(f"The volatile pattern {pattern!r} is not a regular expression: {error}") from error
