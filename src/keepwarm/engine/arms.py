"""Whether keepwarm acts on a request, holds it out of a pilot, or only observes it."""

from random import random

from keepwarm.lineage.parents import Match
from keepwarm.settings import Settings
from keepwarm.stage.call import Call
from keepwarm.store.ledger import Arm


def choose_arm(settings: Settings, call: Call, match: Match | None) -> Arm:
    if match and _must_be_finished(match):
        return "keepwarm"
    if is_only_observed(settings, call):
        return "observe"
    if match and match.kinship != "stranger":
        is_held_out = match.candidate.arm == "holdout"
    else:
        is_held_out = random() * 100 < settings.holdout
    return "holdout" if is_held_out else "keepwarm"


def is_only_observed(settings: Settings, call: Call) -> bool:
    """The upstream may refuse a subscription's request that a gateway has changed, or bill it on top of the plan."""
    return settings.observe or call.is_on_a_subscription


def _must_be_finished(match: Match) -> bool:
    """Its thinking is signed over what keepwarm sent, so the client's own request would be refused.

    That is so under a new credential too. What it may then inherit is for the planner to say.
    """
    parent = match.candidate
    continues_it = (match.kinship == "conversation" or not match.is_a_guess) and not match.bypassed
    return continues_it and parent.arm == "keepwarm" and parent.trace.altered
