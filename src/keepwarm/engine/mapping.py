"""The stage that gives the planner the cache map of a request's account and model."""

from collections.abc import Iterable, Mapping

from msgspec import structs

from keepwarm.api.layout import as_sent
from keepwarm.api.markers import sent_markers
from keepwarm.cost.cache_map import Entry, World
from keepwarm.rewrite.state import State
from keepwarm.stage.services import Services
from keepwarm.stage.values import Intent
from keepwarm.store.ledger import Ledger
from keepwarm.store.prefixes import Prefixes


class _Map:
    def __init__(self, prefixes: Prefixes, ledger: Ledger) -> None:
        self._prefixes, self._ledger = prefixes, ledger

    def find(self, keys: Iterable[int], /) -> Mapping[int, Entry]:
        return self._prefixes.find(keys)

    def state_of(self, request: int, /) -> State | None:
        return self._ledger.state_of(request)


def open_map(services: Services, intent: Intent) -> Intent:
    inputs = intent.inputs
    if inputs.purpose != "messages" or inputs.request.thread:
        return intent
    account = b"%d %b" % (intent.owner.credential, inputs.profile.model_id.encode(errors="replace"))
    prefixes = Prefixes(services.ledger.database, intent.owner.secret, account)
    world: World = "wire" if intent.arm == "keepwarm" else "tried"
    direct = as_sent(intent.as_sent, inputs.profile)
    inputs = structs.replace(inputs, cache=_Map(prefixes, services.ledger), world=world, direct=direct)
    return structs.replace(intent, inputs=inputs, prefixes=prefixes, sent_markers=sent_markers(intent.as_sent))
