"""What is cached in a whole workspace, as far as keepwarm knows: for the wire, and for a world without keepwarm.

The map also holds sightings, which say that some request had a prefix lately, whether or not it was cached.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Literal, NamedTuple, Protocol, get_args

from keepwarm.api.codec import fingerprint
from keepwarm.api.layout import INSERTED, NOWHERE, At, Layout
from keepwarm.api.limits import LONG, SHORT
from keepwarm.api.markers import MESSAGES, Marker
from keepwarm.rewrite.state import State

# `tried` is the wire of requests that were only observed or held out.
World = Literal["wire", "tried", "direct"]
Sighting = Literal["seen", "cuts", "opening", "ending", "carried", "spreads", "habit", "second", "passes", "cleared"]
Topic = World | Sighting | Literal["claim", "served"]

WORTH_WAITING_TOKENS = 2000  # for another request to write them
_CLOSE_BLOCKS = 6
_FRESH_ENOUGH_SECONDS = 5  # An entry that many requests read is not written again for each.


class Entry(NamedTuple):
    expires: float
    since: float  # when it could first be read; for a sighting, when it was last made
    note: int  # a cache entry's lifetime in seconds; for other topics, see where they are made

    @property
    def was_read(self) -> bool:
        return self.expires - self.since > self.note


class FirstSighting(Entry):
    """The planner found no recent one. If one is there by the time it is stored, the plan is out of date."""


class CacheMap(Protocol):
    def find(self, keys: Iterable[int], /) -> Mapping[int, Entry]:
        """Entries that have expired may be among them."""

    def state_of(self, request: int, /) -> State | None:
        """Of the request that a sighting names."""


class NothingKnown:
    def find(self, keys: Iterable[int], /) -> Mapping[int, Entry]:
        return {}

    def state_of(self, request: int, /) -> State | None:
        return None


class Warm(NamedTuple):
    """A prefix that can be read."""

    at: At = NOWHERE
    lifetime: int = 0


def key_in(topic: Topic, *parts: int) -> int:
    return fingerprint(repr((topic, parts)).encode())


def claim_on(key: int) -> int:
    """The key under which a request says that it is about to write that entry."""
    return key_in("claim", key)


_SALTS = {world: key_in(world) for world in get_args(World)}


class View:
    """One layout's entries in one world, at one moment.

    Reading a prompt keeps every earlier entry along it alive, and the map does not record that. So an entry that the
    parent also had counts as warm if it was at some time in the conversation's unbroken run, which began at `run_from`.
    """

    def __init__(
        self,
        cache: CacheMap,
        world: World,
        layout: Layout,
        now: float,
        run_from: float | None = None,
        run_through: At = NOWHERE,
        ready_by: float | None = None,
    ) -> None:
        self._cache, self._layout, self._now, self._salt = cache, layout, now, _SALTS[world]
        self._run_from, self._run_through = run_from, run_through
        self._ready_by = float("inf") if ready_by is None else ready_by
        self.has_lost_its_messages = False  # to an edit that the server makes
        self._keys: dict[At, int] = {}
        self._entries: dict[At, Entry] = {}

    def key(self, at: At) -> int:
        return self._keys.get(at) or self._layout.key(at) ^ self._salt

    def look_up(self, places: Iterable[At]) -> None:
        """In one query."""
        if new := {at: self.key(at) for at in places if at not in self._keys and at != NOWHERE}:
            self._keys |= new
            found = self._cache.find(new.values())
            self._entries |= {at: found[key] for at, key in new.items() if key in found}

    def served_key(self, end: At) -> int:
        """Of the entry that the server makes by itself within the reply to that prompt, which is not known yet."""
        return key_in("served", self.key(end))

    def look_up_what_was_served(self) -> None:
        """Within the newest reply in which a server tool ran, if a marker at the end could reach it."""
        layout, request = self._layout, self._layout.request
        for reply in reversed(request.notable):
            if (block := request.messages[reply].resumed_after) is not None:
                at, key = (MESSAGES, reply, block), self.served_key((MESSAGES, reply, INSERTED))
                entry = self._cache.find([key]).get(key) if layout.reaches(layout.end, at) else None
                if entry and entry.expires > self._now:
                    self._keys[at], self._entries[at] = key, entry
                return

    def take_as_cold(self, places: Iterable[At]) -> None:
        """Call it before they are looked up."""
        self._keys |= {at: self.key(at) for at in places}

    def entry(self, at: At) -> Entry | None:
        """Only what was looked up is known."""
        entry = self._entries.get(at)
        if entry is None or entry.since > self._ready_by or (self.has_lost_its_messages and at[0] == MESSAGES):
            return None
        kept_alive = self._run_from is not None and at <= self._run_through and entry.expires > self._run_from
        return entry if entry.expires > self._now or kept_alive else None

    def went_unread(self, at: At) -> bool:
        return at in self._entries and not self._entries[at].was_read

    def deepest(self, places: Iterable[At] | None = None) -> Warm:
        for at in sorted(self._entries if places is None else places, reverse=True):
            if entry := self.entry(at):
                return Warm(at, entry.note)
        return Warm()

    def read_by(self, markers: Sequence[Marker]) -> Warm:
        """What a request with these markers reads. A one-hour entry cannot be built on a five-minute one."""
        layout = self._layout
        marked = {layout.place_of(marker): marker.is_long for marker in markers}
        last_long = max((at for at, is_long in marked.items() if is_long), default=NOWHERE)

        def usable(places: Iterable[At]) -> Warm:
            return self.deepest(at for at in places if at >= last_long or (self.entry(at) or _COLD).note == LONG)

        # Nearly always the last marker finds the previous request's entry a few blocks back.
        close = [*islice(layout.in_reach(max(marked)), _CLOSE_BLOCKS)] if marked else []
        self.look_up([*marked, *close])
        if (warm := usable(close)).lifetime:
            return warm
        reached = {at for marker in marked for at in layout.in_reach(marker)}
        self.look_up(reached)
        return usable(reached)

    def kept_by(self, markers: Sequence[Marker], read: Warm, *, honours_1h: bool) -> dict[At, int]:
        """The lifetime of each entry that a request writes or renews."""
        layout, head = self._layout, min(read.at, self._layout.end_of_head)
        kept = {at: entry.note for at in self._entries if (at == read.at or at <= head) and (entry := self.entry(at))}
        for marker in markers:
            if layout.is_cacheable(at := layout.place_of(marker)):
                asked = LONG if marker.is_long and honours_1h else SHORT
                # A marker inside what was read makes a free entry, which lasts no longer than that.
                kept.setdefault(at, asked if at > read.at else min(asked, read.lifetime or asked))
        return kept

    def renewed(self, kept: Mapping[At, int], began: float) -> dict[int, Entry]:
        """What to store of those, for a request whose response `began` then."""

        def is_fresh(entry: Entry | None, seconds: int) -> bool:
            return bool(entry and entry.was_read and entry.expires > self._now + seconds - _FRESH_ENOUGH_SECONDS)

        due = {at: seconds for at, seconds in kept.items() if not is_fresh(self.entry(at), seconds)}
        return {self.key(at): Entry(self._now + seconds, began, seconds) for at, seconds in due.items()}


_COLD = Entry(float("-inf"), 0, 0)
