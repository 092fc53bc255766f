"""Telling when a conversation that names no user may have been handed on to someone else.

Its history, with all its clues, is the same whoever sends it. So the sign is that the request withdraws something that
may be personal: system text, or a tool that conversations on this key have each been given their own definition of.
"""

from collections.abc import Callable, Collection

from keepwarm.api.request import Request
from keepwarm.api.tools import PLACEHOLDER, Tool
from keepwarm.lineage.parents import Clue, Owner
from keepwarm.rewrite.state import Parent, Turn


def tool_clue(owner: Owner, tool: Tool) -> Clue:
    """Stored when a conversation first has a tool. Its key is for the name, and its variant for the definition."""
    return owner.tool(tool.name), int(tool.digest[:15], 16)


def first_had(request: Request, before: Turn | None) -> list[Tool]:
    """The tools whose names are new to this conversation. `before` is its previous request, if it has had one."""
    if before is None:
        return [*request.tools.entries]
    had = {tool.name for tool in (*before.declared, *before.state.definitions)}
    return [tool for tool in request.tools.entries if tool.name not in had]


def personal_tools(
    request: Request, parent: Parent, owner: Owner, with_variants: Callable[[Collection[int]], set[int]]
) -> frozenset[str]:
    """The digests of the definitions that this request no longer declares, and that may hold someone's data.

    Within a tool loop nobody new is speaking, so there are none until the next user input.
    """
    if not any(message.new_input for message in request.messages[parent.echo :]):
        return frozenset()
    state, declared = parent.turn.state, request.declared_digests
    named = {event.name for _, event in request.events}
    on_the_wire = [*state.definitions, *(tool for tool in state.deferred if tool.name in named)]
    gone = [tool for tool in on_the_wire if tool.digest not in declared and tool.name != PLACEHOLDER.name]
    varying = with_variants({owner.tool(tool.name) for tool in gone})
    return frozenset(tool.digest for tool in gone if owner.tool(tool.name) in varying)
