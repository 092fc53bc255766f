"""Which tools the model is offered at the end of a request, found by replaying the request."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from keepwarm.api.request import Request
from keepwarm.api.tools import Tool, ToolEvent


@dataclass(slots=True)
class Offering:
    offered: dict[str, Tool]
    known: dict[str, Tool]  # the last definition of each name, offered or not
    unsure: set[str]  # a search result named it after a removal or redefinition; the effect is not documented


def replay(declared: dict[str, Tool], events: Iterable[ToolEvent], offered: tuple[Tool, ...] | None = None) -> Offering:
    """`offered` is what is on offer before the events, if that is not simply the loaded tools."""

    def start() -> Offering:
        return Offering({name: tool for name, tool in declared.items() if not tool.deferred}, dict(declared), set())

    now, removed = start(), set[str]()
    if offered is not None:
        now.offered = {tool.name: tool for tool in offered}
    for event in events:
        name = event.name
        if event.kind == "reset":
            now, removed = start(), set()
        elif event.kind == "remove":
            now.offered.pop(name, None)
            now.unsure.discard(name)
            removed.add(name)
        elif event.kind == "add" and (tool := event.tool or now.known.get(name)):
            now.known[name] = tool
            if not (event.tool and tool.deferred):
                now.offered[name] = tool
                now.unsure.discard(name)
                removed.discard(name)
        elif event.kind == "load" and name in declared:
            if name in removed or now.known[name].digest != declared[name].digest:
                now.unsure.add(name)
            else:
                now.offered[name] = declared[name]
    return now


def wanted_by(request: Request, touched: dict[str, str], withdrawn: frozenset[str]) -> Offering:
    """A policy cannot edit a signed compaction block, so a definition withdrawn from one is left out here."""
    own = _own_events(request, touched)
    return replay(
        request.tools.by_name, (e for e in own if not (e.compacted and e.tool and e.tool.digest in withdrawn))
    )


def last_definitions(request: Request) -> tuple[Tool, ...]:
    inline = {tool.name: tool for tool in request.inline_tools}
    return tuple((request.tools.by_name | inline).values()) if inline else request.tools.entries


def own_last_changes(request: Request, touched: dict[str, str]) -> dict[str, str]:
    """`touched`, brought up to date with the client's own changes."""
    own = {e.name: "define" if e.tool else e.kind for _, e in request.events if e.name in touched and not e.compacted}
    return touched | own if own.items() - touched.items() else touched


def _own_events(request: Request, touched: dict[str, str]) -> Iterator[ToolEvent]:
    """A compaction block sums up keepwarm's changes with the client's, and only the client's say what it wants."""
    for _, event in request.events:
        own = touched.get(event.name) if event.compacted else None
        if own in (None, "define"):
            yield event
        elif own in ("add", "remove"):
            yield ToolEvent("add" if own == "add" else "remove", event.name)
