"""The stage that finds a request's parent, and with it the conversation and its arm of the pilot."""

from random import random

from msgspec import structs

from keepwarm.api.tools import Tool
from keepwarm.lineage.as_the_client_sent import AsTheClientSent
from keepwarm.lineage.parents import find_parent
from keepwarm.rewrite.state import Parent
from keepwarm.settings import Settings
from keepwarm.stage.services import Services
from keepwarm.stage.values import Intent
from keepwarm.store.ledger import Arm

_RECENT_HEAD_SECONDS = 3600


def identify(services: Services, intent: Intent) -> Intent:
    inputs, owner = intent.inputs, intent.owner
    cannot_name_its_user = inputs.purpose == "count" and not owner.user
    index = AsTheClientSent(services.ledger)
    match = index.as_stored(find_parent(inputs.request, owner, index, inputs.now, any_user=cannot_name_its_user))
    if match is None:
        inputs = structs.replace(inputs, recent_head=_recent_head(services, intent))
        return structs.replace(intent, inputs=inputs, arm=_arm(services.settings, None))
    candidate = match.candidate
    arm = _arm(services.settings, None if match.kinship == "stranger" else candidate.arm)
    changed_arms = (candidate.arm == "keepwarm") != (arm == "keepwarm")
    parent = Parent(
        services.ledger.turn(candidate),
        match.echo,
        match.trusted,
        bypassed=match.bypassed or changed_arms,
        age=inputs.now - candidate.warm_at,
        usage=candidate.usage,
        kinship=match.kinship,
        proof=match.proof,
    )
    conversation = candidate.conversation if match.kinship == "conversation" else intent.conversation
    inputs = structs.replace(inputs, parent=parent)
    return structs.replace(intent, inputs=inputs, match=match, conversation=conversation, arm=arm)


def _arm(settings: Settings, inherited: str | None) -> Arm:
    if settings.observe:
        return "observe"
    held_out = inherited == "holdout" if inherited else random() * 100 < settings.holdout
    return "holdout" if held_out else "keepwarm"


def _recent_head(services: Services, intent: Intent) -> tuple[Tool, ...]:
    """The same tools, in the order and spelling that another conversation of this owner has cached."""
    request, ledger = intent.inputs.request, services.ledger
    for candidate in ledger.with_clue(intent.owner.head(request), 0)[:1] if request.tools.loaded else ():
        if intent.inputs.now - candidate.warm_at < _RECENT_HEAD_SECONDS:
            head = tuple(tool for tool in ledger.turn(candidate).state.tools if not tool.deferred)
            if {tool.digest for tool in head} == {tool.digest for tool in request.tools.loaded}:
                return head
    return ()
