"""Whose a definition is, and when an earlier one may be offered in place of a refused one.

A definition can hold one person's data, such as an enum of their accounts. So it is offered only to those who have
had it, or where it is known to be the application's.

An owner is `ACCOUNT-PARTY`. For a client these are keyed hashes of the credential and of the named user, and the
party is 0 where no user is named, so that any number of people may be behind it. For a toolbox the account is the
source file or the MCP server, and the party stands for the server's credentials, if it has any.
A set of tools is an owner too, and stands for its members.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from keepwarm.api.codec import canonical, decode
from keepwarm.api.tools import Tool

TOOLBOX_OWNER = "toolbox:"  # starts the owner of every definition that a Toolbox records
CONVERSATION_OWNER = TOOLBOX_OWNER + "own:"  # the same, where it belongs to one of its conversations
SET_OWNER = "toolset:"

# These conditions are ranges, which an index can answer however many other owners a definition has.
IS_TOOLBOX = "owner >= 'toolbox:' AND owner < 'toolbox;'"
IS_CONVERSATION = "owner >= 'toolbox:own:' AND owner < 'toolbox:own;'"
IS_SET = "owner >= 'toolset:' AND owner < 'toolset;'"
IN_RANGE = "owner >= ? AND owner < ?"
EVERYONE = ("", "~")

# What a schema says about the shape of a call. Whatever else it holds may be somebody's data.
_SHAPE = {"type", "required", "description", "title", "format", "strict", "additionalProperties", "$ref", "$schema"}
_HOLDS_DATA = ("default", "const", "enum", "examples", "input_examples")


class Asker(NamedTuple):
    """Who wants a definition."""

    owner: str
    app: str = ""
    conversation: str = ""

    @property
    def account_range(self) -> tuple[str, str]:
        """The values for `IN_RANGE` that take in every owner of its account. A dot sorts straight after a hyphen."""
        account = self.owner.partition("-")[0]
        return account, account + "."


class Earlier(NamedTuple):
    """A version that the refused one replaced, directly or through others."""

    tool: Tool
    witnessed: bool  # each replacement on the way happened within one conversation or toolbox
    restored: bool  # an operator has chosen it
    came_first: bool  # the store knew it before the refused one
    personal: bool  # a toolbox's conversation added it for itself
    in_conversation: bool  # the asking conversation has had it
    had_it: bool  # the asker has had it in force
    clients: Sequence[str]  # up to two who have had it, of the asker's named application or else of its account


def is_named_user(owner: str) -> bool:
    return not (owner.endswith("-0") or owner.startswith(TOOLBOX_OWNER))


def may_stand_in(earlier: Earlier, refused: Tool, asker: Asker) -> bool:
    if earlier.in_conversation or (earlier.had_it and is_named_user(asker.owner)):
        return True
    if not (earlier.witnessed or earlier.restored):
        return False
    if earlier.had_it and asker.owner.startswith(TOOLBOX_OWNER):
        return True
    is_shared = len(earlier.clients) > 1 or any(not is_named_user(owner) for owner in earlier.clients)
    is_personal = earlier.personal or has_values_of_its_own(earlier.tool, refused)
    return is_shared and earlier.came_first and not is_personal


def has_values_of_its_own(tool: Tool, other: Tool) -> bool:
    """Whether `tool` lists a value, such as an enum's member, a default or a limit, that `other` does not."""
    return not set(_values(decode(tool.definition))) <= set(_values(decode(other.definition)))


def _values(node: Any, key: str = "") -> Iterator[bytes]:
    if isinstance(node, dict):
        for name, value in node.items():
            # Inside a default or an example, even a key named `title` is data.
            yield from _values(value, key if key in _HOLDS_DATA else name)
    elif isinstance(node, list):
        for item in node:
            yield from _values(item, key)
    elif key not in _SHAPE and key != "defer_loading":
        yield canonical(node)
