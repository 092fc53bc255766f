"""The stage that says whose traffic a request is: its labels, and the application whose habits it shares."""

from msgspec import structs

from keepwarm.api.request import Request
from keepwarm.lineage.parents import Owner, keyed
from keepwarm.stage.services import Services
from keepwarm.stage.values import Intent

_OPENING_LENGTH = 200  # characters of a system prompt that tell one application from another


def label(services: Services, intent: Intent) -> Intent:
    inputs, owner = intent.inputs, intent.owner
    labels, parent = intent.call.labels(services.settings.default_labels), inputs.parent
    services.note_upstream(owner.secret)
    if "app" in labels:
        app = keyed(owner.secret, b"app %d %b" % (owner.credential, labels["app"].encode()))
    elif parent and parent.kinship != "stranger" and parent.turn.trace.app:
        app = parent.turn.trace.app  # A conversation stays with the application that began it.
    else:
        app = _known_by_its_head(inputs.request, owner)
    return structs.replace(
        intent, labels=labels, inputs=structs.replace(inputs, app=app, conversation=intent.conversation)
    )


def _known_by_its_head(request: Request, owner: Owner) -> int:
    opening = request.system.text[:_OPENING_LENGTH].encode().translate(None, b"0123456789")
    return keyed(owner.secret, b"head %d %d %b" % (owner.credential, request.tools.content, opening))
