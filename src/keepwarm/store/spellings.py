"""How a conversation's messages were first spelled. Each request's trace has those that were new in it."""

from typing import NamedTuple

from keepwarm.api.memo import Memo
from keepwarm.rewrite.state import read_trace
from keepwarm.store.base import Database

_SINCE = "SELECT id, trace FROM requests WHERE conversation = ? AND id > ? AND trace IS NOT NULL ORDER BY id"
_MEMORY_BYTES = 16 * 2**20
_BYTES_EACH = 200


class _Known(NamedTuple):
    last_request: int
    spellings: dict[bytes, bytes]


class Spellings:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._known: Memo[_Known] = Memo(_MEMORY_BYTES)

    def of(self, conversation: str) -> dict[bytes, bytes]:
        """By the digest of the message."""
        last, spellings = self._known.get(conversation) or _Known(0, {})
        if rows := self._database.rows(_SINCE, (conversation, last)):
            spellings = spellings | dict(pair for _, trace in rows for pair in read_trace(trace).spelling.new)
            self._known.put(conversation, _Known(rows[-1][0], spellings), _BYTES_EACH * (1 + len(spellings)))
        return spellings
