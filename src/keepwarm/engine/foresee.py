"""The stage that tells the planner what this application usually does. Replicas share it through the ledger."""

from msgspec import structs

from keepwarm.api.limits import LIFETIME_SECONDS
from keepwarm.engine.services import Learnt, Services
from keepwarm.engine.values import Intent
from keepwarm.planner.outlook import outlook_of
from keepwarm.store import visits

_OWN_EVIDENCE = 20  # requests. An application that is known only by its head has its account's habits until then.
_STALE_AFTER_SHARE = 8  # A sample is read again once an eighth as many requests have passed as it holds.


def foresee(services: Services, intent: Intent) -> Intent:
    if intent.inputs.purpose != "messages":
        return intent
    learnt = _learnt(services, "app", intent.inputs.app, intent.inputs.now)
    if learnt.size < _OWN_EVIDENCE and "app" not in intent.labels:
        learnt = _learnt(services, "credential", intent.owner.credential, intent.inputs.now)
    return structs.replace(intent, inputs=structs.replace(intent.inputs, outlook=learnt.outlook))


def _learnt(services: Services, by: visits.Whose, whose: int, now: float) -> Learnt:
    learnt = services.learnt.get((by, whose))
    if learnt is None or learnt.uses * _STALE_AFTER_SHARE >= learnt.size or now - learnt.at > LIFETIME_SECONDS["5m"]:
        sample = visits.sample(services.ledger.database, by, whose, now)
        learnt = services.learnt.put((by, whose), Learnt(outlook_of(sample, now), len(sample), now), 1)
    learnt.uses += 1
    return learnt
