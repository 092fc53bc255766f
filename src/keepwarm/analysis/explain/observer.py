"""Logged requests, as a gateway under `observe` would have seen them. So a log is priced just as a ledger is."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from msgspec import structs

from keepwarm.analysis.rehearsal import Past, Rehearsal, changed
from keepwarm.api.cache import Found, PromptCache
from keepwarm.api.prompt import Prompt
from keepwarm.api.usage import Usage
from keepwarm.engine import Exchange, Whole
from keepwarm.settings import Settings
from keepwarm.stage.services import Services
from keepwarm.store.base import Database

# A log does not say when a response began. None begins sooner than the first of these, and few later than the second.
_SOONEST_SECONDS, _LATEST_SECONDS = 0.5, 30


class Observer:
    """Calls to different upstreams share no state, even in one store."""

    def __init__(self, settings: Settings, store: Database) -> None:
        observing = changed(settings, observe=True, keep_alive=False, policy={})
        self._rehearsal = Rehearsal(observing, store, first=[self._as_logged])
        self.ledger = self._rehearsal.engine.ledger
        self._cache = PromptCache()
        self._unwritten: list[tuple[Prompt, Found, float]] = []

    def emulate(self, prompt: Prompt, now: float, *, may_overlap: bool) -> Usage:
        """What the API would bill. A request that `may_overlap` others cannot read what they start to write with it."""
        while self._unwritten and not (may_overlap and now - self._unwritten[0][2] < _SOONEST_SECONDS):
            self._cache.write(*self._unwritten.pop(0))
        found = self._cache.read(prompt, now)
        self._unwritten.append((prompt, found, now))
        return PromptCache().write(prompt, found, now)

    def see(self, past: Past, usage: Mapping[str, Any]) -> Exchange:
        self._usage = usage
        # The engine empties the call that it gets.
        return self._rehearsal.send(replace(past.call), past.started, lambda wire: Whole.recorded(200, past.reply))

    def _as_logged(self, services: Services, exchange: Exchange) -> Exchange:
        row = exchange.row and structs.replace(exchange.row, first_token_ms=1000 * _LATEST_SECONDS)
        return structs.replace(exchange, row=row, reply=structs.replace(exchange.reply, usage=self._usage))
