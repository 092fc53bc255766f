"""The first stage: from bytes to a request."""

from msgspec import structs

from keepwarm.lineage.parents import Owner, keyed
from keepwarm.rewrite.inputs import Inputs
from keepwarm.stage.call import Call
from keepwarm.stage.services import Services
from keepwarm.stage.values import Intent


def read(services: Services, call: Call, body: bytes) -> Intent:
    """Raises Unreadable."""
    credential = keyed(services.secret, call.credential.encode(errors="surrogateescape"))
    request = services.reader.read(body, call.betas, seed=credential, model=call.model, dialect=call.dialect)
    profile = services.settings.profiles.get(request.model, call.platform, request.fallbacks + call.fallbacks)
    target, now = (call.upstream, credential, profile.model_id), services.clock()
    owner = Owner.of(services.secret_for(call.upstream), credential, request, call.user, call.customer)
    inputs = Inputs(
        request,
        None,
        profile,
        services.options,
        rejected=services.health.rejected(target, now),
        missing=services.health.missing(target, now),
        late_betas=call.late_betas,
        side_request=call.is_side_request,
        purpose=call.endpoint,
        now=now,
        customer=owner.customer,
    )
    return Intent(call, inputs, owner, call.new_conversation)


def with_body(services: Services, intent: Intent, body: bytes) -> Intent:
    """For a stage that changes the request itself."""
    call = intent.call
    request = services.reader.read(
        body, call.betas, seed=intent.owner.credential, model=call.model, dialect=call.dialect
    )
    return structs.replace(intent, inputs=structs.replace(intent.inputs, request=request), original=intent.as_sent)
