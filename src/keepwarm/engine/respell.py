"""The stage that keeps the first form of a message which the client now spells differently."""

from operator import attrgetter

from msgspec import structs

from keepwarm.api.codec import fingerprint
from keepwarm.api.messages import Message
from keepwarm.api.spelling import respelled
from keepwarm.api.writing import with_messages
from keepwarm.rewrite.state import Change, Spelling
from keepwarm.stage.read import with_body
from keepwarm.stage.services import Services
from keepwarm.stage.values import Intent
from keepwarm.text import counted

_spelling_of = attrgetter("spelling")


def keep_first_spelling(services: Services, intent: Intent) -> Intent:
    request, parent = intent.inputs.request, intent.inputs.parent
    if request.thread or intent.inputs.purpose == "count" or intent.inputs.profile.platform.takes_only_markers:
        return intent
    if parent is None or parent.kinship != "conversation":
        return _noted(intent, b"", 0, request.messages[: request.end])
    seen = min(request.turn_start(parent.echo), request.end)
    earlier = request.spelling_before(seen)
    if not earlier or fingerprint(earlier) == parent.turn.trace.spelling.digest:
        return _noted(intent, earlier, seen, request.messages[seen : request.end])

    first = services.spellings.of(intent.conversation)
    # Once the cache is cold the client's form is as good as any, and it needs no rewriting.
    first_matters = parent.warm or request.repeat_token
    new, restored = [], {}
    for index, message in enumerate(request.messages[: request.end]):
        if message.spelling and (spelling := first.get(message.digest)) != message.spelling:
            if spelling and first_matters:
                restored[index] = respelled(request.history[index], spelling)
            else:
                new.append(message)
    if restored:
        intent = with_body(services, intent, with_messages(request, request.history.spliced(restored)))
        detail = f"put the JSON keys of {counted(len(restored), 'message')} back as they were first sent"
        intent = structs.replace(intent, notes=(*intent.notes, Change("respelled", "applied", detail=detail)))
    return _noted(intent, b"", 0, new)


def _joined(messages: list[Message]) -> bytes:
    return b"".join(map(_spelling_of, messages))


def _noted(intent: Intent, earlier: bytes, seen: int, new: list[Message]) -> Intent:
    """`earlier` is the spelling of the first `seen` messages."""
    request = intent.inputs.request
    if not (whole := earlier + _joined(request.messages[seen : request.end])):
        return intent
    spellings = tuple([(message.digest, message.spelling) for message in new if message.spelling])
    spelling = Spelling(fingerprint(whole), intent.inputs.spelling.new + spellings)
    return structs.replace(intent, inputs=structs.replace(intent.inputs, spelling=spelling))
