"""The message text that patient history may have to put back: for each conversation, the last that was sent."""

import math
from collections.abc import Collection, Sequence

from keepwarm.store.base import Connection, Database, slots

SWEEP_EVERY_SECONDS = 20
_AT_ONCE = 500
_SMALL_BYTES = 8 * 2**20
_SCRUBBED_BYTES_A_SECOND = 2 * 2**20
_EXPIRED = "SELECT conversation FROM histories WHERE expires <= ?"
_KEEP_UNTIL = """INSERT INTO histories (conversation, expires) VALUES (?, ?)
    ON CONFLICT (conversation) DO UPDATE SET expires = excluded.expires"""


class Histories:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.swept_at = -math.inf
        self._left_copies = False  # Deleted text stays in SQLite's log until a scrub.
        self._in_the_log, self._strays_since = False, math.inf  # what the scrubs so far have left to do

    def keys(self, conversation: str) -> list[bytes]:
        query = "SELECT digest FROM history_messages WHERE conversation = ? ORDER BY place"
        return self._database.column(query, (conversation,))

    def sources(self, conversation: str, first: int, last: int) -> dict[int, bytes]:
        query = "SELECT place, source FROM history_messages WHERE conversation = ? AND place BETWEEN ? AND ?"
        return dict(self._database.rows(query, (conversation, first, last)))

    def keep(self, conversation: str, start: int, messages: Sequence[tuple[bytes, bytes]], expires: float) -> None:
        """Each message is its key and its source. They replace all from `start` on."""
        with self._database.transaction() as connection:
            self._database.lock(connection, conversation)
            connection.execute(_KEEP_UNTIL, (conversation, expires))
            query = "DELETE FROM history_messages WHERE conversation = ? AND place >= ?"
            replaced = connection.execute(query, (conversation, start))
            rows = [(conversation, place, *message) for place, message in enumerate(messages, start)]
            connection.executemany(
                "INSERT INTO history_messages (conversation, place, digest, source) VALUES (?, ?, ?, ?)", rows
            )
            self._left_copies |= replaced.rowcount > 0

    def prolong(self, conversation: str, expires: float) -> None:
        with self._database.transaction() as connection:
            query = "UPDATE histories SET expires = ? WHERE conversation = ? AND expires < ?"
            connection.execute(query, (expires, conversation, expires))

    def erase(self, conversation: str) -> None:
        with self._database.transaction(durable=True) as connection:
            self._database.lock(connection, conversation)
            delete(connection, [conversation])
        self._left_copies = True

    def sweep(self, now: float, *, in_a_request: bool = False) -> None:
        """Delete what has expired, and clear it out of the files."""
        query = f"{_EXPIRED} ORDER BY conversation LIMIT {_AT_ONCE}"
        while expired := self._database.column(query, (now,)):
            with self._database.transaction() as connection:
                for conversation in expired:
                    self._database.lock(connection, conversation)
                # A request may have renewed one before the lock was taken.
                still = f"{_EXPIRED} AND conversation IN ({slots(expired)})"
                delete(connection, [name for (name,) in connection.execute(still, (now, *expired)).fetchall()])
            self._left_copies = True
        self.swept_at = now
        self._scrub(now, in_a_request=in_a_request)

    def _scrub(self, now: float, *, in_a_request: bool) -> None:
        """A small table is rebuilt at once. A large one would hold up requests, so the whole file is scrubbed instead.

        That takes long, so it is done less often the larger the file is, and never in a request.
        """
        if self._left_copies:
            self._left_copies, self._in_the_log = False, True
            self._strays_since = min(self._strays_since, now)
        if self._strays_since < math.inf:
            waited = 0 if in_a_request else abs(now - self._strays_since)
            if self._text_bytes() <= _SMALL_BYTES:
                self._database.rebuild("history_messages")
                self._in_the_log, self._strays_since = True, math.inf
            elif self._database.file_bytes() < waited * _SCRUBBED_BYTES_A_SECOND and self._database.scrub():
                self._in_the_log, self._strays_since = False, math.inf
        if self._in_the_log:
            self._in_the_log = not self._database.scrub(thorough=False)

    def _text_bytes(self) -> int:
        return self._database.number("SELECT COALESCE(SUM(LENGTH(source)), 0) FROM history_messages")


def delete(connection: Connection, conversations: Collection[str]) -> None:
    if not conversations:
        return
    for table in ("history_messages", "histories"):
        connection.execute(f"DELETE FROM {table} WHERE conversation IN ({slots(conversations)})", [*conversations])
