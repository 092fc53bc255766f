"""One version of one tool, made from a function, a raw definition or an MCP listing."""

import hashlib
import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import jsonschema
import referencing
from anthropic import beta_async_tool, beta_tool
from referencing.exceptions import Unresolvable

from keepwarm.api.codec import decode, encode
from keepwarm.api.tools import Tool, read_tool
from keepwarm.store.versions.owners import CONVERSATION_OWNER, TOOLBOX_OWNER
from keepwarm.text import printable, shorten
from keepwarm.toolbox.errors import ToolboxError, log
from keepwarm.toolbox.naming import fingerprint, name_of

if TYPE_CHECKING:
    from mcp import types

    from keepwarm.toolbox.servers import Server

LONGEST_NAME = 128
WITH_KEYWORDS = "(**)"  # ends the source of a function that came with a definition
_PROPERTY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_ILLEGAL = re.compile(r"[^a-zA-Z0-9_-]")
_BOOLEAN_BOUND = re.compile(rb'"exclusiveM(?:in|ax)imum":[tf]')
_COMBINATORS = ("oneOf", "anyOf", "allOf")


@dataclass(frozen=True, eq=False)
class ToolEntry:
    tool: Tool
    owner: str  # the same across restarts, and different for tools that only share a name
    call: Callable[[dict[str, Any]], Any] | None = None
    defer: bool = False
    timeout: float | None = None
    server: "Server | None" = None
    remote_name: str = ""
    read_only: bool = False
    source: str = ""  # where another process finds the function, if it can
    code: str = ""  # tells whether two versions have the same function

    @property
    def name(self) -> str:
        return self.tool.name

    @property
    def digest(self) -> str:
        return self.tool.digest

    def definition(self) -> dict[str, Any]:
        """A new copy each time, since callers add markers to what they are given."""
        definition: dict[str, Any] = decode(self.tool.definition)
        return definition

    @cached_property
    def schema_fault(self) -> str | None:
        """Why the API would refuse any request that holds this tool."""
        schema = self.definition().get("input_schema", {})
        if error := next(_META[self._validator.__class__].iter_errors(schema), None):
            fault = f"is not JSON Schema: {error.json_path}: {error.message}"
        elif illegal := [key for key in schema.get("properties", ()) if not _PROPERTY.fullmatch(key)]:
            fault = f"has a property {illegal[0]!r}, and the API takes only 1 to 64 ASCII letters, digits, _ . and -"
        else:
            return None
        fault = shorten(printable(fault), 300)
        if self.server or self.defer:
            log.warning("%s is left out, since its input_schema %s", self.name, fault)
        return fault

    def argument_faults(self, arguments: object) -> list[str]:
        # A pattern in JavaScript's dialect, or a reference to another document, is left for the tool to check.
        with suppress(re.error, Unresolvable):
            errors = zip(range(5), self._validator.iter_errors(arguments), strict=False)
            return [shorten(f"{error.json_path}: {error.message}", 300) for _, error in errors]
        return []

    @cached_property
    def _validator(self) -> Any:
        schema = self.definition().get("input_schema", {})
        draft7 = "draft-0" in str(schema.get("$schema"))
        kind = jsonschema.Draft7Validator if draft7 else jsonschema.Draft202012Validator
        return kind(schema, registry=referencing.Registry())  # an empty registry fetches nothing


_META: dict[type, Any] = {
    kind: kind(kind.META_SCHEMA) for kind in (jsonschema.Draft7Validator, jsonschema.Draft202012Validator)
}


def from_code(
    tool: Any, handler: Callable[..., Any] | None, name: str | None, defer: bool | None, timeout: float | None
) -> ToolEntry:
    call: Callable[[dict[str, Any]], Any] | None
    source = name_of(handler or tool)
    if isinstance(tool, Mapping):
        source = source and source + WITH_KEYWORDS
        definition, call = dict(tool), None if handler is None else partial(_with_keywords, handler)
        if handler is None and definition.get("type") in (None, "custom"):
            raise ToolboxError(f"The definition of {definition.get('name')!r} needs a function: add(definition, fn).")
    elif handler is None and (callable(tool) or hasattr(tool, "to_dict")):
        if not hasattr(tool, "to_dict"):
            tool = _sdk_tool(tool, name)
        definition, call, handler = dict(tool.to_dict()), tool.call, getattr(tool, "func", tool)
    else:
        raise ToolboxError("Give a function, an SDK tool, or a definition (a dict) and its function.")
    if name is not None:
        definition["name"] = name
    deferred = bool(definition.pop("defer_loading", False))
    for key in ("cache_control", "server"):  # markers are the planner's; `server` is for ToolIndex
        definition.pop(key, None)
    home = getattr(getattr(inspect.unwrap(handler) if handler else None, "__code__", None), "co_filename", "")
    defer = deferred if defer is None else defer
    entry = ToolEntry(
        _checked(definition), owner_for(home), call, defer, timeout, source=source, code=fingerprint(handler)
    )
    if not entry.defer and entry.schema_fault:  # a large catalogue is checked tool by tool, as each is loaded
        raise ToolboxError(f"The input_schema of {entry.name} {entry.schema_fault}")
    return entry


def from_mcp(listed: "types.Tool", name: str, server: "Server", owner: str, timeout: float | None) -> ToolEntry:
    description = listed.description or listed.title or ""
    definition = {"name": name, "description": description, "input_schema": _plain_object(listed.input_schema)}
    read_only = bool(listed.annotations and listed.annotations.read_only_hint)
    return ToolEntry(_tool(definition), owner, None, True, timeout, server, listed.name, read_only)


def mcp_name(server: str, tool: str, *, taken: bool = False) -> str:
    """`mcp__server__tool`. A name that must be altered gets a hash, so that it clashes with none in any order."""
    plain = re.sub("_+", "_", _ILLEGAL.sub("_", server)).strip("_")[:48]
    prefix = f"mcp__{server}__" if plain == server else f"mcp__{plain}-{_hash(server)[:6]}__"
    name = prefix + _ILLEGAL.sub("_", tool)
    if taken or name != prefix + tool or len(name) > LONGEST_NAME:
        return f"{name[: LONGEST_NAME - 9]}_{_hash(tool)[:8]}"
    return name


def owner_for(home: str, credentials: str = "") -> str:
    return TOOLBOX_OWNER + _hash(home)[:16] + (credentials and f"-{_hash(home + credentials)[:16]}")


def conversation_owner(id: str) -> str:
    return CONVERSATION_OWNER + _hash(id)[:16]


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _with_keywords(handler: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    return handler(**arguments)


def _sdk_tool(function: Any, name: str | None) -> Any:
    try:
        if inspect.iscoroutinefunction(function):
            return beta_async_tool(function, name=name)
        return beta_tool(function, name=name)
    except Exception as error:  # pydantic raises several unrelated kinds
        raise ToolboxError(f"Cannot make a schema for {function!r}: {error}. Use add(definition, fn).") from error


def _checked(definition: dict[str, Any]) -> Tool:
    name, schema = definition.get("name"), definition.get("input_schema")
    if not isinstance(name, str) or not 0 < len(name) <= LONGEST_NAME or _ILLEGAL.search(name):
        raise ToolboxError(f"{name!r} is not a tool name: use 1 to {LONGEST_NAME} ASCII letters, digits, _ and -.")
    if definition.get("type") in (None, "custom") and (
        not isinstance(schema, Mapping) or schema.get("type") != "object" or any(k in schema for k in _COMBINATORS)
    ):
        raise ToolboxError(f'{name} needs an input_schema of "type": "object", with no oneOf, anyOf or allOf on top.')
    try:
        return _tool(definition)
    except (TypeError, ValueError, RecursionError) as error:
        raise ToolboxError(f"The definition of {name} is not JSON: {error}") from error


def _tool(definition: dict[str, Any]) -> Tool:
    source = encode(definition)
    return read_tool(encode(_with_numeric_bounds(decode(source))) if _BOOLEAN_BOUND.search(source) else source)


def _with_numeric_bounds(node: Any) -> Any:
    """OpenAPI 3.0 writes `minimum: 0, exclusiveMinimum: true`, which the API's draft of JSON Schema refuses."""
    if isinstance(node, list):
        return [_with_numeric_bounds(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _with_numeric_bounds(value) for key, value in node.items()}
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)
    return node


def _plain_object(schema: dict[str, Any]) -> dict[str, Any]:
    """The API refuses alternatives at the top of a schema. Offer all their properties; the server checks the rest."""
    branches = [b for key in _COMBINATORS if isinstance(schema.get(key), list) for b in schema[key]]
    plain = {key: value for key, value in schema.items() if key not in _COMBINATORS and value is not None}
    properties: dict[str, list[Any]] = {}
    for branch in branches:
        if isinstance(branch, dict) and isinstance(branch.get("properties"), dict):
            for key, value in branch["properties"].items():
                properties.setdefault(key, []).append(value)
    if properties and isinstance(own := plain.get("properties", {}), dict):
        plain["properties"] = {k: forms[0] if len(forms) == 1 else {"anyOf": forms} for k, forms in properties.items()}
        plain["properties"] |= own
    return plain | {"type": "object"}
