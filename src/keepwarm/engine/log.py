"""One line per request. It holds names and numbers, never prompt text or credentials."""

import logging

from keepwarm.labels import show_labels, stored_labels
from keepwarm.stage.services import Services
from keepwarm.stage.values import Exchange
from keepwarm.text import printable

log = logging.getLogger("keepwarm.requests")
_FIELDS = ("conversation", "model", "input_tokens", "read_tokens", "output_tokens", "cost_usd", "saved_usd", "total_ms")


def log_exchange(services: Services, exchange: Exchange) -> Exchange:
    if not log.isEnabledFor(logging.INFO):
        return exchange
    row = exchange.row
    fields: dict[str, object] = {"status": exchange.reply.status, "action": exchange.action, "reason": exchange.reason}
    words = [str(exchange.reply.status), f"{row.conversation} {row.model}" if row else exchange.call.endpoint]
    if row:
        fields |= {name: getattr(row, name) for name in _FIELDS}
        fields["arm"] = row.arm
        fields["labels"] = labels = stored_labels(row.labels)
        if usage := row.usage:
            fields["written_tokens"] = usage.written
            price = "unpriced" if row.cost_usd is None else f"${row.cost_usd:.4f}"
            words.append(f"read {usage.read:,} written {usage.written:,} uncached {usage.input:,} {price}")
        words.append(f"{row.total_ms:.0f}ms")
        if labels:
            words.append(f"[{show_labels(labels)}]")
    missed = " (carried, but the cache missed)" if row and row.verified == "miss" else ""
    log.info(
        "%s", printable(f"{' '.join(words)} {exchange.action}: {exchange.reason}{missed}"), extra={"fields": fields}
    )
    return exchange
