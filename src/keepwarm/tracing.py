"""Whether OpenTelemetry's standard variables ask this process for spans, and whether it can make them."""

import os
from importlib.util import find_spec

_DESTINATIONS = ("OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def is_asked_for() -> bool:
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    has_no_exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() == "none"
    return any(map(os.environ.get, _DESTINATIONS)) and not (is_disabled or has_no_exporter)


def is_installed() -> bool:
    return bool(find_spec("opentelemetry") and find_spec("opentelemetry.sdk"))
