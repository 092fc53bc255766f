"""The stages of `history = "patient"`: put back what the client has trimmed, and store what it may trim next."""

from collections.abc import Callable
from functools import partial

from msgspec import Raw, structs

from keepwarm.api.errors import Complaint
from keepwarm.api.request import Request
from keepwarm.api.trims import common_start, without_markers
from keepwarm.api.writing import with_messages
from keepwarm.errors import StoreBusy, StoreError
from keepwarm.features.patient import patience
from keepwarm.features.patient.patience import CHOSEN, digest_of, key_of
from keepwarm.rewrite.state import Change, Kept, Parent
from keepwarm.stage.read import with_body
from keepwarm.stage.services import Services
from keepwarm.stage.values import Exchange, Intent, Patience
from keepwarm.store.histories import SWEEP_EVERY_SECONDS

_GRACE_SECONDS = 15  # for a request that is under way, and for replicas whose clocks differ


def hold_back_trims(services: Services, intent: Intent) -> Intent:
    if services.settings.history != "patient" or intent.inputs.profile.platform.takes_only_markers:
        return intent
    inputs, parent = intent.inputs, intent.inputs.parent
    # A thread does this on time, unless the process was frozen or the clock was moved.
    if abs(inputs.now - services.histories.swept_at) > 2 * SWEEP_EVERY_SECONDS:
        services.histories.sweep(inputs.now, in_a_request=True)
    if intent.call.flushes and parent and parent.kinship == "conversation":
        # It goes now, so that nothing can put it back even if this request fails.
        services.histories.erase(intent.conversation)
    if intent.arm != "keepwarm" or inputs.purpose != "messages" or inputs.request.thread:
        return intent
    keys = [*map(key_of, inputs.request.messages[: inputs.request.end])]
    if parent is None or parent.kinship != "conversation" or not parent.turn.trace.kept.count:
        return _kept(intent, keys, [])
    kept, seen = parent.turn.trace.kept, min(inputs.request.turn_start(parent.echo), len(keys))
    stored = services.histories.keys(intent.conversation)
    if digest_of(keys[:seen]) == kept.digest:
        return _kept(intent, keys, stored)
    outcome = _put_back(services, intent, parent, keys[:seen], stored)
    return _kept(outcome, keys, stored) if outcome.patience is None else outcome


def _put_back(services: Services, intent: Intent, parent: Parent, keys: list[bytes], stored: list[bytes]) -> Intent:
    """`keys` are of the messages before the parent's reply, which the client has edited."""
    own, count, seen = intent.inputs.request, parent.turn.trace.kept.count, len(keys)
    if intent.call.flushes:
        return _trim(intent, "keepwarm-flush asked for it", is_ours=False)
    if not patience.is_proven(parent, names_user=bool(intent.owner.user)):
        return _trim(intent, "no earlier request is proven to be this user's", is_ours=False)
    if own.compacted_at >= seen or own.asks_for_compaction:
        return _trim(intent, "the history is being compacted")
    if patience.is_cold(parent) and not own.repeat_token:
        return _trim(intent, "the cache has expired")
    if intent.trim_because:
        return _trim(intent, intent.trim_because)
    patient = _with_the_parents_messages(services, intent, parent, keys, stored)
    if patient is None:
        return _trim(intent, "the earlier text is no longer stored")
    comparison = patience.Comparison(patient.inputs.request, count, own, seen, partial(_verdict, services, intent))
    if not comparison.has_only_trims():
        return _trim(intent, "an edit is more than a removal or a shortening", is_ours=False)
    if starts := comparison.trim_input():
        sources = [*_sources(patient.inputs.request, 0, starts[0]), *_sources(own, starts[1], len(own.messages))]
        patient = with_body(services, intent, with_messages(own, sources))
    request = patient.inputs.request
    patient_keys = [*map(key_of, request.messages[: request.end])]
    if patient_keys == [*map(key_of, own.messages[: own.end])]:
        return _trim(intent, "only its last turn was trimmed")
    sizes = patience.measure(intent.inputs, request, seen)
    if why := patience.why_trim(intent.inputs, parent, sizes):
        return _trim(intent, why)

    moved = structs.replace(parent, echo=parent.echo + len(request.messages) - len(own.messages))
    note = Change("history_held", "applied", detail=f"put back about {sizes.held:,} tokens that the client trimmed")
    inputs = structs.replace(patient.inputs, parent=moved, governed=True)
    patient = structs.replace(patient, inputs=inputs, notes=(*intent.notes, note))
    return _kept(patient, patient_keys, stored, intent, patience.holding_cost(inputs, parent, sizes))


def _with_the_parents_messages(
    services: Services, intent: Intent, parent: Parent, keys: list[bytes], stored: list[bytes]
) -> Intent | None:
    """A message that the client still sends is taken from its request, with its markers."""
    own, kept = intent.inputs.request, parent.turn.trace.kept
    stored = stored[: kept.count]
    if digest_of(stored) != kept.digest:
        return None
    # A message may be repeated word for word, so each of the client's stands in once, from the end.
    places: dict[bytes, list[int]] = {}
    for index, key in enumerate(keys):
        places.setdefault(key, []).append(index)
    sent = {at: own.history[places[key].pop()] for at, key in reversed([*enumerate(stored)]) if places.get(key)}
    missing = [at for at in range(kept.count) if at not in sent]
    found = services.histories.sources(intent.conversation, missing[0], missing[-1]) if missing else {}
    if not found.keys() >= set(missing):
        return None
    sources = [sent[at] if at in sent else Raw(found[at]) for at in range(kept.count)]
    patient = with_body(services, intent, with_messages(own, sources + _sources(own, len(keys), len(own.messages))))
    # Another request of the conversation may have replaced the text between the two reads.
    return patient if [*map(key_of, patient.inputs.request.messages[: kept.count])] == stored else None


def _sources(request: Request, start: int, end: int) -> list[Raw]:
    return [request.history[index] for index in range(start, end)]


def _verdict(services: Services, intent: Intent, key: bytes, judge: Callable[[], bool]) -> bool:
    known = services.trim_verdicts.get((intent.conversation, key))
    return services.trim_verdicts.put((intent.conversation, key), judge(), 1) if known is None else known


def _trim(intent: Intent, why: str, *, is_ours: bool = True) -> Intent:
    """Where keepwarm chose the moment, the thinking that the trim makes stale is keepwarm's to recover."""
    note = Change(
        "history_cut", "applied", CHOSEN if is_ours else "", detail=f"the client's edits were applied, because {why}"
    )
    inputs = structs.replace(intent.inputs, governed=intent.inputs.governed or is_ours)
    return structs.replace(intent, inputs=inputs, notes=(*intent.notes, note))


def _kept(
    intent: Intent, keys: list[bytes], stored: list[bytes], unheld: Intent | None = None, cost: float = 0
) -> Intent:
    request, start = intent.inputs.request, common_start(keys, stored)
    new = [
        (keys[index], bytes(without_markers(request.history[index], request.messages[index])))
        for index in range(start, len(keys))
    ]
    own = unheld.inputs.request if unheld else None
    kept = Kept(len(keys), digest_of(keys), cost, own.prefix(own.end) if own else 0)
    inputs = structs.replace(intent.inputs, kept=kept)
    return structs.replace(intent, inputs=inputs, patience=Patience(start, new, unheld))


def keep_history(services: Services, intent: Intent) -> Intent:
    """It follows `plan`, which says how long the cache will last."""
    if intent.patience and intent.plan and not intent.inputs.side_request and not second_thoughts(intent):
        expires = _expiry(intent.inputs.now, intent.plan.turn.trace.lifetime)
        services.histories.keep(intent.conversation, intent.patience.start, intent.patience.new, expires)
    return intent


def prolong_history(services: Services, exchange: Exchange) -> Exchange:
    """The text lasts as long as the cache that keep-alive has renewed."""
    row = exchange.row
    if services.settings.history == "patient" and row and row.kind == "refresh" and row.parent and row.read_tokens:
        try:
            services.histories.prolong(row.conversation, _expiry(row.started, row.lifetime))
        except StoreBusy:
            raise
        except StoreError:
            pass  # The next request makes its trims, which costs one miss.
    return exchange


def _expiry(now: float, cache_lifetime: int) -> float:
    return now + patience.text_lifetime(cache_lifetime) + _GRACE_SECONDS


def second_thoughts(intent: Intent, complaint: Complaint | None = None) -> Intent | None:
    """The intent to give `hold_back_trims` again, if its plan or the upstream's refusal speaks against holding back."""
    if not (intent.patience and intent.patience.unheld and intent.plan) or intent.inputs.request.repeat_token:
        return None
    if complaint is None:
        why = patience.why_useless(intent.plan)
    else:
        why = None if complaint.about_a_parameter else "the upstream refused the longer request"
    return structs.replace(intent.patience.unheld, trim_because=why) if why else None
