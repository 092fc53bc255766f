"""Watching one reply as it passes: its clues, its timing and, under `record`, its bytes."""

import logging
import time

from msgspec import structs

from keepwarm.api.bill import BillTap
from keepwarm.api.codec import encode, fingerprint
from keepwarm.api.errors import read_complaint
from keepwarm.errors import StoreBusy, StoreError
from keepwarm.features.defer.search_blocks import SearchHider
from keepwarm.lineage.parents import Clue, text_reply_clues
from keepwarm.rewrite.recovery import dropped_by_the_api
from keepwarm.stage.values import Exchange, Reply
from keepwarm.store import searches
from keepwarm.store.ledger import CLEARED, Ledger, Row

log = logging.getLogger("keepwarm")


class Tap:
    def __init__(self, *, records: bool) -> None:
        self._reader = BillTap()
        self.can_skip = self._reader.can_skip
        self._began = time.monotonic()
        self._first_token_ms: float | None = None
        self._first_output_ms: float | None = None
        self._total_ms: float | None = None
        self.has_the_body = False
        self._unsaved: list[int] = []
        self._recorded: list[bytes] | None = [] if records else None
        self.hider: SearchHider | None = None  # It must be given each part of the reply before the tap is.
        self._hidden_saved = 0
        self._search_began_ms: float | None = None

    @property
    def is_complete(self) -> bool:
        return self._reader.complete

    @property
    def has_failed(self) -> bool:
        return self._reader.error is not None

    @property
    def has_dropped_thinking(self) -> bool:
        return bool(self._reader.dropped_thinking)

    @property
    def has_new_clues(self) -> bool:
        return bool(self._reader.clues) or (self.hider is not None and len(self.hider.hidden) > self._hidden_saved)

    @property
    def unsaved_clues(self) -> tuple[int, ...]:
        return *self._unsaved, *self._reader.clues

    def see_chunk(self, chunk: bytes) -> None:
        self._reader.feed(chunk)
        self._seen(chunk)

    def see_body(self, status: int, body: bytes) -> None:
        (self._reader.read_whole if status < 300 else self._reader.read_error)(body)
        if status == 400:
            self._reader.miss_reason = read_complaint(status, body).topic
        self.has_the_body = True
        self._seen(body)

    def see_unfinished(self, body: bytes) -> None:
        """The part of a reply that came before an error. It was billed all the same."""
        self._reader.read_whole(body)
        self._reader.complete = False

    def _seen(self, data: bytes) -> None:
        if self._first_output_ms is None:
            if self._first_token_ms is None and self._reader.has_content:
                self._first_token_ms = self._elapsed_ms()
            if self._search_began_ms is None and self.hider and self.hider.has_searched:
                self._search_began_ms = self._elapsed_ms()
            if self._reader.has_output:
                self._first_output_ms = self._elapsed_ms()
        if self._recorded is not None:
            self._recorded.append(data)

    def _elapsed_ms(self) -> float:
        return (time.monotonic() - self._began) * 1000

    def save_clues(self, exchange: Exchange, ledger: Ledger) -> None:
        """A client may hang up and send half a reply back, so a clue is stored before the client sees it."""
        hidden = self.hider.hidden if self.hider else []
        try:
            if exchange.row and len(hidden) > self._hidden_saved:
                searches.keep(ledger.database, exchange.row.id, hidden)
            if exchange.row and (clues := self._clues(exchange)):
                ledger.add_clues(exchange.row, clues)
            if exchange.unstored:
                self._unsaved += self._reader.clues
        except StoreBusy:
            raise
        except StoreError as error:
            log.error("%s", error)
            self._unsaved += self._reader.clues
        self._reader.clues.clear()
        self._hidden_saved = len(hidden)

    def answered(self, exchange: Exchange, status: int, began: float) -> Exchange:
        """The exchange with all that was seen of its reply."""
        seen = self._reader
        seen.close()
        self._total_ms = self._total_ms or self._elapsed_ms()  # A request from an outage is stored later.
        row = exchange.row and structs.replace(
            exchange.row,
            status=status,
            error=seen.error,
            stop_reason=seen.stop_reason,
            miss_reason=seen.miss_reason or (CLEARED if seen.cleared_tokens else None),
            reply=seen.reply,
            first_token_ms=self._first_token_ms,
            first_output_ms=self._first_output_ms,
            total_ms=self._total_ms,
        )
        if row and self.hider:
            row = self._with_searches(row, self.hider)
        if row and seen.dropped_thinking:
            note = dropped_by_the_api(seen.dropped_thinking)
            row = structs.replace(row, changes=encode([*row.change_list, note]).decode())
        recorded = None if self._recorded is None else b"".join(self._recorded)
        reply = Reply(
            status,
            seen.model,
            seen.usage,
            seen.course,
            self._clues(exchange),
            recorded,
            began,
            seen.message_id,
            seen.cleared_tokens,
            seen.has_thinking,
        )
        return structs.replace(exchange, row=row, reply=reply)

    def _with_searches(self, row: Row, hider: SearchHider) -> Row:
        results = [block.found for block in hider.hidden if block.found is not None]
        first, began = self._first_output_ms, self._search_began_ms
        return structs.replace(
            row,
            searches=sum(block.found is None for block in hider.hidden),
            empty_searches=results.count(()),
            search_ms=None if self.has_the_body or first is None else first - (first if began is None else began),
            hidden=searches.pack(hider.hidden),
        )

    def _clues(self, exchange: Exchange) -> list[Clue]:
        intent, seen = exchange.intent, self._reader
        if not (intent and intent.plan):
            return []
        request, strong = intent.inputs.request, [*self.unsaved_clues]
        if seen.complete and request.thread:
            strong.append(fingerprint(seen.message_id.encode()))
        prefix = request.prefix(request.end)
        clues = [(intent.owner.strong(clue), prefix) for clue in strong]
        if seen.reply is not None and not seen.has_lasting_clue:
            clues += text_reply_clues(request, intent.plan.turn.trace, intent.owner, seen.reply)
        return clues
