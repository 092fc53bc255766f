"""Cache markers: read what is warm, write what will be read, and pay for nothing else.

A write pays if the next request reads it about one time in four. So the tail is marked unless the conversation is
likely to end or to be edited, a head is marked if others have it too, and a marker inside what is written is free.
"""

from dataclasses import dataclass, field, replace

from msgspec import structs

from keepwarm.api.layout import INSERTED, NOWHERE, At, Layout
from keepwarm.api.limits import LONG, MAX_MARKERS, SHORT
from keepwarm.api.markers import (
    CONTROLS,
    MESSAGES,
    SYSTEM,
    TOOLS,
    Marker,
    first_markable,
    message_markers,
    places_backwards,
)
from keepwarm.api.request import Request
from keepwarm.api.tools import Tool
from keepwarm.cost import clearing, edits, lifetimes, server_passes
from keepwarm.cost.cache_map import Entry, View
from keepwarm.cost.prices import price_ratios
from keepwarm.cost.sightings import NEAR_THE_MINIMUM, find_shared
from keepwarm.rewrite.inputs import Inputs
from keepwarm.rewrite.state import Habit, Parent, State

DROPPED = "dropped a marker"  # of the client's. The ledger's note on that starts so.
_FEWEST_CONTINUED = 3  # conversations, before a first request is marked on the strength of them
_LIKELY = {SHORT: 0.6, LONG: 0.7}  # An hour's write takes two reads to pay.
_AFTER_A_FIRST_EDIT = 0.5  # the chance that the next request makes none, for a write that the client did not ask for
_LARGE_INSERTION_TOKENS = 250


@dataclass(slots=True)
class Marking:
    markers: list[Marker]
    notes: list[str] = field(default_factory=list)  # what differs from the client's markers, and why
    self_marked: bool = False  # The tail's marker is keepwarm's.
    sightings: dict[int, Entry] = field(default_factory=dict)


def repeated(parent: Parent, theirs: list[Marker]) -> Marking:
    """The parent's markers, unless the client has since marked the part of the reply that it sends back."""
    trace = parent.turn.trace
    fresh = any(m.section == MESSAGES and m.entry >= trace.end and m.origin != "top" for m in theirs)
    return Marking(theirs if fresh or not trace.markers else list(trace.markers), self_marked=trace.self_marked)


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


def cuts_of(state: State) -> list[At]:
    """The end of the part of the system prompt that conversations have in common, if it was cut."""
    return [(SYSTEM, state.split.static - 1, 0)] if state.split and state.split.static else []


def within_the_limit(inputs: Inputs, theirs: list[Marker]) -> Marking:
    """The API refuses a fifth marker. The oldest in the messages go first, since later ones cover them."""
    excess = len(theirs) - MAX_MARKERS
    if excess <= 0 or inputs.options.markers == "keep":
        return Marking(list(theirs))
    dropped = sorted(sorted(theirs)[:-1], key=lambda marker: marker.section != MESSAGES)[:excess]
    kept = list(theirs)
    for marker in dropped:
        kept.remove(marker)
    return Marking(kept, [f"dropped {excess} beyond the API's four"])


class Placer:
    """Decides the markers of one request. `view` must have looked up the prefixes that it might read."""

    def __init__(
        self, inputs: Inputs, state: State, layout: Layout, view: View, theirs: list[Marker], habit: Habit | None
    ) -> None:
        self._inputs, self._state, self._layout, self._view, self._habit = inputs, state, layout, view, habit
        self._request, self._warm = inputs.request, view.deepest().at
        self._marking = within_the_limit(inputs, theirs)
        self._markers, self._needed = self._marking.markers, set[At]()
        # The client's choice of an hour holds for keepwarm's markers too, even if its own marker is dropped.
        self._long_through = max((layout.place_of(marker) for marker in theirs if marker.is_long), default=NOWHERE)
        self._may_drop = inputs.options.markers != "keep"
        # The server caches between the passes of a reply only if the request has a marker.
        self._may_run_passes, self._theirs = server_passes.may_come(inputs), theirs
        self._read, self._write = read, write = price_ratios(inputs.profile, SHORT)
        self._break_even = (write - 1) / (1 - read)

    def place(self, *, speculates: bool) -> Marking:
        """Without `speculates`, a marker is added only on the evidence of other requests."""
        if len(self._markers) > MAX_MARKERS:
            return self._marking
        marked, state = {*map(self._layout.place_of, self._markers)}, self._state
        shared, self._marking.sightings = find_shared(
            self._inputs, self._layout, self._view, marked, cuts_of(state), agreed=bool(state.cuts)
        )
        self._settle_the_tail(shared)
        self._drop_a_head_that_nobody_reads(shared)
        self._end_on_the_clients_block()
        self._stop_before_a_prefill()
        self._cover_a_workaround()
        if shared != NOWHERE:
            self._add(shared, "what other requests share", is_needed=True)
        self._reach_what_is_warm()
        self._mark_a_large_insertion()
        self._mark_the_head(speculates=speculates)
        if self._may_run_passes:
            self._allow_for_passes()
        return self._marking

    def _allow_for_passes(self) -> None:
        """Any marker has the server write each result, which pays only if more passes or requests follow."""
        layout, gain = self._layout, server_passes.expected_gain(self._inputs)
        marked = layout.tokens_at(max(map(layout.place_of, self._markers), default=NOWHERE))
        if self._theirs and not self._markers:
            self._marking = replace(within_the_limit(self._inputs, self._theirs), sightings=self._marking.sightings)
        elif not self._theirs and not self._marking.self_marked:
            if gain > (self._write - 1) * self._stake():
                self._mark_the_end("the newest turn, for the passes of server tools")
            elif gain + (1 - self._read) * marked < 0:
                self._marking = Marking([], sightings=self._marking.sightings)

    def _settle_the_tail(self, shared: At) -> None:
        inputs, request, layout = self._inputs, self._request, self._layout
        last_turn = next((i for i in reversed(range(request.end)) if request.messages[i].role != "system"), 0)
        on_the_tail = [m for m in self._markers if m.section == MESSAGES and m.entry >= last_turn]
        marks_messages = any(layout.place_of(m) > max(self._warm, layout.end_of_head) for m in self._markers)
        unedited, lasting = edits.chance_of_no_edit(request, self._habit), edits.last_lasting(request, self._habit)
        if self._view.has_lost_its_messages:
            unedited, lasting = 0, NOWHERE
        will_last = unedited > self._break_even

        if inputs.side_request and on_the_tail:
            earlier = first_markable(request, places_backwards(request, last_turn))
            self._drop(on_the_tail, "on a side request's last turn")
            if earlier:
                self._add((MESSAGES, *earlier), "the turn before it", on_the_tail[-1].control, is_needed=True)
            return
        caches_history = bool(on_the_tail) or marks_messages or self._is_worth_marking()
        if not will_last and self._may_drop:
            changes_its_head = self._habit and self._habit.kind == edits.HEAD
            keep_through = max(lasting, shared, self._warm, *([] if changes_its_head else [layout.end_of_head]))
            doomed = [m for m in self._markers if layout.place_of(m) > keep_through]
            self._drop(doomed, "on text that this client keeps changing")
        elif on_the_tail and self._may_drop and self._will_end(on_the_tail):
            doomed = [m for m in on_the_tail if layout.place_of(m) > max(shared, self._warm)]
            self._drop(doomed, "on the end of a conversation that is unlikely to go on")
        elif will_last and not on_the_tail and not inputs.side_request and self._is_worth_marking():
            self._marking.self_marked = self._pays_despite_edits(unedited) and self._mark_the_end()
        self._needed.update(layout.place_of(m) for m in self._markers if m in on_the_tail)
        if caches_history and lasting > self._warm:
            self._add(lasting, "the last block that this client will not edit", is_needed=True)

    def _drop_a_head_that_nobody_reads(self, shared: At) -> None:
        """For one-shot calls that each mark a system prompt of their own. A second sighting would mark it again."""
        inputs, layout = self._inputs, self._layout
        has_later_marker = any(marker.section == MESSAGES for marker in self._markers)
        if inputs.parent or has_later_marker or not self._may_drop:
            return
        cold = [m for m in self._markers if m.section == SYSTEM and layout.place_of(m) > max(shared, self._warm)]
        is_seldom_repeated = inputs.outlook.heads.hopeful_share(self._stake(layout.end_of_head)) < self._break_even / 2
        # Where the prompt has several marked parts, the first may be shared though the whole never is.
        if len(cold) == 1 and is_seldom_repeated and self._will_end(cold):
            self._drop(cold, "on a system prompt that is unlikely to come again")

    def _will_end(self, markers: list[Marker]) -> bool:
        """It overrules the client, so it takes clear evidence."""
        if self._may_run_passes:
            return False
        outlook, depth = self._inputs.outlook, self._inputs.depth
        tally = outlook.marked_at(depth) if markers[-1].section == MESSAGES else outlook.at(depth)
        share = tally.hopeful_share(self._stake())
        return share < self._break_even / 2 and not any(marker.is_long for marker in markers)

    def _stake(self, through: At | None = None) -> float:
        """The tokens that a marker would write, there or at the end."""
        return self._layout.tokens_at(through or self._layout.end) - self._layout.tokens_at(self._warm)

    def _is_worth_marking(self) -> bool:
        """For a client that leaves its newest turn unmarked."""
        inputs, parent = self._inputs, self._inputs.parent
        tally = inputs.outlook.at(inputs.depth)
        # That a conversation goes on does not show that a write is read, if what was written is edited.
        if (self._habit or clearing.may_happen(inputs)) and inputs.outlook.has_lost_its_bets:
            return False
        has_evidence, cautious = tally.count.continued >= _FEWEST_CONTINUED, tally.cautious_share(self._stake())
        if has_evidence and cautious > _LIKELY[lifetimes.usual(inputs)]:
            return True
        if parent is None:
            return has_evidence and cautious > self._break_even
        if parent.age >= lifetimes.reach(inputs) or tally.hopeful_share(self._stake()) < self._break_even:
            return False
        # Many conversations stop at their second request, so only the first two get the benefit of the doubt.
        has_doubt = sum(tally.count) < 2
        if inputs.depth == 2 and not has_doubt and cautious < self._break_even:
            return False
        # After a write that went unread, only earlier savings can pay for another.
        trace = parent.turn.trace
        if self._habit and self._habit.kind == edits.HEAD and self._habit.outcomes[-1]:
            return trace.credit >= self._break_even * self._layout.tokens
        return trace.credit >= 0 or (trace.self_marked and self._warm[0] == MESSAGES)

    def _pays_despite_edits(self, unedited: float) -> bool:
        """The write is read only if the conversation goes on in time and also leaves it `unedited`."""
        if self._habit and self._habit.outcomes == (True,):
            unedited = min(unedited, _AFTER_A_FIRST_EDIT)
        if unedited == 1:
            return True
        inputs = self._inputs
        is_for_an_hour = lifetimes.usual(inputs, round(self._layout.tokens)) == LONG
        chance = unedited * inputs.outlook.at(inputs.depth).hopeful_share(self._stake())
        return chance > (_LIKELY[LONG] if is_for_an_hour else self._break_even)

    def _mark_the_end(self, what: str = "the newest turn") -> bool:
        request = self._request
        last = first_markable(request, places_backwards(request, len(request.messages)))
        if last is None or not self._add((MESSAGES, *last), what, is_needed=True):
            return False
        if self._inputs.profile.platform.automatic_caching and len(self._markers) < MAX_MARKERS:
            # The top-level form needs no message rewritten, and also covers what keepwarm has put after it.
            self._markers[-1] = structs.replace(self._markers[-1], origin="top")
            self._needed.add(self._layout.place_of(self._markers[-1]))
        return True

    def _end_on_the_clients_block(self) -> None:
        """An entry that ends on a system message is reported never to be matched once the conversation grows."""
        request, last = self._request, max(self._markers, key=self._layout.place_of, default=None)
        if last is None or last.section != MESSAGES:
            return
        on_insertion = self._layout.place_of(last) == self._layout.end
        if not (on_insertion or request.messages[last.entry].role == "system"):
            return
        spoken = (p for p in places_backwards(request, last.entry + 1) if request.messages[p[0]].role != "system")
        place = first_markable(request, spoken)
        if place is None:
            return
        if len(self._markers) < MAX_MARKERS:
            self._add((MESSAGES, *place), "the block before a system message")
        elif on_insertion:
            self._markers.remove(last)
            self._add((MESSAGES, *place), "the block before a system message", last.control)
        self._needed.add((MESSAGES, *place))

    def _stop_before_a_prefill(self) -> None:
        """It comes back as part of the reply, so an entry that ends in it is read only by the same request again."""
        request = self._request
        ends_in_a_prefill = request.end < len(request.messages) and not request.messages[-1].clues
        if ends_in_a_prefill and any(m.section == MESSAGES and m.entry >= request.end for m in self._markers):
            place = first_markable(request, places_backwards(request, request.end))
            self._add((MESSAGES, *place) if place else NOWHERE, "the block before a prefill", is_needed=True)

    def _cover_a_workaround(self) -> None:
        """It is an ordinary user turn, so it can be cached at once. Only a top-level marker can fall on it."""
        layout, said = self._layout, self._state.insertions
        if not (said and said[-1].message.role == "user" and self._inputs.profile.platform.automatic_caching):
            return
        last = max(self._markers, key=layout.place_of, default=None)
        is_on_the_tail = last and last.section == MESSAGES and last.entry + 1 == said[-1].at == layout.end[1]
        if last and is_on_the_tail and last.origin != "top" and (len(self._markers) < MAX_MARKERS or self._make_room()):
            self._repeat_at_the_top(last)
            self._needed.add(layout.end)

    def _reach_what_is_warm(self) -> None:
        """A marker looks back only 20 positions."""
        layout, warm = self._layout, self._warm
        later = sorted(at for at in map(layout.place_of, self._markers) if at >= warm)
        # A shared prefix that is about to be rewritten for an hour needs a marker, or it would never get that entry.
        is_shared = not (self._inputs.parent and self._inputs.parent.warm)
        is_upgraded = is_shared and self._view.deepest().lifetime < lifetimes.usual(self._inputs, round(layout.tokens))
        if warm == NOWHERE or (later and layout.reaches(later[0], warm) and not is_upgraded):
            return
        if warm[2] == INSERTED:  # Only a top-level marker can fall there, so mark the block after it, or else before.
            after = first_markable(self._request, ((warm[1], n) for n in range(self._blocks_in(warm[1]))))
            before = first_markable(self._request, places_backwards(self._request, warm[1]))
            if (place := after or before) is None:
                return
            warm = (MESSAGES, *place)
        self._add(warm, "what is already cached", is_needed=True)

    def _mark_a_large_insertion(self) -> None:
        """Behind the client's last marker it would be paid for twice: in full now, and as a write next time."""
        layout, last = self._layout, max(self._markers, key=self._layout.place_of, default=None)
        if last is None or not layout.ends_in_insertion or len(self._markers) >= MAX_MARKERS:
            return
        is_on_the_tail = last.section == MESSAGES and last.entry == layout.end[1] - 1
        is_large = layout.tokens_at(layout.end) - layout.tokens_at(layout.place_of(last)) >= _LARGE_INSERTION_TOKENS
        if is_on_the_tail and is_large and self._inputs.profile.platform.automatic_caching:
            self._repeat_at_the_top(last)
            self._marking.notes.append("marked what was carried")

    def _repeat_at_the_top(self, marker: Marker) -> None:
        """A top-level marker of the same lifetime, which falls on what keepwarm has put last."""
        self._markers.append(structs.replace(marker, origin="top", control=CONTROLS["1h" if marker.is_long else "5m"]))

    def _blocks_in(self, index: int) -> int:
        return len(self._request.messages[index].blocks) if index < len(self._request.messages) else 0

    def _mark_the_head(self, *, speculates: bool) -> None:
        """These cost nothing inside what is written, and let other conversations, or an edited one, read the head."""
        layout, parent = self._layout, self._inputs.parent
        may_be_read = parent.warm or bool(parent.usage and parent.usage.read) if parent else self._may_go_on()
        for at in cuts_of(self._state) if may_be_read or self._markers else ():
            if at == self._warm and self._markers:  # It shows which front is worth an hour, or a refresh.
                self._add(at, "what other requests share")
            elif at > self._warm and not self._state.cuts:
                self._add(at, "the part before the boundary line")
        written_through = max(map(layout.place_of, self._markers), default=NOWHERE)
        for at in (*cuts_of(self._state), layout.end_of_head, layout.end_of_tools) if speculates else ():
            if self._warm < at < written_through:
                self._add(at, "the head, for other conversations")

    def _may_go_on(self) -> bool:
        """Of a first request. An application's first few get the benefit of the doubt."""
        tally = self._inputs.outlook.first
        has_doubt = sum(tally.count) < _FEWEST_CONTINUED
        return has_doubt or tally.cautious_chance > self._break_even

    def _add(self, at: At, what: str, control: bytes | None = None, *, is_needed: bool = False) -> bool:
        layout = self._layout
        if at == NOWHERE or not layout.is_cacheable(at, NEAR_THE_MINIMUM):
            return False
        if is_needed:
            self._needed.add(at)
        if at in map(layout.place_of, self._markers):
            return False
        if len(self._markers) >= MAX_MARKERS and not (is_needed and self._make_room()):
            return False
        control = control or CONTROLS["1h" if at <= self._long_through else "5m"]
        self._markers.append(Marker(at[0], layout.marker_entry(at), at[2], "own", control))
        self._marking.notes.append(f"marked {what}")
        return True

    def _make_room(self) -> bool:
        """Least useful first: an earlier message's marker, then the front of the head, which the next one covers."""
        layout = self._layout
        spare = [
            m for m in self._markers if layout.place_of(m) not in self._needed and (self._may_drop or m.origin == "own")
        ]
        if spare:
            self._drop([min(spare, key=lambda m: (m.origin != "own", m.section != MESSAGES, m))], "that added nothing")
        return bool(spare)

    def _drop(self, markers: list[Marker], why: str) -> None:
        for marker in markers:
            self._markers.remove(marker)
        if any(marker.origin != "own" for marker in markers):
            self._marking.notes.append(f"{DROPPED} {why}")
