"""The prompt cache: which entry a prompt reads, which it writes, and the bill."""

from collections.abc import Iterator

from msgspec import Struct

from keepwarm.api.limits import LIFETIME_SECONDS, LOOKBACK
from keepwarm.api.prompt import Prompt
from keepwarm.api.usage import Usage

_SMALLEST_SWEEP = 1024


class Entry(Struct, gc=False):
    ttl: str
    expires: float


class Found(Struct, frozen=True, gc=False):
    """The prefix that a request reads."""

    positions: int = 0
    ttl: str | None = None


def markers(prompt: Prompt) -> list[int]:
    """Indexes of the marked positions. A marker on too short a prefix does nothing."""
    return [i for i, at in enumerate(prompt.positions) if at.ttl and at.tokens >= prompt.min_cacheable_tokens]


def in_reach(prompt: Prompt, marker: int) -> Iterator[int]:
    """Indexes of the positions that one marker probes, nearest first."""
    limit = prompt.positions[marker].step - LOOKBACK
    for index in range(marker, -1, -1):
        if prompt.positions[index].step <= limit:
            return
        yield index


class PromptCache:
    """One workspace's entries. `now` is in seconds on any clock that does not run backwards."""

    def __init__(self) -> None:
        self._entries: dict[bytes, Entry] = {}
        self._sweep_at = _SMALLEST_SWEEP

    def entry(self, key: bytes, now: float) -> Entry | None:
        entry = self._entries.get(key)
        return entry if entry and now < entry.expires else None

    def hit(self, prompt: Prompt, now: float) -> int | None:
        """Index of the longest prefix that the prompt would read. Changes nothing."""
        marked = markers(prompt)
        last_1h = max((i for i in marked if prompt.positions[i].ttl == "1h"), default=-1)
        for index in sorted({i for marker in marked for i in in_reach(prompt, marker)}, reverse=True):
            entry = self.entry(prompt.positions[index].key, now)
            # A one-hour entry cannot be built on a five-minute one.
            if entry and (entry.ttl == "1h" or index >= last_1h):
                return index
        return None

    def bill(self, prompt: Prompt, now: float) -> Usage:
        """Read, refresh and write as the API would for a request that starts at `now` and is answered at once."""
        return self.write(prompt, self.read(prompt, now), now)

    def read(self, prompt: Prompt, now: float) -> Found:
        """What a request finds as it starts. That renews every entry along it."""
        hit = self.hit(prompt, now)
        if hit is None:
            return Found()
        for position in prompt.positions[: hit + 1]:
            if position.key in self._entries and (entry := self.entry(position.key, now)):
                entry.expires = max(entry.expires, now + LIFETIME_SECONDS[entry.ttl])
        return Found(hit + 1, self._entries[prompt.positions[hit].key].ttl)

    def write(self, prompt: Prompt, found: Found, started: float) -> Usage:
        """Store the rest as the response begins. A request pays for it even if another has stored it meanwhile."""
        positions = prompt.positions
        read = through_1h = cached = positions[found.positions - 1].tokens if found.positions else 0
        for index in markers(prompt):
            position = positions[index]
            ttl = "1h" if position.ttl == "1h" else "5m"
            existing = self.entry(position.key, started)
            if index >= found.positions:
                cached = position.tokens
                through_1h = cached if ttl == "1h" else through_1h
            elif existing:
                continue
            elif found.ttl == "5m":
                ttl = "5m"  # a free entry inside what was read lasts no longer than that
            expires = started + LIFETIME_SECONDS[ttl]
            if existing is None or existing.expires <= expires:
                self._entries[position.key] = Entry(ttl, expires)

        if len(self._entries) > self._sweep_at:
            self._entries = {key: entry for key, entry in self._entries.items() if started < entry.expires}
            self._sweep_at = max(_SMALLEST_SWEEP, 2 * len(self._entries))
        return Usage(input=prompt.tokens - cached, read=read, write_1h=through_1h - read, write_5m=cached - through_1h)
