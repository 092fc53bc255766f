"""The stage that says whose traffic a request is: its labels, and the application whose habits it shares."""

from msgspec import structs

from keepwarm.engine.services import Services
from keepwarm.engine.values import Intent
from keepwarm.planner.lineage import keyed

_OPENING_LENGTH = 200  # characters of a system prompt that tell one application from another


def label(services: Services, intent: Intent) -> Intent:
    inputs, owner = intent.inputs, intent.owner
    labels, parent = intent.call.labels(services.settings.default_labels), inputs.parent
    if owner.user:
        services.note_upstream(owner.secret)
    if "app" in labels:
        app = keyed(owner.secret, b"app %d %b" % (owner.credential, labels["app"].encode()))
    elif parent and parent.kinship != "stranger" and parent.turn.trace.app:
        app = parent.turn.trace.app  # A conversation stays with the application that began it.
    else:
        opening = inputs.request.system.text[:_OPENING_LENGTH].encode().translate(None, b"0123456789")
        app = keyed(owner.secret, b"head %d %d %b" % (owner.credential, inputs.request.tools.content, opening))
    return structs.replace(intent, labels=labels, inputs=structs.replace(inputs, app=app))
