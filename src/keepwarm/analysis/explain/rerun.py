"""What keepwarm would have done with logged requests: the real engine, on a temporary store and the log's clock."""

from contextlib import suppress

from msgspec import Struct, structs

from keepwarm.analysis.explain.logs import Logged
from keepwarm.analysis.explain.prompts import MALFORMED, View
from keepwarm.analysis.rehearsal import Rehearsal
from keepwarm.api.cache import PromptCache
from keepwarm.api.codec import decode
from keepwarm.api.prompt import render
from keepwarm.api.usage import Usage
from keepwarm.engine import Call, Exchange, Whole, Wire
from keepwarm.engine.services import Services
from keepwarm.settings import Settings
from keepwarm.store.database import Database


class Outcome(Struct, frozen=True):
    usage: Usage  # emulated
    parent: int | None = None  # the index of the request that the engine took it to follow
    turn: int = -1  # the assistant turn that echoes that request
    rebase: str = ""  # the reason, if it could not carry a change


class Comparison:
    """Runs with different names share no state, even in one store."""

    def __init__(self, name: str, settings: Settings, store: Database) -> None:
        ungoverned = structs.replace(settings, policy={})
        ungoverned.profiles = settings.profiles
        self._name, self._rehearsal = name, Rehearsal(ungoverned, store, first=[self._as_emulated])
        self._cache, self._usage = PromptCache(), Usage()
        self._indexes: dict[int | None, int] = {}

    def send(self, index: int, logged: Logged, view: View, now: float, reply: bytes) -> Outcome:
        """`reply` is a message as JSON or as server-sent events, or empty if none is known."""
        if view.body.get("thread"):  # The server holds it, so keepwarm passes it on.
            return Outcome(self._cache.bill(view.prompt, now))
        call = Call(logged.body, logged.headers, self._name, view.profile.platform_name, model=logged.model)

        def upstream(wire: Wire) -> Whole:
            prompt = view.prompt
            if wire != (logged.body, call.betas):
                with suppress(*MALFORMED):
                    prompt = render(decode(wire.body), wire.betas, view.profile)
            self._usage = self._cache.bill(prompt, now)
            return Whole.recorded(200, reply)

        exchange = self._rehearsal.send(call, now, upstream)
        if not (exchange.intent and exchange.row):
            return Outcome(self._usage)
        self._indexes[exchange.row.id] = index
        parent, found = self._indexes.get(exchange.row.parent), exchange.intent.inputs.parent
        rebase = exchange.reason if exchange.action == "rebased" else ""
        return (
            Outcome(self._usage, parent, found.echo, rebase) if found and parent is not None else Outcome(self._usage)
        )

    def _as_emulated(self, services: Services, exchange: Exchange) -> Exchange:
        """The logged `usage` is that of the request as it was sent then."""
        return structs.replace(exchange, reply=structs.replace(exchange.reply, usage=self._usage.as_reported()))
