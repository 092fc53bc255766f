"""What a request asks the API to do with thinking that no longer fits its prompt."""

from msgspec import Raw

from keepwarm.api.codec import encode, fields_of, hide_surrogates, restore_surrogates, with_field
from keepwarm.api.request import Request


def drops_stale_thinking(request: Request) -> bool:
    """The client has asked the API to leave such thinking out and answer anyway."""
    binding = request.option("thinking", "block_binding")
    return isinstance(binding, dict) and binding.get("prefix_mismatch_behavior") == "drop_block"


def refusing_stale_thinking(body: bytes) -> bytes:
    """The body of such a request, changed to get a 400 instead. Neither thinking nor the cache depends on that."""
    fields = fields_of(hide_surrogates(body))
    binding = with_field(fields_of(fields["thinking"])["block_binding"], "prefix_mismatch_behavior", "error")
    thinking = with_field(fields["thinking"], "block_binding", Raw(binding))
    return restore_surrogates(encode(fields | {"thinking": Raw(thinking)}))
