"""A finished request as an OpenTelemetry span, in the GenAI conventions. This module needs the `otel` extra."""

import logging
import os
import time
from functools import cache
from importlib.metadata import entry_points
from urllib.parse import urlsplit

from opentelemetry import context, propagate, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.util.types import AttributeValue

from keepwarm.labels import stored_labels
from keepwarm.stage.values import Exchange
from keepwarm.store.ledger import Row
from keepwarm.version import __version__

log = logging.getLogger("keepwarm")
_FLUSH_MILLISECONDS = 5000


def report(exchange: Exchange, row: Row, provider_name: str, *, sets_up: bool) -> None:
    """The span is made once the request has ended, so that nothing is added before the reply."""
    provider = trace.get_tracer_provider()
    if sets_up and isinstance(provider, trace.ProxyTracerProvider):  # The application has none of its own.
        provider = _own_provider()
    call, ended = exchange.call, time.time_ns()
    # A refresh comes long after the request whose context it has, so it starts a trace of its own.
    caller = context.Context() if call.refreshes else call.context.copy().run(context.get_current)
    model = row.model or exchange.reply.model
    span = _tracer(provider).start_span(
        f"chat {model}".strip(),
        propagate.extract(call.headers, caller),
        trace.SpanKind.CLIENT,
        {"gen_ai.operation.name": "chat", "gen_ai.provider.name": provider_name, "gen_ai.request.model": model},
        start_time=ended - int((row.total_ms or 0) * 1e6),
    )
    if span.is_recording():
        span.set_attributes(_attributes(exchange, row))
        if row.error or exchange.reply.status >= 400:
            span.set_attribute("error.type", row.error or str(row.status))
            span.set_status(trace.StatusCode.ERROR)
    span.end(ended)


def flush() -> None:
    if _own_provider.cache_info().currsize:
        _own_provider().force_flush(_FLUSH_MILLISECONDS)


@cache
def _tracer(provider: trace.TracerProvider) -> trace.Tracer:
    return provider.get_tracer("keepwarm", __version__)


@cache
def _own_provider() -> TracerProvider:
    """It is not made the global one, which is the application's to choose."""
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "keepwarm"}))
    provider = TracerProvider(resource=resource)
    for name in map(_exporter_name, (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(",")):
        try:
            exporter = entry_points(group="opentelemetry_traces_exporter")[name].load()()
            provider.add_span_processor(BatchSpanProcessor(exporter))
        except KeyError:
            log.error("The OpenTelemetry exporter %s is not installed, so it gets no spans.", name)
        except Exception as error:
            log.error("The OpenTelemetry exporter %s could not start: %s", name, error)
    return provider


def _exporter_name(name: str) -> str:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if name.strip() != "otlp":
        return name.strip()
    return "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"


def _attributes(exchange: Exchange, row: Row) -> dict[str, AttributeValue]:
    reply, upstream = exchange.reply, urlsplit(exchange.call.upstream)
    found: dict[str, AttributeValue | None] = {
        "gen_ai.conversation.id": row.conversation,
        "gen_ai.response.model": reply.model or None,
        "gen_ai.response.id": reply.id or None,
        "gen_ai.response.finish_reasons": [row.stop_reason] if row.stop_reason else None,
        "server.address": upstream.hostname,
        "server.port": upstream.port or (80 if upstream.scheme == "http" else 443),
        "http.response.status_code": row.status,
        "keepwarm.kind": row.kind,
        "keepwarm.arm": row.arm,
        "keepwarm.action": exchange.action,
        "keepwarm.cost_usd": row.cost_usd,
        "keepwarm.saved_usd" if row.arm == "keepwarm" else "keepwarm.would_save_usd": row.saved_usd,
    }
    # Backends add up the tokens of all spans. The SDK never sees a refresh.
    is_counted_by_the_sdk = exchange.call.is_traced and not exchange.call.refreshes
    if (usage := row.usage) and not is_counted_by_the_sdk:
        found |= {
            "gen_ai.usage.input_tokens": usage.prompt,  # The conventions count cached tokens as input.
            "gen_ai.usage.output_tokens": usage.output,
            "gen_ai.usage.cache_read.input_tokens": usage.read,
            # The conventions have renamed this one, and backends are split between the two names.
            "gen_ai.usage.cache_write.input_tokens": usage.written,
            "gen_ai.usage.cache_creation.input_tokens": usage.written,
        }
    found |= {f"keepwarm.label.{name}": value for name, value in stored_labels(row.labels).items()}
    return {name: value for name, value in found.items() if value is not None}
