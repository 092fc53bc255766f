"""Refreshing idle conversations just before their cache expires. Requests and credentials stay in memory only."""

import logging
import threading
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from keepwarm import forks
from keepwarm.api.writing import as_refresh
from keepwarm.engine.account import first_pass, on_its_terms
from keepwarm.engine.call import Call
from keepwarm.engine.driver import run_blocking
from keepwarm.engine.transport import Send
from keepwarm.engine.values import Exchange
from keepwarm.planner.refreshes import LEAD_SECONDS, break_even_usd, refresh_usd
from keepwarm.store.ledger import Row

if TYPE_CHECKING:
    from keepwarm.engine.engine import Engine

MAX_HELD_BYTES = 256 * 2**20
_AT_ONCE = 16
log = logging.getLogger("keepwarm")


@dataclass(slots=True)
class _Idle:
    row: Row
    call: Call  # with the wire's body and betas
    send: Send
    due: float
    price: float  # of one refresh
    allowance: float  # what refreshes may still cost


class KeepAlive:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._start_empty()
        forks.in_each_child(self._start_empty)

    def _start_empty(self) -> None:
        """A child leaves its parent's conversations to the parent, or each refresh would be paid for twice."""
        self._idle: dict[str, _Idle] = {}  # oldest first
        self._bytes = 0
        self._lock = threading.Lock()
        self._slots = threading.BoundedSemaphore(_AT_ONCE)

    def hold(self, exchange: Exchange, send: Send) -> None:
        """Takes the place of the conversation's earlier request."""
        row, intent = exchange.row, exchange.intent
        if not (intent and row and (usage := first_pass(row)) and row.arm == "keepwarm"):
            return
        if exchange.call.is_side_request:
            return
        model = intent.inputs.profile.model
        price = on_its_terms(refresh_usd(usage, model), row, model)
        with self._lock:
            self._drop(row.conversation)
            if not (price and usage.cached and row.lifetime and intent.inputs.request.can_be_refreshed):
                return
            break_even = on_its_terms(break_even_usd(usage, model, row.lifetime), row, model) or 0
            allowance = min(break_even, self._engine.settings.keep_alive_cap_usd)
            headers = {"anthropic-beta": ",".join(exchange.wire.betas)}
            call = replace(exchange.call, body=exchange.wire.body, headers=headers, refreshes=row)
            due = row.started + row.lifetime - LEAD_SECONDS
            self._idle[row.conversation] = _Idle(row, call, send, due, price, allowance)
            self._bytes += len(call.body)
            while self._bytes > MAX_HELD_BYTES:
                self._drop(next(iter(self._idle)))

    def _drop(self, conversation: str) -> None:
        if idle := self._idle.pop(conversation, None):
            self._bytes -= len(idle.call.body)

    def run(self, stop: threading.Event) -> None:
        while not stop.wait(1):
            self._start_due()

    def refresh_due(self) -> int:
        threads = self._start_due()
        for thread in threads:
            thread.join()
        return len(threads)

    def _start_due(self) -> list[threading.Thread]:
        now = self._engine.clock()
        with self._lock:
            due = [idle for idle in self._idle.values() if idle.due <= now]
        threads = []
        for idle in due:
            self._slots.acquire()
            deadline, idle.due = idle.due + LEAD_SECONDS, float("inf")
            threads.append(threading.Thread(target=self._refresh, args=(idle, deadline), daemon=True))
            threads[-1].start()
        return threads

    def _refresh(self, idle: _Idle, deadline: float) -> None:
        try:
            goes_on = self._worth_it(idle, deadline) and self._send(idle)
        except Exception as error:
            log.warning(
                "A keep-alive refresh failed (%s), so that conversation is left to expire.", type(error).__name__
            )
            goes_on = False
        finally:
            self._slots.release()
        with self._lock:
            if not goes_on and self._idle.get(idle.row.conversation) is idle:
                self._drop(idle.row.conversation)

    def _worth_it(self, idle: _Idle, deadline: float) -> bool:
        """Not once the entry has expired, nor if the conversation went on, here or on another replica."""
        if self._engine.clock() >= deadline or idle.price > idle.allowance:
            return False
        return self._engine.ledger.is_latest(idle.row)

    def _send(self, idle: _Idle) -> bool:
        row = run_blocking(self._engine, replace(idle.call, body=as_refresh(idle.call.body)), idle.send)[0].exchange.row
        if row is None:
            return False
        idle.allowance -= row.cost_usd or idle.price
        idle.due = row.started + row.lifetime - LEAD_SECONDS
        return bool(row.usage and row.usage.read and not row.usage.written)
