"""The stages that ask what an application has been seen to do, and add what this request showed."""

from collections import defaultdict

from msgspec import structs

from keepwarm.cost.counts import Answered, Dropped, Event, Returned, Sent
from keepwarm.stage.services import Services
from keepwarm.stage.values import Exchange, Intent


def foresee(services: Services, intent: Intent) -> Intent:
    inputs = intent.inputs
    counts = services.learning.counts(inputs.app, inputs.now)
    # A tool loop sends its replies back whole, so it will most likely send thinking back as soon as it gets some.
    expects_thinking = inputs.request.asks_for_thinking or (inputs.request.thinks and counts.runs_tool_loops)
    if counts.leaves_thinking_behind(inputs.now, expects_thinking=expects_thinking):
        return structs.replace(intent, inputs=structs.replace(inputs, leaves_thinking_behind=True))
    return intent


def events_of(exchange: Exchange) -> dict[int, list[Event]]:
    """What an answered request adds to the counts of each application, and of its account."""
    intent = exchange.intent
    if not (intent and intent.decision and intent.prefixes and exchange.reply.usage):
        return {}
    inputs, sighting = intent.inputs, intent.decision.recall.sighting
    by_app = defaultdict[int, list[Event]](list)
    for app, lesson in intent.decision.recall.lessons:
        # A history that the server has edited comes again in vain.
        is_lost = exchange.cleared.moves and isinstance(lesson, Returned) and not lesson.kind.in_head
        by_app[app].append(Dropped(lesson.kind, lesson.at, lesson.tokens) if is_lost else lesson)
    own = by_app[inputs.app]
    for stretch in sighting.stretches:
        tokens = round(sighting.real_tokens(stretch))
        own.append(Sent(stretch.kind, sighting.at, tokens))
        if exchange.later_passes_gained > 0:  # The server sent it again by itself.
            own.append(Returned(stretch.kind, sighting.at, tokens, 0))
    # A request that asks for thinking may get some at any time, even if this reply had none.
    request = inputs.request
    may_think = exchange.reply.has_thinking or request.asks_for_thinking
    has_results = bool(request.messages[request.end - 1].results)
    own.append(Answered(inputs.now, may_think, request.replays_thinking(), exchange.later_passes_gained, has_results))
    return by_app | {intent.owner.credential: [event for events in by_app.values() for event in events]}
