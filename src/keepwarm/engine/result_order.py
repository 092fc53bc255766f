"""The stage that sends the results of parallel tool calls in their first order, whichever they come back in.

Each result names its call, so their order means nothing. But the cache minds it, and thinking is signed over it.
"""

from msgspec import structs

from keepwarm.api.messages import Message
from keepwarm.api.spelling import order_of_results, with_results_in_order
from keepwarm.api.writing import with_messages
from keepwarm.rewrite.state import Change, Spelling
from keepwarm.stage.read import with_body
from keepwarm.stage.services import Services
from keepwarm.stage.values import Intent
from keepwarm.text import counted


def keep_first_order(services: Services, intent: Intent) -> Intent:
    request, parent = intent.inputs.request, intent.inputs.parent
    if request.thread:
        return intent
    if parent is None or parent.kinship != "conversation" or parent.bypassed:
        return _noted(intent, request.messages)
    intent = _noted(intent, request.messages[parent.echo :])
    if all(request.prefix(last.message + 1) == last.prefix for last in parent.turn.trace.tail[:1]):
        return intent

    earlier = enumerate(request.messages[: parent.echo])
    orders = {index: _order(message) for index, message in earlier if len(message.results) > 1}
    first = services.spellings.of(intent.conversation) if orders else {}
    restored = {
        index: with_results_in_order(request.history[index], first[calls])
        for index, (calls, order) in orders.items()
        if first.get(calls, order) != order
    }
    if not restored:
        return intent
    intent = with_body(services, intent, with_messages(request, request.history.spliced(restored)))
    detail = f"kept the first order of the tool results in {counted(len(restored), 'message')}"
    notes = (*intent.notes, Change("respelled", "applied", detail=detail))
    return structs.replace(intent, inputs=structs.replace(intent.inputs, governed=True), notes=notes)


def _order(message: Message) -> tuple[bytes, bytes]:
    return order_of_results([call for call, _ in message.results])


def _noted(intent: Intent, messages: list[Message]) -> Intent:
    """These messages go out as they are, so theirs is the first order."""
    orders = tuple([_order(message) for message in messages if len(message.results) > 1])
    if not orders:
        return intent
    return structs.replace(intent, inputs=structs.replace(intent.inputs, spelling=Spelling(new=orders)))
