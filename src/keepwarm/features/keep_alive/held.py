"""The idle prompts that keep-alive may refresh. They and their credentials stay in memory only, within a bound."""

import zlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from math import inf

from keepwarm.api.profiles import Model
from keepwarm.api.usage import Usage
from keepwarm.cost.classes import PrefixClass
from keepwarm.stage.call import Call
from keepwarm.stage.transport import Send
from keepwarm.store.ledger import Row
from keepwarm.store.prefixes import Prefixes

MAX_HELD_BYTES = 256 * 2**20
_OVERHEAD_BYTES = 8192  # of the row, the headers and the rest


@dataclass(slots=True, eq=False)
class Idle:
    """A conversation's last request, or a head that conversations share."""

    row: Row  # of the request that last used it
    is_head: bool
    kind: PrefixClass  # of most of what expiry would lose
    tokens_at_risk: int
    head_tokens: int  # those of them that are in a head which no other conversation had sent yet
    call: Call  # with the wire's betas, and no body
    send: Send
    body: bytes
    model: Model
    usage: Usage  # of its prompt
    lifetime: int  # as the upstream granted it
    expires: float
    allowance: float  # what refreshes may still cost, in dollars
    prefixes: Prefixes | None
    entries: Mapping[int, int]  # of the cache map, which a refresh renews, with their lifetimes
    is_packed: bool = False
    gain: float = 0  # expected of the next refresh, in dollars
    appraised_at: float = -inf
    is_claimed: bool = False  # a refresh is under way

    @property
    def key(self) -> Hashable:
        return self.row.head if self.is_head else self.row.conversation


class Held:
    """Not safe between threads."""

    def __init__(self) -> None:
        self.by_key: dict[Hashable, Idle] = {}
        self._loose: dict[Hashable, Idle] = {}  # not compressed yet, oldest first
        self.bytes = 0

    def __contains__(self, idle: Idle) -> bool:
        return self.by_key.get(idle.key) is idle

    def put(self, idle: Idle) -> int:
        """Returns how many had to go to make room. The oldest are compressed first, and dropped only after that."""
        self.drop(idle.key)
        self.by_key[idle.key] = idle
        if not idle.is_packed:
            self._loose[idle.key] = idle
        self.bytes += len(idle.body) + _OVERHEAD_BYTES
        while self.bytes > MAX_HELD_BYTES and self._loose:
            self._pack(self._loose.pop(next(iter(self._loose))))
        count = len(self.by_key)
        while self.bytes > MAX_HELD_BYTES:
            self.drop(next(iter(self.by_key)))
        return count - len(self.by_key)

    def drop(self, key: Hashable) -> None:
        if idle := self.by_key.pop(key, None):
            self._loose.pop(key, None)
            self.bytes -= len(idle.body) + _OVERHEAD_BYTES

    def _pack(self, idle: Idle) -> None:
        packed = zlib.compress(idle.body, 1)
        self.bytes -= len(idle.body) - len(packed)
        idle.body, idle.is_packed = packed, True


def unpacked(body: bytes, is_packed: bool) -> bytes:
    return zlib.decompress(body) if is_packed else body
