"""What keepwarm would have done with logged requests: the real engine, on a temporary store and the log's clock."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct, structs

from keepwarm.analysis.explain.logs import Logged
from keepwarm.analysis.explain.prompts import MALFORMED, View
from keepwarm.api.cache import PromptCache
from keepwarm.api.codec import decode, encode
from keepwarm.api.prompt import render
from keepwarm.api.usage import Usage
from keepwarm.engine import Call, Engine
from keepwarm.engine.exchange import Reconciled
from keepwarm.settings import Settings
from keepwarm.store.database import Database
from keepwarm.store.sqlite import SQLite


class Outcome(Struct, frozen=True):
    usage: Usage  # emulated
    parent: int | None = None  # the index of the request that the engine took it to follow
    turn: int = -1  # the assistant turn that echoes that request
    rebase: str = ""  # the reason, if it could not carry a change


class _Scratch(SQLite):
    def flush(self) -> None:
        """Nothing here has to outlive a power cut."""


@contextmanager
def temporary_store() -> Iterator[Database]:
    with (
        TemporaryDirectory(prefix="keepwarm-") as folder,
        closing(_Scratch(Path(folder, "state.db"))) as store,
    ):
        store.migrate()
        yield store


class Rerun:
    """Runs with different names share no state, even in one store."""

    def __init__(self, name: str, settings: Settings, store: Database) -> None:
        self._name, self._now = name, 0.0
        plain = structs.replace(settings, observe=False, holdout=0, record=False, keep_alive=False, policy={})
        plain.profiles = settings.profiles
        self._pipeline = Engine(plain, store, lambda: self._now)
        self._cache = PromptCache()
        self._indexes: dict[int | None, int] = {}

    def send(self, index: int, logged: Logged, view: View, now: float, reply: bytes) -> Outcome:
        """`reply` is a message as JSON or as server-sent events, or empty if none is known."""
        self._now = now
        if view.body.get("thread"):  # the server holds it, so keepwarm passes it on
            return Outcome(self._cache.bill(view.prompt, now))
        call = Call(logged.body, logged.headers, self._name, view.profile.platform_name, model=logged.model)
        exchange = self._pipeline.open(call)
        prompt = view.prompt
        if (exchange.body, exchange.betas) != (call.body, call.betas):
            with suppress(*MALFORMED):
                prompt = render(decode(exchange.body), exchange.betas, view.profile)
        usage = self._cache.bill(prompt, now)
        billed = {
            "input_tokens": usage.input,
            "cache_read_input_tokens": usage.read,
            "cache_creation_input_tokens": usage.written,
            "cache_creation": {"ephemeral_1h_input_tokens": usage.write_1h},
        }
        exchange.status = 200
        if reply.lstrip().startswith(b"{"):
            exchange.see_body(reply)
        else:
            exchange.see_chunk(reply + b"\n")
        exchange.see_chunk(b"data:%b\n" % encode({"type": "message_delta", "delta": {}, "usage": billed}))
        exchange.finish()
        if not (isinstance(exchange, Reconciled) and exchange.row):
            return Outcome(usage)
        self._indexes[exchange.row.id] = index
        parent, found = self._indexes.get(exchange.row.parent), exchange.inputs.parent
        rebase = exchange.reason if exchange.action == "rebased" else ""
        return Outcome(usage, parent, found.echo, rebase) if found and parent is not None else Outcome(usage)
