"""What keepwarm would have done with logged requests: the real engine, on a temporary store and the log's clock."""

from contextlib import suppress

from msgspec import Struct, structs

from keepwarm.analysis.explain.prompts import MALFORMED, View
from keepwarm.analysis.rehearsal import Past, Rehearsal
from keepwarm.api.cache import PromptCache
from keepwarm.api.codec import decode
from keepwarm.api.prompt import render
from keepwarm.api.usage import Usage
from keepwarm.engine import Exchange, Whole, Wire
from keepwarm.engine.services import Services
from keepwarm.settings import Settings
from keepwarm.store.database import Database


class Outcome(Struct, frozen=True):
    usage: Usage  # emulated
    parent: int | None = None  # the index of the request that the engine took it to follow
    turn: int = -1  # the assistant turn that echoes that request
    rebase: str = ""  # the reason, if it could not carry a change


class Comparison:
    """Calls to different upstreams share no state, even in one store."""

    def __init__(self, settings: Settings, store: Database) -> None:
        ungoverned = structs.replace(settings, policy={})
        ungoverned.profiles = settings.profiles
        self._rehearsal = Rehearsal(ungoverned, store, first=[self._as_emulated])
        self._cache, self._usage = PromptCache(), Usage()
        self._indexes: dict[int | None, int] = {}

    def send(self, index: int, past: Past, view: View) -> Outcome:
        call, now = past.call, past.started
        if view.body.get("thread"):  # The server holds it, so keepwarm passes it on.
            return Outcome(self._cache.bill(view.prompt, now))

        def upstream(wire: Wire) -> Whole:
            prompt = view.prompt
            if wire != (call.body, call.betas):
                with suppress(*MALFORMED):
                    prompt = render(decode(wire.body), wire.betas, view.profile)
            self._usage = self._cache.bill(prompt, now)
            return Whole.recorded(200, past.reply)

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
