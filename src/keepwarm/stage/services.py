"""What the stages of one process share."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from keepwarm import tracing
from keepwarm.api.memo import Memo
from keepwarm.api.request import Reader
from keepwarm.lineage.parents import upstream_secret
from keepwarm.policy.governor import Governor
from keepwarm.rewrite.declared_parts import compile_patterns
from keepwarm.rewrite.inputs import Options
from keepwarm.rewrite.routes import RouteHealth
from keepwarm.settings import Settings
from keepwarm.stage.learning import Learning
from keepwarm.store import users
from keepwarm.store.base import Database
from keepwarm.store.histories import Histories
from keepwarm.store.ledger import Ledger
from keepwarm.store.spellings import Spellings

_TRIM_VERDICTS = 100_000  # on whether one message is a shortening of another
_TOOLS_NOTED = 100_000
_DEFERRING_BYTES = 32 * 2**20


@dataclass
class DailyCap:
    resumes_at: float = 0  # when keep-alive may spend again, once it has reached the day's cap


class Services:
    """Safe to share between threads. A shallow copy can take other settings, and shares the store and the caches."""

    def __init__(self, settings: Settings, database: Database, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.ledger = Ledger(database)
        self.spellings, self.histories = Spellings(database), Histories(database)
        self.trim_verdicts: Memo[bool] = Memo(_TRIM_VERDICTS)
        self.reader = Reader()
        self.tools_noted: Memo[float] = Memo(_TOOLS_NOTED)  # when the clue of each definition was last stored
        self.learning = Learning(database)
        self.deferring: Memo[Any] = Memo(_DEFERRING_BYTES)  # what the defer stage would work out again and again
        self.health = RouteHealth()
        self._take_settings(settings)
        # Nothing that is hashed without a store is kept, so any secret will do then.
        self.secret = secret = secrets.token_bytes(32) if database.is_absent else self.ledger.secret()
        self.secret_for = lru_cache(256)(lambda upstream: upstream_secret(secret, upstream))
        # The commands that look for a user or a call need each secret that one was hashed with.
        self.note_upstream = lru_cache(256)(lambda secret: users.note_upstream(database, secret))
        self.exports_spans = tracing.is_asked_for() and tracing.is_installed()

    def _take_settings(self, settings: Settings) -> None:
        self.governor, self.daily_cap = Governor(self.ledger.database, settings), DailyCap()
        self.applies_rulings = False
        self._narrow_to(settings)

    def _narrow_to(self, settings: Settings) -> None:
        """Take the settings that can differ by request."""
        self.settings = settings
        # A caller may choose its own label, so an application's `observe` lifts no policy that holds for the others.
        self.applies_rulings |= not settings.observe
        self.enforcing = self.governor.enforcing and self.applies_rulings  # No request may go upstream unchecked.
        self.options = Options(
            settings.instructions,
            compile_patterns(settings.volatile),
            settings.ttl,
            markers=settings.markers,
            workarounds=settings.workarounds,
            stale_thinking=settings.stale_thinking,
            reversible=settings.reversible,
        )
