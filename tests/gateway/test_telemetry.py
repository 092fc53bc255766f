"""What a platform team sees of a request outside the ledger: its log line and its span."""

import json
import logging
import os
import subprocess
import sys

import pytest

from tests.gateway.support import HEADERS, HELLO, Served, Upstream, until

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
LABELLED = HEADERS | {"keepwarm-labels": "team=pay", "traceparent": f"00-{TRACE}-{PARENT}-01"}
CACHED = HELLO | {"system": "secret rules " * 2000, "cache_control": {"type": "ephemeral"}}


def test_labels_are_in_the_log_and_on_a_request_that_went_as_it_came(make_gateway, caplog):
    gateway = make_gateway(labels="app=shop")
    with caplog.at_level(logging.INFO, "keepwarm"):
        for body in (HELLO, b"not JSON"):
            gateway.ask(body, LABELLED)
            assert json.loads(gateway.last_row().labels) == {"app": "shop", "team": "pay"}
    lines = [record for record in caplog.records if hasattr(record, "fields")]
    assert [line.fields["labels"] for line in lines] == [{"app": "shop", "team": "pay"}] * 2
    assert all("[app=shop,team=pay]" in line.getMessage() for line in lines)


def test_each_format_that_is_not_read_is_logged_once(gateway, upstream, caplog):
    paths = ["/v1/chat/completions", "/openai/v1/chat/completions", "/v1/responses"]
    for path in [*paths, *paths, "/v1/files", "/v1/messages"]:
        gateway.ask(path=path)
    said = [record.args[0] for record in caplog.records if "unmetered" in record.getMessage()]
    assert said == ["OpenAI Chat Completions", "OpenAI Responses"]
    assert len(upstream.seen) == 8


def spans_at(collector):
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    exports = [ExportTraceServiceRequest.FromString(each.body) for each in collector.seen]
    return [span for e in exports for r in e.resource_spans for scope in r.scope_spans for span in scope.spans]


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


def test_the_gateway_exports_a_span_under_the_callers_trace_before_it_stops(upstream, tmp_path):
    pytest.importorskip("opentelemetry.exporter.otlp.proto.http", reason="the otel extra is not installed")
    with Upstream() as collector:
        collector.default = lambda handler: handler.reply(b"")
        with Served(upstream, tmp_path / "state.db", OTEL_EXPORTER_OTLP_ENDPOINT=collector.url) as served:
            served.ask(CACHED, LABELLED)
            reply = json.loads(served.ask(CACHED | {"messages": [{"role": "user", "content": "More"}]}, LABELLED).body)
            served.ask(CACHED | {"max_tokens": "many"}, HEADERS | {"traceparent": "nonsense"})
            served.ask(CACHED, HEADERS | {"traceparent": f"00-{TRACE}-{PARENT}-00"})  # not sampled
            served.process.terminate()
            until(lambda: served.process.poll() is not None)
    _, span, failed = spans_at(collector)
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == ("chat claude-opus-5-6", TRACE, PARENT)
    usage = reply["usage"]
    read, written = usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]
    assert (
        written
        and attributes(span).items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "anthropic",
            "gen_ai.response.id": reply["id"],
            "gen_ai.usage.input_tokens": usage["input_tokens"] + read + written,
            "gen_ai.usage.cache_read.input_tokens": read,
            "gen_ai.usage.cache_write.input_tokens": written,
            "gen_ai.usage.cache_creation.input_tokens": written,
            "keepwarm.label.team": "pay",
        }.items()
    )
    assert attributes(failed)["error.type"] == "invalid_request_error" and not failed.parent_span_id
    sent = b"".join(each.body for each in collector.seen)
    assert b"secret" not in sent and b"private words" not in sent


APPLICATION = """
import asyncio, anthropic, keepwarm
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

middleware = [keepwarm.Middleware(platform="anthropic")]
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(SimpleSpanProcessor(memory := InMemorySpanExporter()))
ask = dict(model="claude-opus-5-6", max_tokens=9, messages=[dict(role="user", content="Hi")])
with trace.get_tracer("app").start_as_current_span("task") as task:
    asyncio.run(anthropic.AsyncAnthropic(middleware=middleware).messages.create(**ask))
    stream = anthropic.Anthropic(middleware=middleware).messages.create(**ask, stream=True)
list(stream)
ours = [span for span in memory.get_finished_spans() if span.instrumentation_scope.name == "keepwarm"]
assert [span.context.trace_id for span in ours] == [task.context.trace_id] * 2, ours
"""


def test_the_middleware_joins_the_applications_own_trace(upstream):
    pytest.importorskip("opentelemetry.sdk", reason="the otel extra is not installed")
    environment = os.environ | {"ANTHROPIC_BASE_URL": upstream.url}
    done = subprocess.run([sys.executable, "-c", APPLICATION], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
