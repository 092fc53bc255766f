"""Cache markers: keep the client's, move those that became illegal or useless, and put free slots to use."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from msgspec import structs

from keepwarm.api.limits import LOOKBACK, MAX_MARKERS
from keepwarm.api.markers import (
    CONTROLS,
    MESSAGES,
    SYSTEM,
    TOOLS,
    Marker,
    Place,
    first_markable,
    message_markers,
    places_backwards,
)
from keepwarm.api.request import Request
from keepwarm.api.tools import Tool
from keepwarm.planner import lifetimes
from keepwarm.planner.budget import price_ratios
from keepwarm.planner.inputs import Inputs
from keepwarm.planner.state import Parent, Spot, State

_TAIL_BLOCKS = 6


@dataclass(slots=True)
class Marking:
    markers: list[Marker]
    self_marked: bool = False
    credit: float = 0


def spots(request: Request, places: Iterator[Place]) -> tuple[Spot, ...]:
    return tuple(Spot(index, block, request.prefix_through(index, block)) for index, block in places)


def tail_spots(request: Request) -> tuple[Spot, ...]:
    return spots(request, islice(places_backwards(request, request.end), _TAIL_BLOCKS))


def entry_spots(request: Request, markers: list[Marker]) -> tuple[Spot, ...]:
    places = sorted({(marker.entry, marker.block) for marker in markers if marker.section == MESSAGES})
    return spots(request, iter([at for at in places if request.messages[at[0]].role != "system"] or places))


def repeated(parent: Parent, theirs: list[Marker]) -> Marking:
    """The parent's markers, unless the client has since marked the part of the reply that it sends back."""
    trace = parent.turn.trace
    fresh = any(m.section == MESSAGES and m.entry >= trace.end and m.origin != "top" for m in theirs)
    return Marking(theirs if fresh or not trace.markers else list(trace.markers), trace.self_marked, trace.credit)


def rebuilt_blocks(request: Request, parent: Parent) -> int | None:
    """How many of the parent's last blocks the client did not keep. None if the history changed further back."""
    tail = parent.turn.trace.tail
    return next((count for count, spot in enumerate(tail) if _holds(request, spot)), None if tail else 0)


def _holds(request: Request, spot: Spot) -> bool:
    return request.prefix_through(spot.message, spot.block) == spot.prefix >= 0  # -1 is a block that does not exist


def client_markers(request: Request, state: State, tools: tuple[Tool, ...]) -> list[Marker]:
    """Each marker of the client's, on the part of the wire's head that stands for the one that it was on."""
    moved: dict[tuple[int, int], Marker] = {}
    for index, control in request.tools.markers:
        if loaded := [position for position, tool in enumerate(tools) if not tool.deferred]:
            later = sum(not tool.deferred for tool in request.tools.entries[index + 1 :])
            position = loaded[min(max(len(request.tools.loaded) - later, 1), len(loaded)) - 1 if later else -1]
            moved.setdefault((TOOLS, position), Marker(0, position, 0, "explicit", control))
    origins = state.split.origins if state.split else range(len(state.system.blocks))
    for index, control in request.system_markers if origins else ():
        is_last = index == len(request.system.blocks) - 1
        position = max((at for at, origin in enumerate(origins) if is_last or origin <= index), default=0)
        moved.setdefault((SYSTEM, position), Marker(1, position, 0, "explicit", control))
    return [*moved.values(), *message_markers(request)]


def place(inputs: Inputs, state: State, markers: list[Marker], *, extends: bool) -> Marking:
    """`extends` says that the wire's head and parameters are the parent's, so that its entries can be read."""
    request, parent = inputs.request, inputs.parent
    marking = Marking(markers, credit=_credit(inputs))
    if inputs.purpose != "messages" or not inputs.may_use("markers", state.avoided) or len(markers) > MAX_MARKERS:
        return marking
    slots = _Slots(inputs, state, markers)
    unmarked = not markers
    rebuilt = rebuilt_blocks(request, parent) if parent else None
    if unmarked and parent and _worth_marking(inputs, parent, marking.credit, extends and rebuilt is not None):
        marking.self_marked = True
        slots.mark_the_end(rebuilt or 0)
    if any(marker.section == MESSAGES for marker in markers):
        if inputs.side_request:
            slots.spare_the_tail()
        slots.end_on_the_clients_block()
        if parent and extends:
            slots.reach(next((s for s in reversed(parent.turn.trace.entries) if _holds(request, s)), None))
        if rebuilt and not marking.self_marked:
            slots.add(first_markable(request, islice(places_backwards(request, request.end), rebuilt, None)))
    shared_lately = parent is None or parent.warm or bool(parent.usage and parent.usage.read)
    if state.split and state.split.static and (not unmarked or marking.self_marked or shared_lately):
        slots.add((state.split.static - 1, 0), SYSTEM)
    return marking


def _credit(inputs: Inputs) -> float:
    if inputs.parent is None:
        return 0
    trace, usage = inputs.parent.turn.trace, inputs.parent.usage
    if not (trace.self_marked and usage):
        return trace.credit
    read, write = price_ratios(inputs.profile, trace.lifetime)
    return trace.credit + usage.read * (1 - read) - usage.written * (write - 1)


def _worth_marking(inputs: Inputs, parent: Parent, credit: float, extends: bool) -> bool:
    """For a client that sets no markers. After a write that went unread, only earlier savings can pay for another."""
    trace = parent.turn.trace
    if parent.age >= lifetimes.usual(inputs):
        return False
    if not extends:  # it may well miss again, so this write must be paid for already
        premium = price_ratios(inputs.profile, lifetimes.usual(inputs))[1] - 1
        return credit >= premium * inputs.profile.tokens(len(inputs.request.body))
    never_read = trace.credit < 0 and parent.usage is not None and not parent.usage.read
    return credit >= 0 or (trace.self_marked and not never_read)


@dataclass(slots=True)
class _Slots:
    inputs: Inputs
    state: State
    markers: list[Marker]

    def add(self, place: Place | None, section: int = MESSAGES, like: Marker | None = None) -> bool:
        if place is None or len(self.markers) >= MAX_MARKERS:
            return False
        key = (section, *place)
        if any(self._key(marker) == key for marker in self.markers):
            return False
        # One-hour markers must all come before five-minute ones.
        if any(marker.is_long for marker in self.markers if self._key(marker) > key):
            ttl = "1h"
        elif any(not marker.is_long for marker in self.markers if self._key(marker) < key):
            ttl = "5m"
        else:
            ttl = "1h" if like and like.is_long else "5m"
        self.markers.append(Marker(2 if section == MESSAGES else 1, *place, "own", CONTROLS[ttl]))
        return True

    def _key(self, marker: Marker) -> tuple[int, ...]:
        key = (marker.section, marker.entry, marker.block)
        return (*key, 1) if marker.origin == "top" and self._ends_in_insertion() else key

    def _ends_in_insertion(self) -> bool:
        request = self.inputs.request
        return any(i.at == len(request.messages) and i.message.blocks for i in self.state.insertions[-2:])

    def mark_the_end(self, rebuilt: int) -> None:
        request = self.inputs.request
        last = first_markable(request, islice(places_backwards(request, len(request.messages)), rebuilt, None))
        if last and not rebuilt and self.inputs.profile.platform.automatic_caching:
            self.markers.append(Marker(2, *last, "top", CONTROLS["5m"]))
        else:
            self.add(last)

    def spare_the_tail(self) -> None:
        request = self.inputs.request
        last = max((i for i, m in enumerate(request.messages) if m.role != "system"), default=0)
        moved = [marker for marker in self.markers if marker.section == MESSAGES and marker.entry >= last]
        if not moved or any(marker.origin == "deep" for marker in moved):
            return
        self.markers[:] = [marker for marker in self.markers if marker not in moved]
        place = first_markable(request, places_backwards(request, last))
        if place and not any(self._key(marker) == (MESSAGES, *place) for marker in self.markers):
            self.markers.append(Marker(2, *place, "explicit", moved[-1].control))

    def end_on_the_clients_block(self) -> None:
        """An entry that ends on a system message is reported never to be matched once the conversation grows."""
        request, last = self.inputs.request, max(self.markers, key=self._key, default=None)
        if last is None or last.section != MESSAGES:
            return
        on_insertion = last.origin == "top" and self._ends_in_insertion()
        if not (on_insertion or request.messages[last.entry].role == "system"):
            return
        spoken = (p for p in places_backwards(request, last.entry + 1) if request.messages[p[0]].role != "system")
        if (
            not self.add(first_markable(request, spoken), like=last)
            and on_insertion
            and len(self.markers) >= MAX_MARKERS
        ):
            self.markers.remove(last)
            if not any(self._key(marker) == (MESSAGES, last.entry, last.block) for marker in self.markers):
                self.markers.append(structs.replace(last, origin="explicit"))

    def reach(self, entry: Spot | None) -> None:
        """Put a marker on the parent's entry if no other marker looks back that far."""
        if entry is None:
            return
        place = (entry.message, entry.block)
        later = [m for m in self.markers if m.section == MESSAGES and (m.entry, m.block) >= place]
        if not later or any(self._distance(place, marker) < LOOKBACK for marker in later):
            return
        last = max(later, key=self._key)
        if len(self.markers) >= MAX_MARKERS:
            we_caused_it = any(entry.message < insertion.at <= last.entry for insertion in self.state.insertions)
            spare = [m for m in self.markers if m.origin == "own" or (we_caused_it and m.origin == "explicit")]
            if spare := [marker for marker in spare if marker is not last]:
                # Least useful first: an earlier message marker, then the front of the head, which the next one covers.
                self.markers.remove(min(spare, key=lambda m: (m.origin != "own", m.section != MESSAGES, m)))
        self.add(place)

    def _distance(self, start: Place, marker: Marker) -> int:
        request = self.inputs.request
        collapses = self.inputs.profile.platform.collapses_tool_runs

        def position(index: int, block: int) -> int:
            return request.messages[index].blocks[block].position if collapses and block >= 0 else block + 1

        between = range(start[0], min(marker.entry, start[0] + LOOKBACK + 1))
        whole = sum(max(1, position(index, len(request.messages[index].blocks) - 1)) for index in between)
        until = len(request.messages) if marker.origin == "top" else marker.entry
        recent = self.state.insertions[-2 * LOOKBACK :]
        inserted = sum(max(1, len(i.message.blocks)) for i in recent if start[0] < i.at <= until)
        return whole + inserted + position(marker.entry, marker.block) - position(*start)
