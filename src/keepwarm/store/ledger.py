"""The ledger: one row per request, which is also how the next request finds its state."""

import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import zip_longest
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct, msgpack

from keepwarm.api.bill import last_over_the_prompt, read_passes
from keepwarm.api.tools import Tool
from keepwarm.api.usage import Usage
from keepwarm.errors import ConversationForgotten, StoreDamaged, StoreError
from keepwarm.lineage.parents import MAX_CANDIDATES, Candidate, Clue
from keepwarm.rewrite.state import Change, Trace, Turn, read_trace
from keepwarm.store import blobs
from keepwarm.store.base import Connection, Database
from keepwarm.store.blobs import Node
from keepwarm.store.turns import Turns

Arm = Literal["keepwarm", "holdout", "observe"]
CLIENT_HUNG_UP = 499
CLEARED = "context_cleared"  # The reply says that the server cleared earlier blocks.


class Row(Struct, kw_only=True, gc=False):
    id: int = 0
    conversation: str
    parent: int | None = None
    started: float  # Unix time
    kind: Literal["message", "thread", "refresh"] = "message"
    arm: Arm = "keepwarm"  # outside "keepwarm" the request went as sent, and the rest says what would have been done
    model: str = ""
    action: str = "passed"
    reason: str = ""  # for people
    reason_code: str = ""  # for programs; see rewrite/reasons.py. Empty if it was not planned, and on older rows.
    changes: str = "[]"  # see `change_list`
    new_input: int = 0  # 1 if it ends in a user turn that is more than tool results
    results: str = "[]"  # JSON: [tool name, is_error] for each result in that turn
    lifetime: int = 0  # of its last marker, in seconds; 0 without markers
    overhead_tokens: int = 0  # estimated
    tools: bytes | None = None  # see `Ledger.tools_in_force`
    labels: str = ""  # a JSON object, or empty
    app: int = 0  # a keyed hash of the application's name, or else of its head
    depth: int = 0  # 1 for a conversation's first request; 0 for a side request
    altered: int = 0  # 1 if it was sent in a form that its thinking needs keepwarm to repeat
    deferred_tools: int = 0  # how many of the client's tools keepwarm deferred
    head: int = 0  # under keep-alive, a hash of the part of its head that conversations share

    status: int | None = None  # None while it runs, or if the process died
    error: str | None = None  # the API's error type, also when it came after a 200
    stop_reason: str | None = None
    input_tokens: int | None = None
    read_tokens: int | None = None
    write_5m_tokens: int | None = None
    write_1h_tokens: int | None = None
    output_tokens: int | None = None
    passes: str | None = None  # JSON: each `bill.Pass`, unless there was just one, at list prices
    cost_usd: float | None = None  # from `usage`; None if unpriced
    saved_usd: float | None = None  # the estimated direct bill less the real one; None on rows of 0.1.0
    tried_read_tokens: int | None = None  # what it would have read under keepwarm, if it went as sent
    reread_tokens: int | None = None  # of its new messages, what the client's markers there would have read, if any are
    verified: Literal["hit", "miss"] | None = None  # whether `usage` bore out a carried change
    miss_reason: str | None = None  # the API's own, CLEARED, or after a 400 its `Complaint.topic`
    first_token_ms: float | None = None
    first_output_ms: float | None = None  # the first text or tool call
    total_ms: float | None = None
    searches: int = 0  # for deferred tools, which the client did not see
    empty_searches: int = 0  # those that found nothing
    search_ms: float | None = None  # how much of `first_output_ms` came after a search began; None unless streamed
    hidden: bytes | None = None  # the blocks of those searches; see store/searches.py
    recording: bytes | None = None  # see `Ledger.recording`

    credential: int = 0
    user_id: int = 0
    warm_at: float = 0  # when it, or its last refresh, began
    state: bytes | None = None
    trace: bytes | None = None
    reply: int | None = None

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Row":
        """From the values of COLUMNS."""
        return cls(**dict(zip(COLUMNS, values, strict=True)))

    @property
    def usage(self) -> Usage | None:
        return _usage(
            self.input_tokens, self.read_tokens, self.write_5m_tokens, self.write_1h_tokens, self.output_tokens
        )

    @property
    def first_pass(self) -> Usage | None:
        """What the request itself held, without what server tools added to it."""
        return read_passes(self.passes)[0].average if self.passes else self.usage

    @property
    def change_list(self) -> list[Change]:
        return msgspec.json.decode(self.changes, type=list[Change])


class Recording(NamedTuple):
    """What `--record` keeps of one request."""

    headers: bytes  # JSON: the path, the platform, anthropic-version, and the betas as received and as sent
    request: bytes
    wire: bytes
    reply: bytes  # JSON or server-sent events

    def tree(self) -> Node:
        """It has a leaf for each message, so the requests of a conversation share most of theirs."""
        return blobs.branch([blobs.text(part, b'"role"') for part in self])


def _usage(*counts: Any) -> Usage | None:
    return None if counts[0] is None else Usage(*counts)


def _candidate(row: Sequence[Any]) -> Candidate:
    """From a row of `_MARKED`."""
    request, conversation, credential, user, arm, warm_at, trace, state, tools, reply, status, is_latest = row[:12]
    passes, *counts = row[12:]
    return Candidate(
        request,
        conversation,
        credential,
        user,
        arm,
        warm_at,
        read_trace(trace),
        state,
        offered=tools,
        reply=reply,
        usage=last_over_the_prompt(read_passes(passes)) if passes else _usage(*counts),
        finished=status is not None,
        latest=is_latest,
    )


COLUMNS = Row.__struct_fields__
_OUTCOME = (*COLUMNS[COLUMNS.index("status") : COLUMNS.index("credential")], "reply")
_PLAN = tuple(column for column in COLUMNS[1:] if column not in _OUTCOME)
_FINISHED = (*_OUTCOME, "changes")  # A reply may say that the API dropped thinking.
_INSERT = f"INSERT INTO requests ({', '.join(_PLAN)}) VALUES ({', '.join('?' * len(_PLAN))}) RETURNING id"
_REPLAN = f"UPDATE requests SET {', '.join(f'{column} = ?' for column in _PLAN)} WHERE id = ?"
_FINISH = f"UPDATE requests SET {', '.join(f'{column} = ?' for column in _FINISHED)} WHERE id = ?"
_CLUE = "INSERT INTO marks (mark, variant, request) SELECT ?, ?, id FROM requests WHERE id = ? ON CONFLICT DO NOTHING"
_MARKED = """
    SELECT r.id, conversation, credential, user_id, arm, warm_at, trace, state, tools, reply, status,
        NOT EXISTS (SELECT 1 FROM requests later WHERE later.conversation = r.conversation AND later.id > r.id),
        passes, input_tokens, read_tokens, write_5m_tokens, write_1h_tokens, output_tokens
    FROM marks JOIN requests r ON r.id = request
    WHERE mark = ? AND (status IS NULL OR status NOT BETWEEN 400 AND 498) {} LIMIT {}"""
_ANY_VARIANT = _MARKED.format("", MAX_CANDIDATES)
_ONE_VARIANT = _MARKED.format("AND variant = ? ORDER BY request DESC", MAX_CANDIDATES)
_WITH_VARIANTS = """
    WITH asked (clue) AS (VALUES {}) SELECT clue FROM asked
    WHERE (SELECT MIN(variant) FROM marks WHERE mark = clue) <> (SELECT MAX(variant) FROM marks WHERE mark = clue)"""
_ASKED_AT_ONCE = 32
_CONTINUE = "UPDATE requests SET continued_at = COALESCE(continued_at, ?) WHERE id = ? RETURNING id"
_CONTINUATIONS = f"""
    SELECT trace, status > 400 AND status <> {CLIENT_HUNG_UP} FROM requests
    WHERE conversation = ? AND id > ? AND parent = ? AND trace IS NOT NULL ORDER BY id DESC LIMIT {MAX_CANDIDATES}"""
_plan_of, _outcome_of = attrgetter(*_PLAN), attrgetter(*_FINISHED, "id")


class Ledger:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._turns = Turns(database)

    def secret(self) -> bytes:
        query = "SELECT secret FROM secrets WHERE name = 'hash'"
        if not self.database.rows(query):
            with self.database.transaction(durable=True) as connection:
                connection.execute(
                    "INSERT INTO secrets (name, secret) VALUES ('hash', ?) ON CONFLICT DO NOTHING",
                    (secrets.token_bytes(32),),
                )
        self.database.key = bytes(self.database.rows(query)[0][0])
        return self.database.key

    def probe(self) -> None:
        """A write, since a full disk or a held lock still lets reads through."""
        if self.database.damage:
            raise StoreError(self.database.damage)
        self.database.verify()
        with self.database.transaction() as connection:
            query = """INSERT INTO secrets (name, secret) VALUES ('probe', ?)
                ON CONFLICT (name) DO UPDATE SET secret = excluded.secret"""
            connection.execute(query, (secrets.token_bytes(8),))

    def with_clue(self, key: int, variant: int | None = None) -> list[Candidate]:
        query, parameters = (_ANY_VARIANT, [key]) if variant is None else (_ONE_VARIANT, [key, variant])
        try:
            return [_candidate(row) for row in self.database.rows(query, parameters)]
        except msgspec.DecodeError as error:
            raise StoreDamaged(error) from error

    def with_variants(self, keys: Collection[int]) -> set[int]:
        """Those of these keys that have been stored with more than one variant."""
        query = _WITH_VARIANTS.format(", ".join(["(CAST(? AS BIGINT))"] * _ASKED_AT_ONCE))
        batches = zip_longest(*[iter(keys)] * _ASKED_AT_ONCE, fillvalue=0)
        return {key for batch in batches for key in self.database.column(query, batch)}

    def continuations(self, candidate: Candidate) -> list[tuple[Trace, bool]]:
        rows = self.database.rows(_CONTINUATIONS, (candidate.conversation, candidate.id, candidate.id))
        return [(read_trace(trace), bool(failed)) for trace, failed in rows]

    def turn(self, candidate: Candidate) -> Turn:
        return Turn(self._turns.state(candidate.state), *self._turns.tools(candidate.offered), candidate.trace)

    def begin(
        self,
        row: Row,
        turn: Turn | None,
        clues: Sequence[Clue],
        parent: Candidate | None = None,
        also: Callable[[Connection], None] | None = None,
    ) -> None:
        """Store a request before it is forwarded, or again when its plan has changed. Sets `row.id`.

        `also` writes more in the same transaction.
        """
        own_parent = parent if parent and parent.conversation == row.conversation else None
        roots = self._new_trees(row, turn, own_parent) if turn else []
        must_still_exist = row.id or (own_parent.id if own_parent else row.parent)
        continued_at = row.started if row.depth and not row.id else None
        # New state cannot be made again, so it is on the disk before the client hears anything signed over it.
        with self.database.transaction(durable=bool(roots)) as connection:
            self.database.lock(connection, row.conversation)
            # Both are sent before either is read, which on PostgreSQL is one round trip.
            kept = connection.execute(_CONTINUE, (continued_at, must_still_exist)) if must_still_exist else None
            if row.id:
                stored = connection.execute(_REPLAN, (*_plan_of(row), row.id))
            else:
                stored = connection.execute(_INSERT, _plan_of(row))
            if kept and not kept.fetchall():
                raise ConversationForgotten
            request = row.id or stored.fetchall()[0][0]
            self._hold(connection, row, roots)
            _add_clues(connection, request, clues)
            if also:
                also(connection)
        row.id = request

    def _new_trees(self, row: Row, turn: Turn, parent: Candidate | None) -> list[Node]:
        """Points the row at the turn's state and tools, and gives those of the two that the parent does not have."""
        before = self.turn(parent) if parent else None
        if parent:
            row.state, row.tools = parent.state, parent.offered
        roots: list[Node] = []
        if before is None or before.state is not turn.state:
            roots.append(self._turns.write_state(turn.state, parent.state if parent else None))
            row.state = roots[-1].digest
        if before is None or before.offered is not turn.offered:
            roots.append(self._turns.write_tools(turn.offered, turn.declared))
            row.tools = roots[-1].digest
        row.trace = msgpack.encode(turn.trace)
        return roots

    def _hold(self, connection: Connection, row: Row, roots: Sequence[Node]) -> None:
        if roots:
            self.database.lock(connection, blobs.LOCK, shared=True)
            blobs.put(connection, row.conversation.encode(), roots)

    def amend(self, connection: Connection, row: Row, trace: Trace) -> None:
        """For what only the reply could show."""
        connection.execute("UPDATE requests SET trace = ? WHERE id = ?", (msgpack.encode(trace), row.id))

    def add_clues(self, row: Row, clues: Sequence[Clue]) -> None:
        with self.database.transaction(checked=False) as connection:
            self.database.lock(connection, row.conversation)
            _add_clues(connection, row.id, clues)

    def finish(
        self,
        row: Row,
        clues: Sequence[Clue] = (),
        recording: Recording | None = None,
        also: Callable[[Connection], None] | None = None,
    ) -> None:
        tree = recording.tree() if recording else None
        row.recording = tree.digest if tree else None
        with self.database.transaction(checked=False) as connection:
            self.database.lock(connection, row.conversation)
            finished = connection.execute(_FINISH, _outcome_of(row))
            _add_clues(connection, row.id, clues)
            if also:
                also(connection)
            if tree and finished.rowcount:  # else it was forgotten meanwhile
                self._hold(connection, row, [tree])
            if row.kind == "refresh" and row.read_tokens:
                connection.execute("UPDATE requests SET warm_at = ? WHERE id = ?", (row.started, row.parent))

    def rows(self, where: str = "1 = 1", parameters: Sequence[Any] = (), batch: int = 5000) -> Iterator[Row]:
        """Oldest first, in bounded memory. `where` is SQL of the caller's own; values go in `parameters`."""
        query = f"SELECT {', '.join(COLUMNS)} FROM requests WHERE ({where}) AND id > ? ORDER BY id LIMIT {batch}"
        last = 0
        while found := self.database.rows(query, (*parameters, last)):
            yield from map(Row.of, found)
            last = found[-1][0]

    def conversation(self, conversation: str) -> list[Row]:
        """Its requests; a request's index is its place in this list. Keep-alive refreshes do not count."""
        return [*self.rows("conversation = ? AND kind <> 'refresh'", (conversation,))]

    def tools_in_force(self, row: Row) -> tuple[Tool, ...]:
        """What the model was offered at the end of that request."""
        return self._turns.tools(row.tools)[0] if row.tools else ()

    def recording(self, row: Row) -> Recording | None:
        if row.recording is None:
            return None
        with self.database.reading() as connection:
            return Recording(*(part.content() for part in blobs.get(connection, row.recording).children or ()))


def _add_clues(connection: Connection, request: int, clues: Sequence[Clue]) -> None:
    if clues:
        connection.executemany(_CLUE, [(key, variant, request) for key, variant in clues])
