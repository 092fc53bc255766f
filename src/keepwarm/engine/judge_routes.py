"""The stage that learns which routes an upstream refuses, and which miss the cache there."""

import logging

from keepwarm.rewrite.recovery import on_trial
from keepwarm.rewrite.routes import PAUSE_SECONDS
from keepwarm.stage.services import Services
from keepwarm.stage.values import Exchange

log = logging.getLogger("keepwarm")
_IN_WORDS = {
    "tools": "mid-conversation tool changes",
    "text": "mid-conversation system messages",
    "effort": "mid-conversation changes of effort",
    "turn-scoped": "turn-scoped system messages",
    "markers": "keepwarm's cache markers",
    "defer": "deferred tools",
    "hour": "1-hour cache entries",
}


def judge_routes(services: Services, exchange: Exchange) -> Exchange:
    intent, row = exchange.intent, exchange.row
    # A token count has no row. It has refusals of its own, which say nothing about a route.
    if not (intent and intent.plan and row and exchange.reply.status < 300):
        return exchange
    plan, remedy, health, now = intent.plan, intent.remedy, services.health, services.clock()
    model, minutes = intent.inputs.profile.model_id, PAUSE_SECONDS // 60
    target = exchange.call.upstream, intent.owner.credential, model
    # An upstream may take a conversation's first request and still refuse its changes.
    occasion = target, intent.inputs.parent is None
    if remedy is None:
        health.accept(occasion, on_trial(intent.inputs, plan))
    elif remedy.blame != "none":
        refused = [*remedy.without]
        if remedy.blame == "suspect":
            refused = health.suspect(occasion, refused, intent.owner.user or row.conversation)
        health.reject(target, refused, now)
        for route in sorted(refused):
            log.warning(
                "The upstream rejects %s on %s, so keepwarm does without them for %d minutes on this account.",
                *(_IN_WORDS[route], model, minutes),
            )
    if exchange.hour_was_refused and "hour" not in intent.inputs.rejected:
        health.reject(target, ["hour"], now)
        log.warning(
            "The upstream does not honour 1-hour cache entries on %s, so keepwarm asks for none for %d minutes.",
            *(model, minutes),
        )
    for route in health.check(target, plan.carried, row.verified == "hit", now) if row.verified else ():
        log.warning(
            "Sending %s keeps missing the cache on %s, so new conversations do without them for %d minutes. "
            "Run `keepwarm doctor` for the settings that fit this upstream.",
            *(_IN_WORDS[route], model, minutes),
        )
    return exchange
