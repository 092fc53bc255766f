"""The middleware's span beside the SDK's own."""

import anthropic
import pytest
from opentelemetry import trace

from tests.middleware.agent import MODEL, connect, upstream
from tests.middleware.test_clouds import CLIENTS, NOWHERE

sdk = pytest.importorskip("opentelemetry.sdk.trace", reason="the otel extra is not installed")
ASK = {"model": MODEL, "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
def finished(monkeypatch):
    """The finished spans of a provider that stands in for the global one, which can be set only once."""
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, memory = sdk.TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(memory))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return memory.get_finished_spans


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("option", "spans"), [(None, 2), (False, 1)])
def test_tokens_are_counted_once(option, spans, stream, ours, finished):
    emulator = upstream()
    reply = connect(emulator, ours, open_telemetry=option).messages.create(**ASK, stream=stream)
    list(reply)
    counted = [span.attributes.get("gen_ai.usage.input_tokens", 0) for span in finished()]
    assert (len(counted), sum(counted)) == (spans, emulator.requests[-1].usage.prompt)


@pytest.mark.parametrize(("name", "platform", "credentials"), [client[:3] for client in CLIENTS])
def test_the_provider_is_named_as_the_sdk_names_it(name, platform, credentials, ours, finished):
    if "bedrock" in platform:
        pytest.importorskip("botocore", reason="the SDK signs for Bedrock with botocore")
    client = connect(upstream(platform), ours, kind=getattr(anthropic, name), base_url=NOWHERE, **credentials)
    client.messages.create(**ASK)
    one, other = (span.attributes["gen_ai.provider.name"] for span in finished())
    assert one == other
