"""What the ledger keeps of a reply: its usage, its price and, under `record`, its bytes."""

import re

from keepwarm.core.codec import encode
from keepwarm.core.reply import ReplyTap
from keepwarm.core.usage import billed_passes, cost_usd, read_usage, total_usd
from keepwarm.pipeline.call import Call
from keepwarm.settings import Settings
from keepwarm.store.ledger import Recording, Row

_MCP_TOKEN = re.compile(rb'("authorization_token"\s*:\s*)"(?:[^"\\]|\\.)*"')  # a credential, so never recorded


def bill(row: Row, tap: ReplyTap, call: Call, settings: Settings) -> None:
    try:
        usage, passes = read_usage(tap.usage), billed_passes(tap.usage, row.model or tap.model)
        costs = [cost_usd(spent, settings.profiles.get(model, call.platform).model) for model, spent in passes]
        counts = [
            int(count) % 2**53 for count in (usage.input, usage.read, usage.write_5m, usage.write_1h, usage.output)
        ]
    except (TypeError, ValueError, AttributeError, OverflowError):
        return  # a look-alike API's `usage` of another shape
    if tap.usage:
        row.input_tokens, row.read_tokens, row.write_5m_tokens, row.write_1h_tokens, row.output_tokens = counts
        row.cost_usd = total_usd(costs)
        row.passes = encode(passes).decode() if tap.usage.get("iterations") else None


def recording(call: Call, wire: bytes, wire_betas: tuple[str, ...], reply: bytes, settings: Settings) -> Recording:
    headers = {
        "path": call.path,
        "platform": call.platform,
        "version": call.headers.get("anthropic-version"),
        "side_request": call.is_side_request,
        "betas": call.betas,
        "wire_betas": wire_betas,
    }
    request, wire = (_MCP_TOKEN.sub(rb'\1""', body) for body in (call.body, wire))
    return Recording(encode(headers), request, wire, reply)
