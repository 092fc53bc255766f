"""Whether the server may summarise a request before it answers. A summary ends all system text and effort before it."""

from keepwarm.api.tokens import scale_for
from keepwarm.rewrite.inputs import Inputs

_NEAR = 0.9  # Sizes are estimates.


def may_be_summarised(inputs: Inputs, more_bytes: int = 0) -> bool:
    """`more_bytes` is the size of what is about to be inserted."""
    request, parent, profile = inputs.request, inputs.parent, inputs.profile
    if (trigger := request.compaction_trigger) is None:
        return False

    def tokens_from(index: int) -> float:
        return scale_for(profile) * (request.tokens_before[-1] - request.tokens_before[index])

    size = profile.tokens(request.tools.size + request.system.size) + tokens_from(max(request.compacted_at, 0))
    if parent and parent.usage and request.compacted_at < parent.echo < len(request.messages):
        size = max(size, parent.usage.prompt + tokens_from(parent.echo))
    return size + profile.tokens(more_bytes) >= _NEAR * trigger
