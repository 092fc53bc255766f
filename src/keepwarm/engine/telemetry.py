"""The stage that reports a request to OpenTelemetry. A span holds names and numbers, never prompt text."""

import logging
import sys

from keepwarm.api.profiles import Platform
from keepwarm.stage.services import Services
from keepwarm.stage.values import Exchange

log = logging.getLogger("keepwarm")


def report_span(services: Services, exchange: Exchange) -> Exchange:
    # An application that traces has loaded the SDK by now. Any other never pays for importing it.
    if exchange.row is None or not (services.exports_spans or "opentelemetry.sdk.trace" in sys.modules):
        return exchange
    try:
        from keepwarm.engine import spans

        platform = services.settings.profiles.platforms.get(exchange.call.platform, Platform())
        spans.report(exchange, exchange.row, platform.telemetry_name, sets_up=services.exports_spans)
    except Exception:
        log.exception("Could not report an OpenTelemetry span. The request itself was not affected.")
    return exchange


def flush() -> None:
    """For a process that will end without running its exit handlers."""
    if spans := sys.modules.get("keepwarm.engine.spans"):
        spans.flush()
