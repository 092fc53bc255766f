"""The stage that finds a request's parent, and with it the conversation and its arm of the pilot."""

from math import inf

from msgspec import structs

from keepwarm.api.tools import Tool
from keepwarm.engine.arms import choose_arm
from keepwarm.lineage.as_the_client_sent import AsTheClientSent
from keepwarm.lineage.handover import first_had, personal_tools, tool_clue
from keepwarm.lineage.parents import Clue, find_parent, keeps_text
from keepwarm.rewrite.state import Parent, Unnamed
from keepwarm.stage.services import Services
from keepwarm.stage.values import Intent

_RECENT_HEAD_SECONDS = 3600
_NOTED_SECONDS = 3600


def identify(services: Services, intent: Intent) -> Intent:
    inputs, owner = intent.inputs, intent.owner
    cannot_name_its_user = inputs.purpose == "count" and not owner.user
    index = AsTheClientSent(services.ledger)
    is_patient = services.settings.history == "patient"
    found = find_parent(
        inputs.request, owner, index, inputs.now, any_user=cannot_name_its_user, expects_trims=is_patient
    )
    match = index.as_stored(found)
    if found is None or match is None:
        inputs = structs.replace(inputs, recent_head=_recent_head(services, intent))
        return structs.replace(intent, inputs=inputs, arm=choose_arm(services.settings, intent.call, None))
    candidate = match.candidate
    arm = choose_arm(services.settings, intent.call, match)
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
        is_a_guess=match.is_a_guess,
    )
    if not owner.user:
        withdraws_text = not keeps_text(inputs.request, found.candidate, index.turn(found.candidate), inputs.now)
        personal = personal_tools(inputs.request, parent, owner, services.ledger.with_variants)
        parent = structs.replace(parent, unnamed=Unnamed(withdraws_text, personal))
    conversation = candidate.conversation if match.kinship == "conversation" else intent.conversation
    inputs = structs.replace(inputs, parent=parent)
    return structs.replace(intent, inputs=inputs, match=match, conversation=conversation, arm=arm)


def new_tool_clues(services: Services, intent: Intent) -> list[Clue]:
    """What to store of the tools that this conversation has for the first time, less what was stored lately.

    So a set of tools that is already known adds no rows. A clue goes with its request, so each is stored again hourly.
    """
    parent, request = intent.inputs.parent, intent.as_sent
    before = parent.turn if parent and parent.kinship == "conversation" else None
    if before and intent.plan and intent.plan.turn.declared is before.declared:
        return []
    clues = [tool_clue(intent.owner, tool) for tool in first_had(request, before)]
    now = intent.inputs.now
    return [clue for clue in clues if now - (services.tools_noted.get(clue) or -inf) >= _NOTED_SECONDS]


def _recent_head(services: Services, intent: Intent) -> tuple[Tool, ...]:
    """The request's own tools, in the order that another conversation of this owner has cached."""
    request, ledger = intent.inputs.request, services.ledger
    for candidate in ledger.with_clue(intent.owner.head(request), 0)[:1] if request.tools.loaded else ():
        if intent.inputs.now - candidate.warm_at < _RECENT_HEAD_SECONDS:
            head = tuple(tool for tool in ledger.turn(candidate).state.tools if not tool.deferred)
            if {tool.digest for tool in head} == {tool.digest for tool in request.tools.loaded}:
                return tuple(request.tools.by_name[tool.name] for tool in head)
    return ()
