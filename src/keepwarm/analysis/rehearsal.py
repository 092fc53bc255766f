"""Putting past requests through the real engine again, on a store of their own and at their own times."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import structs

from keepwarm.api.profiles import Profile
from keepwarm.api.request import Request
from keepwarm.engine import Call, Engine, Exchange, run_blocking
from keepwarm.engine.log import log_exchange
from keepwarm.engine.stages import AFTER_THE_REPLY, BEFORE_SENDING, After, Before
from keepwarm.engine.transport import Send
from keepwarm.settings import Settings
from keepwarm.store.database import Database
from keepwarm.store.sqlite import SQLite


@dataclass(slots=True, eq=False)
class Past:
    """A request that was answered, with all that it takes to send it again."""

    call: Call
    request: Request
    profile: Profile
    started: float
    reply: bytes  # a message as JSON or as server-sent events, or empty if none is known
    parent: "Past | None" = None
    tokens: int = 0  # of its prompt, as billed
    labels: dict[str, str] | None = None


class _Scratch(SQLite):
    def flush(self) -> None:
        """Nothing here has to outlive a power cut."""


@contextmanager
def temporary_store() -> Iterator[Database]:
    with TemporaryDirectory(prefix="keepwarm-") as folder, closing(_Scratch(Path(folder, "state.db"))) as store:
        store.migrate()
        yield store


class Rehearsal:
    def __init__(
        self,
        settings: Settings,
        store: Database,
        before: Sequence[Before] = BEFORE_SENDING,
        first: Sequence[After] = (),
    ) -> None:
        """`first` are stages that see each reply before it is accounted for."""
        live = structs.replace(settings, observe=False, holdout=0, record=False, keep_alive=False)
        live.profiles, self._now = settings.profiles, 0.0
        after = [*first, *(stage for stage in AFTER_THE_REPLY if stage is not log_exchange)]
        self.engine = Engine(live, store, lambda: self._now, before, after)

    def send(self, call: Call, now: float, upstream: Send) -> Exchange:
        self._now = now
        return run_blocking(self.engine, call, upstream)[0].exchange
