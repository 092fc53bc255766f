"""A request as the prompt cache sees it, worked out from digests: a key and a size for any prefix, and its bill.

`prompt.py` does the same from the text, for the emulator. The two share no keys, so that one can judge the other.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from keepwarm.api.codec import fingerprint
from keepwarm.api.limits import LOOKBACK
from keepwarm.api.markers import MESSAGES, SYSTEM, TOOLS, Marker, first_markable, places_backwards
from keepwarm.api.messages import Message
from keepwarm.api.profiles import Profile
from keepwarm.api.request import Request
from keepwarm.api.splitting import SplitPoint
from keepwarm.api.system import Piece
from keepwarm.api.tokens import MEDIA_TOKENS, TOOL_PROMPT_BEFORE_SYSTEM, scale_for
from keepwarm.api.tools import Loaded, Tool
from keepwarm.api.usage import Usage

# A section, an entry in it and a block in that, as in a Marker. It names the prefix that ends there.
# With a fourth number it goes on into the next block, as far as the split with that number. These sort in prompt order.
At = tuple[int, ...]
INSERTED = -1  # as a block: the end of the messages that keepwarm put before this one
NOWHERE: At = (-1, 0, 0)
_KEY_BYTES = 8


def is_inside_a_block(at: At) -> bool:
    return len(at) > 3


class Head(NamedTuple):
    tools: Sequence[Tool]  # deferred ones too
    loaded: Loaded
    system: Sequence[Piece]
    betas: Sequence[str]
    effort: str | None


class Layout:
    """`inserted` holds keepwarm's messages, each after the index of the client's message that it precedes."""

    def __init__(
        self,
        request: Request,
        profile: Profile,
        head: Head,
        inserted: Sequence[tuple[int, Message]] = (),
        stripped: frozenset[int] = frozenset(),
    ) -> None:
        self.request, self._profile, self._scale = request, profile, scale_for(profile)
        self.split_sections: frozenset[int] = frozenset()
        self._tokens_at: dict[At, float] = {}
        self._keys: dict[At, int] = {}
        self._declared, self._tools, self._tool_keys = head.tools, head.loaded.tools, head.loaded.keys
        self._system, model = head.system, profile.model
        # The first deferred tool, or the first change of tools, puts hidden text at the front of the prompt.
        defers = len(self._tools) < len(head.tools) or _changes_tools(request, inserted)
        for_all, for_system, for_messages = request.cache_salts
        self._salt = repr((profile.model_id, sorted(head.betas), head.effort or model.default_effort, defers, for_all))
        self._after_system = max(0, model.tool_prompt_tokens - TOOL_PROMPT_BEFORE_SYSTEM) * bool(head.tools)
        self._hidden = TOOL_PROMPT_BEFORE_SYSTEM * bool(head.tools) + model.deferred_prompt_tokens * defers
        self._tool_tokens = self._hidden + self._scale * head.loaded.tokens
        self._system_tokens = [*accumulate([self._scale * p.tokens for p in head.system], initial=self._tool_tokens)]
        self._tools_key = self._key_of_tools(len(self._tools))
        self._before_system = b"%d %b" % (self._tools_key, for_system)
        system_keys = b"".join([piece.key for piece in head.system])
        self._before_messages = b"%d %b" % (fingerprint(self._before_system + system_keys), for_messages)
        if (compacted_at := request.compacted_at) > 0:  # What came before is not in the prompt, though it is sent.
            self._before_messages += b" %d" % compacted_at
        self._unthinking = _without_their_thinking(request, stripped, keeps_earlier=model.keeps_earlier_thinking)
        self._left_out = [*accumulate([_thinking_tokens(request.messages[i]) for i in self._unthinking], initial=0.0)]

        self._inserted: Sequence[tuple[int, Message]] = ()
        self._inserted_at, self._inserted_keys, self._inserted_tokens = list[int](), b"", [0.0]
        self._loaded_at, self._loaded_tokens = list[int](), [0.0]
        if inserted or request.events:
            self._lay_changes(inserted)
        self._head_tokens, self._summarised = self._system_tokens[-1] + self._after_system, 0.0
        if compacted_at > 0:
            self._summarised = self._estimate((MESSAGES, compacted_at, INSERTED)) - self._head_tokens
        # A turn-scoped message is billed only until the next user turn, and is never cached.
        newest = [message for at, message in inserted[-3:] if at >= request.end] + request.messages[-2:]
        passing = sum([message.blocks[-1].tokens for message in newest if message.turn_scoped and message.blocks])
        self.end: At = (MESSAGES, len(request.messages), INSERTED)
        self.tokens = self.tokens_at(self.end) + self._scale * passing
        self.end_of_tools: At = (TOOLS, len(self._tools) - 1, 0) if self._tools else NOWHERE
        self.end_of_head: At = (SYSTEM, len(head.system) - 1, 0) if head.system else self.end_of_tools

    def _lay_changes(self, inserted: Sequence[tuple[int, Message]]) -> None:
        lasting = [(at, message) for at, message in inserted if not message.turn_scoped]
        self._inserted, self._inserted_at = lasting, [at for at, _ in lasting]
        self._inserted_keys = b"".join([at.to_bytes(4) + message.key for at, message in lasting])
        self._inserted_tokens = [*accumulate([message.tokens for _, message in lasting], initial=0.0)]
        # A reference to a tool stands for its whole definition.
        events = [(2 * index + 1, event) for index, event in self.request.events]
        events += [(2 * at, event) for at, message in lasting for event in message.events]
        if references := [(at, event.name) for at, event in events if event.kind != "remove" and not event.tool]:
            defined = [*self._declared, *(event.tool for _, event in events if event.tool)]
            sizes = {tool.name: tool.tokens for tool in defined}
            loads = sorted((at, sizes.get(name, 0)) for at, name in references)
            self._loaded_at = [at for at, _ in loads]
            self._loaded_tokens = [*accumulate([tokens for _, tokens in loads], initial=0.0)]

    @cached_property
    def _tool_positions(self) -> list[int]:
        return [index for index, tool in enumerate(self._declared) if not tool.deferred]

    def _key_of_tools(self, count: int) -> int:
        return fingerprint(self._salt.encode() + self._tool_keys[: count * _KEY_BYTES])

    def with_splits(self, sections: frozenset[int]) -> "Layout":
        """The same request with the long texts of those sections split. Its keys and sizes stay the same."""
        if sections == self.split_sections:
            return self
        layout = copy(self)
        layout.split_sections = sections
        return layout

    def splits_in(self, at: At) -> list[At]:
        """The places inside the block that ends there, at which it could be split."""
        section, entry, block = at
        return [(section, entry, block - 1, number) for number in range(len(self._split_points(at)))]

    def _split_points(self, at: At) -> Sequence[SplitPoint]:
        section, entry, block = at
        if section == TOOLS or block == INSERTED:
            return ()
        return self._system[entry].splits if section == SYSTEM else self.request.messages[entry].blocks[block].splits

    def _split_at(self, at: At) -> tuple[At, SplitPoint]:
        """For a place inside a block: the prefix before that block, and how far into it the place is."""
        section, entry, before, number = at
        start = (SYSTEM, entry - 1, 0) if section == SYSTEM else (section, entry, before)
        return start, self._split_points((section, entry, before + 1))[number]

    def has(self, at: At) -> bool:
        """Whether a place of another request exists in this one, whatever it holds."""
        if is_inside_a_block(at):
            block = (at[0], at[1], at[2] + 1)
            return self.has(block) and at[3] < len(self._split_points(block))
        section, entry, number = at
        if section != MESSAGES:
            return 0 <= entry < len(self._tools if section == TOOLS else self._system)
        if number == INSERTED:
            return entry in self._inserted_at
        return entry < len(self.request.messages) and number < len(self.request.messages[entry].blocks)

    def can_take_a_marker(self, at: At) -> bool:
        if is_inside_a_block(at):
            return at[0] in self.split_sections
        section, entry, block = at
        if section != MESSAGES:
            return section == TOOLS or self._system[entry].tokens > 0
        if block == INSERTED:  # Only a top-level marker can fall on a message of keepwarm's.
            return at == self.end and self.ends_in_insertion and self._profile.platform.automatic_caching
        return self.request.messages[entry].blocks[block].markable

    @property
    def system_blocks(self) -> list[At]:
        return [(SYSTEM, index, 0) for index in range(len(self._system))]

    def system_blocks_through(self, at: At) -> int:
        """How many blocks of the wire's `system` end at or before that place."""
        ends = self.system_blocks
        if SYSTEM in self.split_sections:
            ends += [split for block in ends for split in self.splits_in(block)]
        count = sum(end <= at for end in ends)
        return count + bool(count and self.request.billing)

    def key(self, at: At) -> int:
        """Of the text up to there, however it is split."""
        if (key := self._keys.get(at)) is None:
            key = self._keys[at] = self._hash(at)
        return key

    def _hash(self, at: At) -> int:
        if is_inside_a_block(at):
            start, point = self._split_at(at)
            return fingerprint(b"%d %b" % (self.key(start), point.key))
        section, entry, block = at
        if section == TOOLS:
            return self._tools_key if entry == len(self._tools) - 1 else self._key_of_tools(entry + 1)
        if section == SYSTEM:
            return fingerprint(self._before_system + b"".join([piece.key for piece in self._system[: entry + 1]]))
        inserted = self._inserted_keys[: bisect_right(self._inserted_at, entry) * (_KEY_BYTES + 4)]
        last = b"" if block == INSERTED else self.request.messages[entry].blocks[block].key
        if self._unthinking and (count := self._unthinking_through(at)):
            last += b"%d" % count
        return fingerprint(b"".join([self._before_messages, inserted, self.request.keys[: entry * _KEY_BYTES], last]))

    def _unthinking_through(self, at: At) -> int:
        return bisect_right(self._unthinking, at[1] - (at[2] == INSERTED))

    def tokens_at(self, at: At) -> float:
        """An estimate."""
        if (tokens := self._tokens_at.get(at)) is None:
            tokens = self._tokens_at[at] = self._estimate(at)
        return tokens

    def _estimate(self, at: At) -> float:
        if is_inside_a_block(at):
            start, point = self._split_at(at)
            return self.tokens_at(start) + self._scale * point.tokens
        section, entry, block = at
        if section == MESSAGES:
            request = self.request
            last = None if block == INSERTED else request.messages[entry].blocks[block]
            text = request.tokens_before[entry] + self._inserted_tokens[bisect_right(self._inserted_at, entry)]
            text += self._loaded_tokens[bisect_right(self._loaded_at, 2 * entry + (block != INSERTED))]
            text -= self._left_out[self._unthinking_through(at)] if self._unthinking else 0
            media = request.media_before[entry] + (last.media if last else 0) if request.media_before else 0
            tokens = self._scale * (text + (last.tokens if last else 0)) + MEDIA_TOKENS * media
            return self._head_tokens + max(0, tokens - self._summarised)
        if section == SYSTEM:
            return self._system_tokens[entry + 1]
        if section == TOOLS and at != self.end_of_tools:
            return self._hidden + self._scale * sum([tool.tokens for tool in self._tools[: entry + 1]])
        return self._tool_tokens if section == TOOLS else 0

    def is_cacheable(self, at: At, share: float = 1) -> bool:
        """The API leaves a prefix below the model's minimum uncached. `share` allows for an error in the estimate."""
        return self.tokens_at(at) >= share * self._profile.model.min_cacheable_tokens

    def place_of(self, marker: Marker) -> At:
        """A top-level marker falls on the last block that can take it, which may be in a message of keepwarm's."""
        if marker.split is not None:
            return marker.section, marker.entry, marker.block - 1, marker.split
        if marker.section == TOOLS:
            return TOOLS, max(0, bisect_right(self._tool_positions, marker.entry) - 1), 0
        if marker.origin == "top" and self.ends_in_insertion:
            return self.end
        if marker.section == MESSAGES and marker.block >= len(self.request.messages[marker.entry].blocks):
            return MESSAGES, marker.entry, INSERTED  # The request has no block at all that can take it.
        return marker.section, marker.entry, marker.block

    def marker_at(self, at: At, control: bytes) -> Marker:
        """The inverse of `place_of`, for a marker of keepwarm's own."""
        if is_inside_a_block(at):
            return Marker(at[0], at[1], at[2] + 1, "own", control, at[3])
        section, entry, block = at
        if section == TOOLS:  # A marker counts deferred tools too.
            return Marker(TOOLS, self._tool_positions[entry], 0, "own", control)
        if section == MESSAGES and self._profile.platform.automatic_caching:
            # The top-level form needs no message rewritten.
            top = Marker(MESSAGES, *self._last_markable, "top", control)
            if self.place_of(top) == at:
                return top
        return Marker(section, entry, block, "own", control)

    @cached_property
    def _last_markable(self) -> tuple[int, int]:
        return first_markable(self.request, places_backwards(self.request, len(self.request.messages))) or (0, 0)

    @property
    def ends_in_insertion(self) -> bool:
        return any(at == self.end[1] and message.blocks for at, message in self._inserted[-2:])

    def in_reach(self, marker: At) -> Iterator[At]:
        """The prefixes that a marker here can read, nearest first. It looks back 20 positions, its own included."""
        steps = 0
        for place, distance in self._with_split_points(marker) if self.split_sections else self._backwards(marker):
            if (steps := steps + distance) >= LOOKBACK:
                return
            yield place

    def reaches(self, marker: At, at: At) -> bool:
        return next((place for place in self.in_reach(marker) if place <= at), None) == at

    def _with_split_points(self, start: At) -> Iterator[tuple[At, int]]:
        """Like `_backwards`, where each part of a split block is a position of its own."""
        whole = (start[0], start[1], start[2] + 1) if is_inside_a_block(start) else start
        for end, distance in self._backwards(whole):
            inside = self.splits_in(end) if end[0] in self.split_sections else []
            for place, step in [(end, distance), *((split, 1) for split in reversed(inside))]:
                if place <= start:
                    yield place, step if place < start else 0

    def _backwards(self, start: At) -> Iterator[tuple[At, int]]:
        """Each prefix from `start` back, with how many positions it lies before the last one given."""
        section, entry, block = start
        distance, messages = 0, self.request.messages
        collapses = self._profile.platform.collapses_tool_runs
        for index in range(entry, -1, -1) if section == MESSAGES else ():
            last = block if index == entry else len(messages[index].blocks) - 1
            for number in range(last, -1, -1) if last >= 0 and not messages[index].turn_scoped else ():
                yield (MESSAGES, index, number), distance
                blocks = messages[index].blocks
                distance = 0 if collapses and number and blocks[number].position == blocks[number - 1].position else 1
            if self._inserted:
                mine = self._inserted[
                    bisect_right(self._inserted_at, index - 1) : bisect_right(self._inserted_at, index)
                ]
                if mine:
                    yield (MESSAGES, index, INSERTED), distance
                    distance = sum(max(1, len(message.blocks)) for _, message in mine)
        for section_before, count in ((SYSTEM, len(self._system)), (TOOLS, len(self._tools))):
            last = entry if section == section_before else count - 1
            for index in range(last, -1, -1) if section >= section_before else ():
                yield (section_before, index, 0), distance
                distance = 1

    def less(self, tokens: float, cleared: int) -> float:
        """The size of a prefix, once the server has cleared so many tokens from the front of the messages."""
        return max(min(tokens, self._head_tokens), tokens - cleared)

    def bill(self, markers: Sequence[Marker], read: float, cleared: int = 0) -> Usage:
        """The prompt's usage, if `read` tokens of it come from the cache. All up to the last marker is written."""
        cached = through_1h = read
        for marker in markers:
            if self.is_cacheable(at := self.place_of(marker)):
                cached = max(cached, tokens := self.less(self.tokens_at(at), cleared))
                through_1h = max(through_1h, tokens) if marker.is_long else through_1h
        sizes = max(0, self.less(self.tokens, cleared) - cached), read, cached - through_1h, through_1h - read
        return Usage(*map(round, sizes))


def _changes_tools(request: Request, inserted: Sequence[tuple[int, Message]]) -> bool:
    """Those in a compaction block may be keepwarm's, and then the client alone would not have them."""
    theirs = any(event.kind in ("add", "remove") and not event.compacted for _, event in request.events)
    return theirs or any(message.events for _, message in inserted)


def _without_their_thinking(request: Request, stripped: frozenset[int], *, keeps_earlier: bool) -> list[int]:
    """The messages whose thinking keepwarm strips, or an older model drops since the user has spoken again."""
    if keeps_earlier and not stripped:
        return []
    messages = request.messages
    spoken = 0 if keeps_earlier else next((i for i in reversed(range(len(messages))) if messages[i].new_input), 0)
    return [i for i, m in enumerate(messages) if m.thinking and (i < spoken or m.thinking[-1] in stripped)]


def _thinking_tokens(message: Message) -> float:
    """Little else in a reply cannot take a marker."""
    starts = [0.0, *(block.tokens for block in message.blocks[:-1])]
    return sum([b.tokens - start for b, start in zip(message.blocks, starts, strict=True) if not b.markable])


def as_sent(request: Request, profile: Profile, stripped: frozenset[int] = frozenset()) -> Layout:
    head = Head(request.tools.entries, request.tools.in_prompt, request.system.pieces, request.betas, request.effort)
    return Layout(request, profile, head, (), stripped)
