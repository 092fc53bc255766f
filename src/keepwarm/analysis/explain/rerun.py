"""What keepwarm would have done with logged requests: the real engine, on a temporary store and the log's clock."""

from msgspec import Struct

from keepwarm.analysis.explain.prompts import View
from keepwarm.analysis.rehearsal import BilledRehearsal, Past
from keepwarm.api.usage import Usage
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
        self._rehearsal = BilledRehearsal(settings, store)
        self._indexes: dict[int | None, int] = {}

    def send(self, index: int, past: Past, view: View) -> Outcome:
        if view.body.get("thread"):  # The server holds it, so keepwarm passes it on.
            return Outcome(self._rehearsal.cache.bill(view.prompt, past.started))
        exchange, usage = self._rehearsal.send_again(past, as_sent=view.prompt)
        if not (exchange.intent and exchange.row):
            return Outcome(usage)
        self._indexes[exchange.row.id] = index
        parent, found = self._indexes.get(exchange.row.parent), exchange.intent.inputs.parent
        rebase = exchange.reason if exchange.action == "rebased" else ""
        return Outcome(usage, parent, found.echo, rebase) if found and parent is not None else Outcome(usage)
