"""What the stages of one process share."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from keepwarm import tracing
from keepwarm.api.memo import Memo
from keepwarm.api.request import Reader
from keepwarm.cost.outlook import Outlook
from keepwarm.cost.peers import Group
from keepwarm.lineage.parents import upstream_secret
from keepwarm.policy.governor import Governor
from keepwarm.rewrite.declared_parts import compile_patterns
from keepwarm.rewrite.inputs import Options
from keepwarm.rewrite.routes import RouteHealth
from keepwarm.settings import Settings
from keepwarm.store import users
from keepwarm.store.database import Database
from keepwarm.store.histories import Histories
from keepwarm.store.ledger import Ledger
from keepwarm.store.spellings import Spellings
from keepwarm.store.sqlite import SQLite

_APPLICATIONS = 20_000  # whose habits are kept in memory
_CUT_VERDICTS = 100_000  # on whether one message is a shortening of another
_TOOLS_NOTED = 100_000
_DEFERRING_BYTES = 32 * 2**20
# These are set by AWS Lambda, Cloud Run and its functions, Azure Functions and Vercel.
_SERVERLESS_VARIABLES = ("AWS_LAMBDA_FUNCTION_NAME", "K_SERVICE", "FUNCTIONS_WORKER_RUNTIME", "VERCEL")


@dataclass(slots=True)
class Learnt:
    outlook: Outlook
    size: int  # of the sample
    at: float
    uses: int = 0
    peers: Mapping[Group, Outlook] = field(default_factory=dict)  # of an account


class Services:
    """Safe to share between threads."""

    def __init__(self, settings: Settings, database: Database, clock: Callable[[], float]) -> None:
        self.settings, self.clock = settings, clock
        self.ledger = Ledger(database)
        self.spellings, self.histories = Spellings(database), Histories(database)
        self.cut_verdicts: Memo[bool] = Memo(_CUT_VERDICTS)
        self.reader = Reader()
        self.tools_noted: Memo[float] = Memo(_TOOLS_NOTED)  # when the clue of each definition was last stored
        self.learnt: Memo[Learnt] = Memo(_APPLICATIONS)
        self.deferring: Memo[Any] = Memo(_DEFERRING_BYTES)  # what the defer stage would work out again and again
        self.refreshes_resume_at = 0.0  # once the day's cap on keep-alive has been reached
        self.health = RouteHealth()
        self.governor = Governor(database, settings)
        self.enforcing = self.governor.enforcing and not settings.observe  # No request may go upstream unchecked.
        self.options = Options(
            settings.instructions,
            compile_patterns(settings.volatile),
            settings.ttl,
            markers=settings.markers,
            workarounds=settings.workarounds,
            stale_thinking=settings.stale_thinking,
            store_is_fleeting=isinstance(database, SQLite) and any(map(os.environ.get, _SERVERLESS_VARIABLES)),
        )
        self.secret = secret = self.ledger.secret()
        self.secret_for = lru_cache(256)(lambda upstream: upstream_secret(secret, upstream))
        # `forget --user` needs each secret that a user was hashed with.
        self.note_upstream = lru_cache(256)(lambda secret: users.note_upstream(database, secret))
        self.exports_spans = tracing.is_asked_for() and tracing.is_installed()
