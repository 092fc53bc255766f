"""What is cached in a whole workspace, as far as keepwarm knows: for the wire, and for a world without keepwarm."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from keepwarm.api.codec import fingerprint
from keepwarm.api.layout import INSERTED, NOWHERE, At, Layout
from keepwarm.api.limits import LONG, SHORT
from keepwarm.api.markers import MESSAGES, SYSTEM, Marker

# `tried` is the wire of requests that were only observed or held out.
World = Literal["wire", "tried", "direct"]
_FRESH_ENOUGH_SECONDS = 5  # An entry that many requests read is not stored again for each.


class Entry(NamedTuple):
    expires: float
    since: float  # when it could first be read
    lifetime: int

    @property
    def was_read(self) -> bool:
        return self.expires - self.since > self.lifetime


class Warm(NamedTuple):
    """A prefix that can be read."""

    at: At = NOWHERE
    lifetime: int = 0


class Run(NamedTuple):
    """A conversation's unbroken run of reads: when it began, and how much of this request the last read covered.

    Reading a prompt keeps every earlier entry along it alive, and the map does not record that. So an entry that the
    parent also had counts as warm if it was at some time in the run.
    """

    began: float | None = None
    through: At = NOWHERE


def _salt(topic: str, *parts: int) -> int:
    return fingerprint(repr((topic, parts)).encode())


_WORLD_SALTS = {world: _salt(world) for world in get_args(World)}
_SPLIT_SALTS = {section: _salt("split", section) for section in (SYSTEM, MESSAGES)}


def entry_key(layout: Layout, world: World, at: At) -> int:
    """The same text in other blocks is another entry."""
    key = layout.key(at) ^ _WORLD_SALTS[world]
    for section in layout.split_sections:
        key ^= _SPLIT_SALTS[section] if section <= at[0] else 0
    return key


def served_key(layout: Layout, world: World, end: At) -> int:
    """Of the entry that the server makes by itself within its reply to the prompt that ends there."""
    return _salt("served", entry_key(layout, world, end))


def claim_on(key: int) -> int:
    """The key under which a request says that it is about to write that entry."""
    return _salt("claim", key)


def entry_keys(layout: Layout, world: World, places: Iterable[At]) -> dict[At, int]:
    """Of those places, and of what the server cached in the newest reply in which a server tool ran."""
    keys = {at: entry_key(layout, world, at) for at in places}
    for reply in reversed(layout.request.notable):
        if (block := layout.request.messages[reply].resumed_after) is not None:
            return keys | {(MESSAGES, reply, block): served_key(layout, world, (MESSAGES, reply, INSERTED))}
    return keys


class View(NamedTuple):
    """The entries that one layout can read in one world, at one moment."""

    layout: Layout
    world: World
    warm: dict[At, Entry]

    @classmethod
    def of(
        cls, layout: Layout, world: World, keys: Mapping[At, int], entries: Mapping[int, Entry], now: float, run: Run
    ) -> "View":
        def is_warm(at: At, entry: Entry) -> bool:
            is_kept_alive = run.began is not None and at <= run.through and entry.expires > run.began
            return entry.expires > now or is_kept_alive

        found = {at: entries[key] for at, key in keys.items() if key in entries}
        return cls(layout, world, {at: entry for at, entry in found.items() if is_warm(at, entry)})

    def key(self, at: At) -> int:
        return entry_key(self.layout, self.world, at)

    def without_messages(self) -> "View":
        """For when the server has edited the history."""
        return self._replace(warm={at: entry for at, entry in self.warm.items() if at[0] != MESSAGES})

    def ready_by(self, time: float) -> "View":
        return self._replace(warm={at: entry for at, entry in self.warm.items() if entry.since <= time})

    def deepest(self) -> Warm:
        at = max(self.warm, default=NOWHERE)
        return Warm(at, self.warm[at].lifetime) if self.warm else Warm()

    def read_by(self, markers: Sequence[Marker]) -> Warm:
        """What a request with these markers reads. A one-hour entry cannot be built on a five-minute one."""
        layout = self.layout
        if not (markers and self.warm):
            return Warm()
        marked = sorted(map(layout.place_of, markers))
        last_long = max((layout.place_of(marker) for marker in markers if marker.is_long), default=NOWHERE)
        for at in sorted(self.warm, reverse=True):
            lifetime = self.warm[at].lifetime
            nearest = next((place for place in marked if place >= at), None)
            if nearest and (at >= last_long or lifetime == LONG) and layout.reaches(nearest, at):
                return Warm(at, lifetime)
        return Warm()

    def kept_by(self, markers: Sequence[Marker], read: Warm, scale: float, *, honours_1h: bool) -> dict[At, int]:
        """The lifetime of each entry that a request writes or renews. `scale` is real tokens for each estimated one."""
        layout, head = self.layout, min(read.at, self.layout.end_of_head)
        kept = {at: entry.lifetime for at, entry in self.warm.items() if at == read.at or at <= head}
        for marker in markers:
            if layout.is_cacheable(at := layout.place_of(marker), 1 / scale):
                asked = LONG if marker.is_long and honours_1h else SHORT
                # A marker inside what was read makes a free entry, which lasts no longer than that.
                kept.setdefault(at, asked if at > read.at else min(asked, read.lifetime or asked))
        return kept

    def renewed(self, kept: Mapping[At, int], started: float, began: float) -> dict[int, Entry]:
        """What to store of those, for a request that `started` at one time and whose response `began` at another."""

        def is_fresh(entry: Entry | None, seconds: int) -> bool:
            return bool(entry and entry.was_read and entry.expires > started + seconds - _FRESH_ENOUGH_SECONDS)

        due = {at: seconds for at, seconds in kept.items() if not is_fresh(self.warm.get(at), seconds)}
        return {self.key(at): Entry(started + seconds, began, seconds) for at, seconds in due.items()}
