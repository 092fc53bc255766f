"""Applying a policy's verdict to a request, before the planner sees it."""

from functools import lru_cache

from keepwarm.api.request import Request
from keepwarm.api.tool_edits import SERVER as SERVER
from keepwarm.api.tool_edits import Replaced, forced_tool, servers_without_toolset, with_tools_replaced
from keepwarm.api.tools import PLACEHOLDER, Tool, tombstone


def definitions(request: Request) -> tuple[list[Tool], set[str]]:
    """Every definition that the client declares, and the digests of those in its own tool_addition blocks."""
    inline = request.inline_tools
    wanted = [*request.tools.entries, *inline]
    if stand_ins := [tool for tool in request.tools.deferred if is_stand_in(tool)]:
        inert = {tool.digest for tool in stand_ins if _is_inert(tool, request)}
        wanted = [*(tool for tool in request.tools.entries if tool.digest not in inert), *inline]
    wanted += servers_without_toolset(request, wanted)
    return wanted, {tool.digest for tool in inline}


def is_stand_in(tool: Tool) -> bool:
    """Whether it has the text of keepwarm's placeholder or of a tombstone, which a Toolbox declares too."""
    return tool.deferred and tool.digest == _stand_in_digest(tool.name)


@lru_cache(50_000)
def _stand_in_digest(name: str) -> str:
    return (PLACEHOLDER if name == PLACEHOLDER.name else tombstone(name)).digest


def _is_inert(stand_in: Tool, request: Request) -> bool:
    """A stand-in escapes the policy only while the request needs it, and does nothing to have it called."""
    uses = {event.kind for _, event in request.events if event.name == stand_in.name and event.tool is None}
    is_needed = stand_in.name == PLACEHOLDER.name or "load" in uses
    return is_needed and "add" not in uses and forced_tool(request) != stand_in.name


def enforce(request: Request, replaced: Replaced) -> bytes:
    """The body as the policy leaves it.

    It is always written anew, so that an upstream cannot read a duplicate key differently from the policy.
    """
    refused = {tool.name for tool in definitions(request)[0] if replaced.get(tool.digest, tool) is None}
    return with_tools_replaced(request, replaced, refused)
